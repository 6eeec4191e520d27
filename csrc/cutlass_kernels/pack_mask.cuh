// Packs a boolean mask into the bits and the summary that hopper/user_mask.cuh reads.
#pragma once

#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

// Bit c is key 8 (c / 2) + 2 (lane % 4) + c % 2 of a group: the keys whose scores that lane holds.
template <class Params>
CUTE_DEVICE uint32_t visible_keys(Params const& params, char const* first, int keys) {
  int const lane = threadIdx.x % 4;
  uint32_t word = 0;
  if (keys >= 128 && params.key_stride == 1 && reinterpret_cast<uint64_t>(first) % 8 == 0) {
    CUTE_UNROLL
    for (int run = 0; run < 16; ++run) {
      uint32_t const pair = reinterpret_cast<uint64_t const*>(first)[run] >> 16 * lane;
      word |= (((pair & 0xff) != 0) + 2 * ((pair & 0xff00) != 0)) << 2 * run;
    }
  } else {
    CUTE_UNROLL
    for (int c = 0; c < 32; ++c) {
      int const key = c / 2 * 8 + 2 * lane + c % 2;
      word |= uint32_t(key < keys && first[key * params.key_stride] != 0) << c;
    }
  }
  return word;
}

// A block of threads packs one cell: 64 rows of a group of 128 keys.
template <class Config, class Params>
CUTE_DEVICE void pack_mask(Params const& params) {
  static_assert(Config::kThreads == 256);
  auto const& mask = params.mask;
  uint32_t const bands = ceil_div(mask.rows, 64), group = blockIdx.x % mask.groups, rest = blockIdx.x / mask.groups;
  int const plane = rest / bands, row = rest % bands * 64 + threadIdx.x / 4;
  wait_for_previous_kernel();

  bool const present = row < mask.rows;
  uint32_t word = 0;
  if (present) {
    char const* first = row_address(params.source, plane / mask.heads, row, plane % mask.heads);
    word = visible_keys(params, first + 128 * group * params.key_stride, params.keys - 128 * group);
    static_cast<uint32_t*>(
        mask.bits)[((int64_t(plane) * mask.rows + row) * mask.groups + group) * 4 + threadIdx.x % 4] = word;
  }
  uint32_t summary = 0;
  CUTE_UNROLL
  for (int half = 0; half < 2; ++half) {
    uint32_t const bits = word >> 16 * half & 0xffff;
    summary |= (__syncthreads_or(bits != 0) != 0) << 2 * half;
    summary |= (__syncthreads_or(present && bits != 0xffff) != 0) << 2 * half + 1;
  }
  if (threadIdx.x == 0) static_cast<uint8_t*>(mask.cells)[blockIdx.x] = summary;
}

}  // namespace fa3
