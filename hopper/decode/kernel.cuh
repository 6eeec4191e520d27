// The decode kernel, for requests whose queries fill at most 32 rows of a KV head. It is bound by memory.
#pragma once

#include "hopper/decode/finish.cuh"
#include "hopper/decode/mainloop.cuh"
#include "hopper/decode/schedule.cuh"

namespace fa3 {

// Fetches a small page table while the lengths load. Short calls would otherwise wait for one and then the other.
template <int Threads, class Params>
CUTE_DEVICE void prefetch_small_table(Params const& params) {
  constexpr int line = 32;
  int64_t const entries = params.q_lengths.sequences * params.pages.row_stride;
  if (entries > Threads * line || threadIdx.x * line >= entries) return;
  prefetch_to_l1(static_cast<int const*>(params.pages.table) + threadIdx.x * line);
}

template <class Config, class Params>
CUTE_DEVICE void decode(Params const& params) {
  using Traits = DecodeTraits<Config>;
  extern __shared__ __align__(1024) char shared_bytes[];
  int const worker = Traits::kWorkers > 1 ? warp_uniform(Traits::worker_in_block()) : 0;
  int const warp = warp_uniform(Traits::thread_in_worker() / 32);
  auto& shared = reinterpret_cast<typename Traits::Shared*>(shared_bytes)[worker];
  DecodeSchedule<Traits, Params> schedule(params, blockIdx.x * Traits::kWorkers + worker);
  wait_for_previous_kernel();
  prefetch_lengths<Traits>(params);
  if constexpr (Traits::kPaged) prefetch_small_table<Traits::kThreads>(params);

  if (params.workspace.slots > 0 && Traits::thread_in_worker() == 0) schedule.slots().clear(params);
  schedule.for_each_tile([&](WorkTile& tile, auto find_split) {
    WorkTile own = tile;
    DecodeWarp<Traits, Params> share(params, tile, own, shared, warp);
    share.run(find_split);
    if constexpr (Traits::kCrews == 1) return share.finish_alone();
    share.hand_over();
    Traits::sync_worker();
    if (Traits::in_clusters(params)) return finish_in_cluster<Traits>(params, tile, shared);
    finish_tile<Traits>(params, tile, shared);
    Traits::sync_worker();
  });
  if (Traits::kRagged) clear_unused_tokens<Traits::kThreads>(params, blockIdx.x, gridDim.x);
}

}  // namespace fa3
