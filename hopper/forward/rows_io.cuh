// Moves rows of Q into shared memory, and rows of the output out of it.
//
// A TMA box describes the rows unless heads are packed in a number that is no power of two. Then the whole warp copies
// them, 16 bytes at a time.
#pragma once

#include "csrc/cutlass_kernels/gather.cuh"
#include "csrc/cutlass_kernels/tma.cuh"
#include "hopper/schedule/scheduler.cuh"

namespace fa3 {

template <class Traits, class Params>
struct RowsIo {
  using QTile = typename Traits::QTile;
  using Panel = SharedTile<16, 128>;
  static constexpr int kPanelColumns = 64, kPanels = ceil_div(Traits::kValueDim, kPanelColumns);

  Params const& params;

  CUTE_DEVICE bool in_boxes() const { return !Traits::kPacked || params.in_boxes; }
  CUTE_DEVICE int q_writers() const { return in_boxes() || Traits::kConsumersLoadQ ? 1 : 32; }

  // With packed heads the whole warp calls this, and otherwise one thread.
  CUTE_DEVICE void load_queries(WorkTile const& tile, int first_row, QTile& to, FullBarrier& full) const {
    if constexpr (Traits::kConsumersLoadQ) return prefetch(tile, first_row, full);
    if (!in_boxes()) return gather(tile, first_row, to, full);
    if (Traits::kPacked && !elect_one_sync()) return;
    load_tile<typename Traits::Query, Traits::kGroupRows>(params.q, origin(tile, first_row), to, full,
                                                          CacheHint::EVICT_FIRST);
  }

  // Stores the 16 rows that this warp has written to `staging(panel)`.
  template <class Staging>
  CUTE_DEVICE void store_output(WorkTile const& tile, int first_row, Staging staging) const {
    if (!in_boxes()) return scatter(tile, first_row, staging);
    auto to = origin(tile, first_row);
    tma_store_fence();
    __syncwarp();
    if (elect_one_sync()) {
      CUTE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel, to.column += kPanelColumns) {
        store_panel(params.out, &staging(panel), to, CacheHint::EVICT_FIRST);
      }
      tma_store_arrive();
    }
  }

 private:
  // A packed map has its heads as rows, and its tokens where heads would be.
  CUTE_DEVICE auto origin(WorkTile const& tile, int row) const {
    RowPlace const at = place_in<Traits>(tile, params, row);
    if constexpr (Traits::kRagged) {
      Sequence const& sequence = tile.sequence;
      return RaggedOrigin{sequence.q_start + sequence.queries, kRaggedExtent - sequence.queries + at.token, at.head, 0};
    } else {
      return Traits::kPacked ? TileOrigin{tile.batch, at.token, at.head, 0}
                             : TileOrigin{tile.batch, at.head, at.token, 0};
    }
  }

  // Only as far as L2.
  CUTE_DEVICE void prefetch(WorkTile const& tile, int first_row, FullBarrier& full) const {
    if (!Traits::kPacked || elect_one_sync()) full.arrive();
    if (in_boxes()) {
      if (Traits::kPacked && !elect_one_sync()) return;
      auto from = origin(tile, first_row);
      CUTE_UNROLL
      for (; from.column < Traits::kHeadDim; from.column += kPanelColumns) prefetch_panel(params.q, from);
      return;
    }
    for (int row = lane_index(); row < Traits::kGroupRows; row += 32) {
      char const* from = address_of(tile, first_row + row);
      for (int unit = 0; unit < params.q_units; unit += 8) prefetch_to_l2(from + 16 * unit);
    }
  }

  // Rows past the end repeat the last token.
  CUTE_DEVICE char const* address_of(WorkTile const& tile, int row) const {
    RowPlace const place = place_in<Traits>(tile, params, row);
    int const token = tile.sequence.q_start + ::min(place.token, tile.sequence.queries - 1);
    return row_address(params.q_rows, tile.batch, token, place.head);
  }

  CUTE_DEVICE void gather(WorkTile const& tile, int first_row, QTile& to, FullBarrier& full) const {
    constexpr int units = Traits::kHeadDim * sizeof(typename Traits::Query) / 16, row_lanes = kRowLanes<units>;
    int const lane = lane_index(), first_unit = lane % row_lanes;
    CUTE_NO_UNROLL
    for (int row = lane / row_lanes; row < Traits::kGroupRows; row += 32 / row_lanes) {
      char const* from = address_of(tile, first_row + row);
      CUTE_UNROLL
      for (int step = 0; step < units; step += row_lanes) {
        int const unit = first_unit + step;
        // Only the last unit can be padding, unless the rotation has asked for whole panels.
        bool const present = (step + row_lanes < units && !Traits::kQuantized) || unit < params.q_units;
        copy_unit_async(to.address(row, first_unit, 0, step), from + 16 * unit, present);
      }
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
  }

  // Eight lanes store a row of a panel.
  template <class Staging>
  CUTE_DEVICE void scatter(WorkTile const& tile, int first_row, Staging staging) const {
    int const lane = lane_index(), unit = lane % 8;
    Sequence const sequence = tile.sequence;
    __syncwarp();
    CUTE_UNROLL
    for (int pass = 0; pass < 4; ++pass) {
      int const row = 4 * pass + lane / 8;
      RowPlace const at = place_in<Traits>(tile, params, first_row + row);
      auto* to =
          reinterpret_cast<uint4*>(row_address(params.out_rows, tile.batch, sequence.q_start + at.token, at.head));
      int const units = at.token < sequence.queries ? params.out_units : 0;
      CUTE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        store_streaming_if(8 * panel + unit < units, to + 8 * panel + unit,
                           reinterpret_cast<uint4 const&>(staging(panel).at(row, unit)));
      }
    }
  }
};

}  // namespace fa3
