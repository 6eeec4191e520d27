// Works out the summary of a mask that is a function. hopper/user_mask.cuh reads it.
#pragma once

#include "hopper/user_mask.cuh"

namespace fa3 {

// A block of threads has one cell, and each thread one of its keys. The last band and the last group stand for all
// beyond them, so there the function must always be asked.
template <class Config, class Params>
CUTE_DEVICE void summarize(Params const& params) {
  static_assert(Config::kThreads == kGroupKeys);
  auto const& mask = params.mask;
  uint32_t const bands = mask.rows / kBandRows, group = blockIdx.x % mask.groups, rest = blockIdx.x / mask.groups;
  int const plane = rest / bands, band = rest % bands, half = threadIdx.x / 64;
  wait_for_previous_kernel();

  int visible = 1;
  if (band + 1 < bands && group + 1 < mask.groups) {
    visible = 0;
#pragma unroll 8
    for (int row = 0; row < kBandRows; ++row) {
      visible += is_visible<Config>(params, plane / mask.heads, {band * kBandRows + row, plane % mask.heads},
                                    group * kGroupKeys + threadIdx.x);
    }
  }
  uint32_t summary = 0;
  CUTE_UNROLL
  for (int each = 0; each < 2; ++each) {
    summary |= (__syncthreads_or(half == each && visible > 0) != 0) << 2 * each;
    summary |= (__syncthreads_or(half == each && visible < kBandRows) != 0) << 2 * each + 1;
  }
  if (threadIdx.x == 0) static_cast<uint8_t*>(mask.cells)[blockIdx.x] = summary;
}

}  // namespace fa3
