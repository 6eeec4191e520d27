// A thread's share of a wgmma operand, and the arithmetic on it.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// Indexed (r, c), a thread holds row 8 r + lane / 4 of its warp's 16, and column 8 (c / 2) + 2 (lane % 4) + c % 2.
template <int Columns>
using Accumulator =
    decltype(make_tensor<float>(Layout<Shape<_2, Shape<_2, Int<Columns / 8>>>, Stride<_2, Stride<_1, _4>>>{}));

// Operand A, indexed (word, step). Word w holds row 8 (w % 2) + lane / 4.
template <int Steps>
using Operand = decltype(make_tensor<uint32_t>(Shape<_4, Int<Steps>>{}));

CUTE_DEVICE int fragment_row(int r) { return 8 * r + lane_index() / 4; }

template <class Fragment>
constexpr int kColumnsPerThread = decltype(size<1>(typename Fragment::layout_type{}))::value;

template <class Fragment>
CUTE_DEVICE void set_to_zero(Fragment& fragment) {
  CUTE_UNROLL
  for (int i = 0; i < size(fragment); ++i) fragment.data()[i] = 0;
}

constexpr float kLargestFloat = 3.402823466e38f;
CUTE_DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

CUTE_DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Keeps a weight from passing 1 where its LSE was rounded. A NaN stays a NaN.
template <class Exponents>
CUTE_DEVICE void limit_to_zero(Exponents& exponents) {
  CUTE_UNROLL
  for (int i = 0; i < size(exponents); ++i) asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(exponents.data()[i]));
}

// The float whose bits make the larger integer. As assembly, or the compiler would keep an integer copy of each input.
CUTE_DEVICE float larger_bits(float a, float b) {
  asm("{.reg .s32 a, b; mov.b32 a, %0; mov.b32 b, %1; max.s32 a, a, b; mov.b32 %0, a;}" : "+f"(a) : "f"(b));
  return a;
}

// Reduces over the four lanes that share a row.
template <class Value, class Combine>
CUTE_DEVICE Value reduce_row(Value value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}

template <class Element>
CUTE_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (is_same_v<Element, half_t>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    static_assert(is_same_v<Element, bfloat16_t>);
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// Transposes the 8 x 8 matrix of which each lane holds two elements.
CUTE_DEVICE uint32_t transposed(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// An accumulator as the operand of the next multiply.
template <class Element, class Words, class Values>
CUTE_DEVICE void pack_operand(Words& words, Values const& values) {
  CUTE_UNROLL
  for (int i = 0; i < size(words); ++i) {
    words.data()[i] = pack_pair<Element>(values.data()[2 * i], values.data()[2 * i + 1]);
  }
}

template <class Element>
CUTE_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (is_same_v<Element, half_t>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

template <class Element>
CUTE_DEVICE float2 unpack_pair(uint32_t word) {
  if constexpr (is_same_v<Element, half_t>) {
    return __half22float2(reinterpret_cast<__half2 const&>(word));
  } else {
    static_assert(is_same_v<Element, bfloat16_t>);
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  }
}

}  // namespace fa3
