// Exact conversions from FP8 to 16 bits.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"

namespace fa3 {

// Bytes Low and High of a word, as a pair. No instruction converts to BF16, so there the bits are shifted into place
// and a product corrects the exponent's bias; NaNs and infinities then become large numbers.
template <class Element, class Storage, int Low, int High>
CUTE_DEVICE uint32_t widen_pair(uint32_t word) {
  constexpr bool e4m3 = is_same_v<Storage, float_e4m3_t>;
  uint32_t pair;
  if constexpr (is_same_v<Element, bfloat16_t>) {
    constexpr int sign_of = 8;
    asm("prmt.b32 %0, %1, 0, %2;"
        : "=r"(pair)
        : "r"(word), "n"(Low | (sign_of + Low) << 4 | High << 8 | (sign_of + High) << 12));
    // The low half's sign bits that spill into the high half fall outside the mask.
    pair = e4m3 ? pair << 4 & 0x87f087f0 : pair << 5 & 0x8fe08fe0;
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(e4m3 ? 0x7b807b80 : 0x77807780));  // 2^120 or 2^112
  } else if constexpr (e4m3) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;"
        : "=h"(halves[0]), "=h"(halves[1])
        : "r"(High == Low + 1 ? word : __byte_perm(word, 0, 0x3120)));
    static_assert(High == Low + 1 ? Low % 2 == 0 : High == Low + 2);
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[High == Low + 1 ? Low / 2 : Low]));
  } else {
    pair = __byte_perm(word, 0, 0x0404 | Low << 4 | High << 12);
  }
  return pair;
}

template <class Element, class Storage>
CUTE_DEVICE uint2 widen_word(uint32_t word) {
  return {widen_pair<Element, Storage, 0, 1>(word), widen_pair<Element, Storage, 2, 3>(word)};
}

}  // namespace fa3
