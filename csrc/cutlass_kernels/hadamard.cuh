// A random-sign Hadamard rotation, which spreads a row's outliers over all its channels.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// Dim / 16 neighbouring lanes hold a row, each eight channels of either half.
template <int Dim>
struct Hadamard {
  static constexpr int kLanes = Dim / 16;
  static constexpr float kGrowth = Dim == 64 ? 8.f : Dim == 128 ? 11.3137085f : 16.f;  // of the row's norm
  static_assert(Dim == 64 || Dim == 128 || Dim == 256);

  static CUTE_DEVICE int channel(int i) { return i / 8 * (Dim / 2) + threadIdx.x % kLanes * 8 + i % 8; }

  // Fixed, so that results repeat. `_signs` in python/fa3/_attention/cpu/quantize.py is the same hash.
  static CUTE_DEVICE float sign(int i) {
    uint32_t const mixed = (channel(i) + 1) * 0x9e3779b1u;
    return (mixed ^ mixed >> 15) * 0x2c1b3c6du >> 31 ? -1.f : 1.f;
  }

  static CUTE_DEVICE void transform(float (&x)[16]) {
    CUTE_UNROLL
    for (int step = 1; step < 16; step *= 2) {
      CUTE_UNROLL
      for (int i = 0; i < 16; ++i) {
        if (i & step) continue;
        float const low = x[i], high = x[i + step];
        x[i] = low + high;
        x[i + step] = low - high;
      }
    }
    CUTE_UNROLL
    for (int step = 1; step < kLanes; step *= 2) {
      float const own = threadIdx.x & step ? -1.f : 1.f;
      CUTE_UNROLL
      for (float& value : x) value = fmaf(value, own, __shfl_xor_sync(kAllLanes, value, step));
    }
  }

  static CUTE_DEVICE float sum_over_row(float value) {
    CUTE_UNROLL
    for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
  }
};

}  // namespace fa3
