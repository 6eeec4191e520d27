// A warp copies rows from anywhere in global memory to shared memory, 16 bytes at a time.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// Writes zeros, and reads nothing, unless `present`.
template <CacheHint Hint>
CUTE_DEVICE void copy_unit_async(uint128_t& to, char const* from, bool present) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(cast_smem_ptr_to_uint(&to)),
      "l"(from), "r"(present ? 16 : 0), "l"(uint64_t(Hint)));
}

CUTE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Only for this thread's own copies.
template <int GroupsLeft>
CUTE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(GroupsLeft) : "memory");
}

// Neighbouring lanes share a row, as many as divide its units.
template <int Units, int MostLanes = 8>
constexpr int kRowLanes = Units % MostLanes == 0 ? MostLanes : kRowLanes<Units, MostLanes / 2>;
template <int Units>
constexpr int kRowLanes<Units, 1> = 1;

// Lane i has the address of row i, or null for a row of zeros. Rows have `units` of the tile's Units, which is all or
// all but one. They land from the tile's row 8 * `eights` on, and Spread units apart.
template <CacheHint Hint, int Rows, int Units, int Spread = 1, int UnrolledRows = Rows, class Tile>
CUTE_DEVICE void gather_rows(char const* own_row, int units, Tile& to, int eights = 0) {
  constexpr int row_lanes = kRowLanes<Units, 8 / Spread>;
  int const lane = lane_index(), first_unit = lane % row_lanes;
#pragma unroll(ceil_div(UnrolledRows* row_lanes, 32))
  for (int first_row = 0; first_row < Rows; first_row += 32 / row_lanes) {
    int const row = first_row + lane / row_lanes;
    auto const* from = reinterpret_cast<char const*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_row), row));
    CUTE_UNROLL
    for (int step = 0; step < Units; step += row_lanes) {
      int const unit = first_unit + step;
      uint128_t& place = to.at(eights + first_row / 8, first_row % 8 + lane / row_lanes, Spread * unit);
      copy_unit_async<Hint>(place, from + 16 * unit, from != nullptr && (step + row_lanes < Units || unit < units));
    }
  }
}

}  // namespace fa3
