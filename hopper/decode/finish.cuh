// Merges what a worker's crews left of a tile.
#pragma once

#include "hopper/decode/traits.cuh"

namespace fa3 {

template <class Traits>
CUTE_DEVICE MergedQuad merge_crews(typename Traits::Shared const& shared, int row, int quad) {
  MergedQuad merged, parts[Traits::kCrews];
  CUTE_UNROLL
  for (int crew = 0; crew < Traits::kCrews; ++crew) {
    parts[crew] = {shared[crew].weights[row], shared[crew].sums[row][quad]};
  }
  merged.add_all(parts);
  return merged;
}

template <class Traits, class Params>
CUTE_DEVICE void store_quad(Params const& params, WorkTile const& tile, MergedQuad const& merged, int row, int quad) {
  if (quad >= 2 * params.out_units) return;
  RowPlace const place = place_in<Traits>(tile, params, row);
  merged.store<typename Traits::Output>(params, tile.batch, tile.sequence.q_start, place, quad);
}

// Into the output, or into this worker's part.
template <class Traits, class Params>
CUTE_DEVICE void finish_tile(Params const& params, WorkTile const& tile, typename Traits::Shared const& shared) {
  constexpr int row_quads = Traits::kValueDim / 4;
  auto const workspace = workspace_of(params);
  int const rows = rows_in<Traits>(tile, params), thread = Traits::thread_in_worker();
  if (!Traits::kInvariant && tile.split.parts > 1 && thread == 0) workspace.describe(tile, rows);
  for (uint32_t at = thread; at < rows * row_quads; at += Traits::kWorkerThreads) {
    int const row = at / row_quads, quad = at % row_quads;
    MergedQuad const merged = merge_crews<Traits>(shared, row, quad);
    if (tile.split.parts > 1) {
      workspace.sums(tile.split.slot(), row)[quad] = merged.sums;
      if (quad == 0) workspace.weight(tile.split.slot(), row) = merged.weight;
    } else {
      store_quad<Traits>(params, tile, merged, row, quad);
    }
  }
}

// Each worker leaves its part in its first crew's memory, where the others read it. So no second kernel is needed.
template <class Traits, class Params>
CUTE_DEVICE void finish_in_cluster(Params const& params, WorkTile const& tile, typename Traits::Shared& shared) {
  constexpr int row_quads = Traits::kValueDim / 4, largest_cluster = 8;
  auto weight_of = [](auto& memory, int row) -> RowWeight& {  // in the row's padding
    return reinterpret_cast<RowWeight&>(memory.sums[row][row_quads]);
  };
  uint32_t const quads = rows_in<Traits>(tile, params) * row_quads;
  for (uint32_t at = threadIdx.x; at < quads; at += Traits::kThreads) {
    int const row = at / row_quads, quad = at % row_quads;
    MergedQuad const merged = merge_crews<Traits>(shared, row, quad);
    shared[0].sums[row][quad] = merged.sums;
    if (quad == 0) weight_of(shared[0], row) = merged.weight;
  }
  cluster_sync();
  uint32_t const first = (threadIdx.x / 32 * params.cluster_size + block_rank_in_cluster()) * 32 + threadIdx.x % 32;
  for (uint32_t at = first; at < quads; at += Traits::kThreads * params.cluster_size) {
    int const row = at / row_quads, quad = at % row_quads;
    MergedQuad merged, parts[largest_cluster];
    CUTE_UNROLL
    for (int rank = 0; rank < largest_cluster; ++rank) {
      if (rank >= params.cluster_size) continue;
      auto& theirs = in_block(shared[0], rank);
      parts[rank] = {weight_of(theirs, row), theirs.sums[row][quad]};
    }
    merged.add_all(parts);
    store_quad<Traits>(params, tile, merged, row, quad);
  }
  cluster_sync();  // a block's memory must outlive the others' reads
}

}  // namespace fa3
