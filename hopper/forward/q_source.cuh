// Where a consumer's 64 rows of Q come from.
#pragma once

#include "csrc/cutlass_kernels/tma.cuh"
#include "hopper/scheduler.cuh"

namespace fa3 {

// One thread, for rows of one head of a dense batch.
template <class Traits, class Params>
CUTE_DEVICE void load_queries(Params const& params, WorkTile const& tile, int first_row, typename Traits::QTile& to,
                              FullBarrier& full) {
  TileOrigin const from{tile.batch, tile.head, tile.row + first_row, 0};
  load_tile<typename Traits::Element, Traits::kGroupRows>(params.q, from, to, full, CacheHint::EVICT_FIRST);
}

// A whole warp, for rows that no TMA box describes. Those past the end repeat the last token.
template <class Traits, class Params>
CUTE_DEVICE void gather_queries(Params const& params, WorkTile const& tile, int first_row, typename Traits::QTile& to,
                                FullBarrier& full) {
  constexpr int units = 2 * Traits::kScoreSteps, row_lanes = units % 8 == 0 ? 8 : units % 4 == 0 ? 4 : 2;
  int const lane = lane_index(), first_unit = lane % row_lanes;
  CUTE_NO_UNROLL
  for (int row = lane / row_lanes; row < Traits::kGroupRows; row += 32 / row_lanes) {
    RowPlace const place = place_in<Traits>(tile, params, first_row + row);
    int const token = tile.sequence.q_start + ::min(place.token, tile.sequence.queries - 1);
    char const* from = row_address(params.q_rows, tile.batch, token, place.head);
    CUTE_UNROLL
    for (int step = 0; step < units; step += row_lanes) {
      int const unit = first_unit + step;
      bool const present = step + row_lanes < units || unit < params.q_units;  // only the last unit can be padding
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(cast_smem_ptr_to_uint(&to.at(row, unit))),
                   "l"(from + 16 * (present ? unit : 0)), "r"(present ? 16 : 0));
    }
  }
  cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
}

}  // namespace fa3
