// What the C++ of a score_mod calls, where CUDA's own functions differ from PyTorch's.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

// Fast maths would replace the usual names. A logarithm or a quotient often picks a bucket, so its last bit matters.
extern "C" __device__ float __nv_logf(float);
extern "C" __device__ float __nv_log2f(float);
extern "C" __device__ float __nv_log10f(float);

namespace fa3::ops {

CUTE_DEVICE float divide(float a, float b) {
  float const inverse = 1.f / b, rough = a * inverse, exact = fmaf(fmaf(-b, rough, a), inverse, rough);
  return isnan(exact) ? rough : exact;
}

template <class Number>
CUTE_DEVICE Number floor_divide(Number a, Number b) {
  if constexpr (is_same_v<Number, float>) {
    float const near = rintf(a / b);
    return near - (fmaf(-near, b, a) * b < 0.f);
  } else {
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }
}

template <class Number>
CUTE_DEVICE Number remainder(Number a, Number b) {
  return a - floor_divide(a, b) * b;
}

template <class Number>
CUTE_DEVICE Number power(Number base, Number exponent) {
  if constexpr (is_same_v<Number, float>) {
    bool const whole = exponent == rintf(exponent), odd = whole && remainder(exponent, 2.f) == 1.f;
    float const size = exponent == 0.f ? 1.f : __powf(whole ? fabsf(base) : base, exponent);
    return odd ? copysignf(size, base) : size;
  } else {
    Number result = exponent >= 0 || base == 1 || base == -1;
    for (uint64_t bits = exponent; bits != 0; bits >>= 1, base *= base) result *= bits & 1 ? base : 1;
    return result;
  }
}

// The hardware's sine and cosine are accurate only around zero.
CUTE_DEVICE float within_a_turn(float angle) {
  float const turns = rintf(angle * 0.159154943f);
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
}

// Negative indices count from the end. Any other outside the axis, as in a tile's padding, reads its last element.
CUTE_DEVICE uint32_t bounded(int index, int size) { return ::min(uint32_t(index + (index < 0) * size), size - 1u); }
CUTE_DEVICE uint32_t bounded(int64_t index, int size) { return bounded(index == int(index) ? int(index) : size, size); }

}  // namespace fa3::ops
