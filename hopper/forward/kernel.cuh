// The forward kernel: persistent, with one or two producer warpgroups and two consumers.
#pragma once

#include "hopper/forward/mainloop.cuh"
#include "hopper/forward/producer.cuh"

namespace fa3 {

template <class Traits, class Params>
CUTE_DEVICE void prepare_shared_memory(Params const& params, typename Traits::Shared& shared) {
  RowsIo<Traits, Params> const io{params};
  if (threadIdx.x == 0) {
    shared.work_ring.init(Traits::kConsumerWarps + Producer<Traits, Params>::kFollowers);
    for (auto& ring : shared.q_ring) ring.init(4, io.q_writers());
    if (Traits::kMasked) shared.run_ring.init(Traits::kKeyWarps + Traits::kValueWarps);
    if (Traits::kQueued) shared.blocks_loaded = 0;
    shared.k_ring.init(Traits::kGroups * params.cluster_size, Traits::kWidens ? 4 : Traits::kKeyWarps);
    shared.v_ring.init(Traits::kGroups * params.cluster_size, Traits::kConverts ? 4 : Traits::kValueWarps);
    for (int stage = 0; Traits::kConverts && stage < Traits::kStages; ++stage) {
      shared.k_landed[stage].init(1), shared.v_landed[stage].init(1);
    }
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    if (io.in_boxes()) params.q.prefetch();
    if (!Traits::kGathered) params.k.prefetch(), params.v.prefetch();
    if (io.in_boxes()) params.out.prefetch();
  }
  if constexpr (Traits::kMmaSum) {
    constexpr uint32_t ones = 0x38383838;
    constexpr int units = Traits::kKeys / 16;
    if (threadIdx.x < 8 * units) {
      for (auto& tile : shared.v) {
        auto& unit = tile.at(Traits::kValueDim + threadIdx.x / units, threadIdx.x % units);
        reinterpret_cast<uint4&>(unit) = {ones, ones, ones, ones};
      }
    }
    tma_store_fence();
  }
  __syncthreads();
  if (params.cluster_size > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

template <class Config, class Params>
CUTE_DEVICE void forward(Params const& params) {
  using Traits = ForwardTraits<Config>;
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Traits::Shared*>(shared_bytes);
  prepare_shared_memory<Traits>(params, shared);
  wait_for_previous_kernel();

  int const warp = warp_uniform(threadIdx.x / 32);
  constexpr int producer_warps = 4 * Traits::kProducerGroups;
  if (warp < producer_warps) {
    cutlass::arch::warpgroup_reg_dealloc<Traits::kProducerRegisters>();
    Producer<Traits, Params>{params, shared}.run(warp);
  } else {
    cutlass::arch::warpgroup_reg_alloc<Traits::kConsumerRegisters>();
    Seat const seat{warp / 4 - Traits::kProducerGroups, warp % 4, lane_index() == 0 && warp % 4 < params.cluster_size};
    Consumer<Traits, Params>(params, shared, seat).run();
  }
}

}  // namespace fa3
