// Conversions to e4m3, two of which also exponentiate without the special-function unit.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

constexpr float kLargestE4m3 = 448.f;

CUTE_DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t word;
  asm("{.reg .b16 low, high;"
      " cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// Rounds two multiples of 2^-24 to integers in [0, 2047], one a half-word: small halves count in that unit.
CUTE_DEVICE uint32_t round_to_counts(float low, float high) {
  uint32_t counts;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(counts) : "f"(high), "f"(low));
  return counts;
}

// Both exponentials below take x * kGain + kBias, which the caller folds into a multiply-add that it needs anyway.

// A float's bits are a piecewise linear logarithm, so the code of 2^x is about 8 (x + 7). That is up to 3% off before
// rounding, and zero below 2^-7.
struct LinearExp2 {
  static constexpr float kGain = 8 * 0x1p-24f;
  static constexpr float kBias = (8 * 7 - 0.35f) * 0x1p-24f;  // the chord lies above the curve: centre the error

  static CUTE_DEVICE uint32_t to_e4m3(float a, float b, float c, float d) {
    return __byte_perm(round_to_counts(a, b), round_to_counts(c, d), 0x6420);
  }
};

// Builds the half 2^x from 64 (x + 15), with a parabola that bends the mantissa onto the curve: within 1.6%.
struct QuadraticExp2 {
  static constexpr float kGain = 64 * 0x1p-24f;
  static constexpr float kBias = 64 * 15 * 0x1p-24f;

  static CUTE_DEVICE uint32_t to_halves(float low, float high) {
    uint32_t const counts = round_to_counts(low, high);
    uint32_t bent;
    // With f the fraction of x: t = 1 + f / 16, and z^2 = 22.56 (f - 1/2)^2 counts.
    asm("{.reg .b32 t, z;"
        " lop3.b32 t, %1, 0x003f003f, 0x3c003c00, 0xea;"
        " fma.rn.f16x2 z, t, %2, %3;"
        " fma.rn.f16x2 %0, z, z, %1;}"
        : "=r"(bent)
        : "r"(counts), "r"(0x24c024c0), "r"(0xa4e6a4e6));
    return bent * 16 - 0x00580058;  // the parabola is 5.5 counts too high
  }

  static CUTE_DEVICE uint32_t to_e4m3(float a, float b, float c, float d) {
    uint32_t word;
    asm("{.reg .b16 low, high;"
        " cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
        " cvt.rn.satfinite.e4m3x2.f16x2 high, %2;"
        " mov.b32 %0, {low, high};}"
        : "=r"(word)
        : "r"(to_halves(a, b)), "r"(to_halves(c, d)));
    return word;
  }
};

}  // namespace fa3
