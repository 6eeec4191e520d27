// A single warp's matrix multiply, whose operands are all in registers.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// D (16 x 8) += A (16 x 16) B. A and D are laid out as a warp's share of a wgmma.
template <class Element>
CUTE_DEVICE void warp_mma(float* d, uint32_t const* a, uint32_t b_low, uint32_t b_high) {
#define FA3_WARP_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
  if constexpr (is_same_v<Element, half_t>) {
    FA3_WARP_MMA("f16");
  } else {
    FA3_WARP_MMA("bf16");
  }
#undef FA3_WARP_MMA
}

}  // namespace fa3
