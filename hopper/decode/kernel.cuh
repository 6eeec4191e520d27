// The decode kernel, for requests whose queries fill only 16 rows of a KV head. It is bound by memory.
#pragma once

#include "hopper/decode/mainloop.cuh"
#include "hopper/decode/schedule.cuh"

namespace fa3 {

// Merges what the warps left, into the output or into this worker's part.
template <class Traits, class Params>
CUTE_DEVICE void finish_tile(Params const& params, WorkTile const& tile, typename Traits::Shared const& shared) {
  constexpr int row_quads = Traits::kValueDim / 4;
  auto const workspace = workspace_of(params);
  int const rows = rows_in<Traits>(tile, params);
  if (tile.split.parts > 1 && threadIdx.x == 0) workspace.describe(tile, rows);
  for (uint32_t at = threadIdx.x; at < rows * row_quads; at += Traits::kThreads) {
    int const row = at / row_quads, quad = at % row_quads;
    MergedQuad merged, parts[Traits::kWarps];
    CUTE_UNROLL
    for (int warp = 0; warp < Traits::kWarps; ++warp)
      parts[warp] = {shared[warp].weights[row], shared[warp].sums[row][quad]};
    merged.add_all(parts);
    if (tile.split.parts > 1) {
      workspace.sums(tile.split.slot(), row)[quad] = merged.sums;
      if (quad == 0) workspace.weight(tile.split.slot(), row) = merged.weight;
    } else if (quad < 2 * params.out_units) {
      RowPlace const place = place_in<Traits>(tile, params, row);
      merged.store<typename Traits::Output>(params, tile.batch, tile.sequence.q_start, place, quad);
    }
  }
}

// Fetches a small page table while the lengths load. Short calls would otherwise wait for one and then the other.
template <int Threads, class Params>
CUTE_DEVICE void prefetch_small_table(Params const& params) {
  constexpr int line = 32;
  int64_t const entries = params.q_lengths.sequences * params.pages.row_stride;
  if (entries > Threads * line || threadIdx.x * line >= entries) return;
  asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<int const*>(params.pages.table) + threadIdx.x * line));
}

template <class Config, class Params>
CUTE_DEVICE void decode(Params const& params) {
  using Traits = DecodeTraits<Config>;
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Traits::Shared*>(shared_bytes);
  int const warp = warp_uniform(threadIdx.x / 32);
  DecodeSchedule<Traits, Params> schedule(params);
  wait_for_previous_kernel();
  if constexpr (Traits::kPaged) prefetch_small_table<Traits::kThreads>(params);

  if (params.most_parts > 1 && threadIdx.x == 0) schedule.clear_slots();
  schedule.for_each_tile([&](WorkTile& tile, auto find_split) {
    DecodeWarp<Traits, Params>(params, tile, shared[warp]).run(warp, find_split);
    __syncthreads();
    finish_tile<Traits>(params, tile, shared);
    __syncthreads();
  });
  if (Traits::kRagged) clear_unused_tokens<Traits::kThreads>(params, blockIdx.x, gridDim.x);
}

}  // namespace fa3
