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
    constexpr int k_writers = Traits::kWidens ? 4 + Traits::kConverterWarps : Traits::kKeyWarps;
    constexpr int v_writers = Traits::kLoadersTranspose ? 3 : Traits::kConverts ? 4 : Traits::kValueWarps;
    shared.k_ring.init(Traits::kGroups * params.cluster_size, k_writers);
    shared.v_ring.init(Traits::kGroups * params.cluster_size, v_writers);
    for (int stage = 0; Traits::kConverts && stage < Traits::kStages; ++stage) {
      shared.k_landed[stage].init(1), shared.v_landed[stage].init(1);
    }
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    if (io.in_boxes()) params.q.prefetch();
    if (!Traits::kGathered) params.k.prefetch(), params.v.prefetch();
    if (io.in_boxes()) params.out.prefetch();
  }
  if constexpr (Traits::kSeeded) {
    if (threadIdx.x < 8) shared.seed[threadIdx.x] = {0x64646464, 0x6464, 0, 0};  // six times 1024
    tma_store_fence();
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
  int const warp = warp_uniform(threadIdx.x / 32);
  // A publisher that reads no global memory has its first tile ready by the time that the kernel before has ended.
  constexpr bool publishes_early = !Traits::kQueued && !Traits::kDescaled;
  if (runs_beside_decoding<Traits>(params)) {  // that kernel has waited for all before it
    __threadfence();
    let_next_kernel_start();
  } else if (!publishes_early) {
    wait_for_previous_kernel();
  }

  constexpr int producer_warps = 4 * Traits::kProducerGroups;
  if (warp < producer_warps) {
    cutlass::arch::warpgroup_reg_dealloc<Traits::kProducerRegisters>();
    if (publishes_early && warp > 0) wait_for_previous_kernel();
    Producer<Traits, Params>{params, shared}.run(warp);
    // Later kernels wait only for this one, so it must not end before the decode kernel.
    if (runs_beside_decoding<Traits>(params) && warp == 0) wait_for_previous_kernel();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Traits::kConsumerRegisters>();
    if (publishes_early) wait_for_previous_kernel();
    Seat const seat{warp / 4 - Traits::kProducerGroups, warp % 4, lane_index() == 0 && warp % 4 < params.cluster_size};
    Consumer<Traits, Params>(params, shared, seat).run();
  }
}

}  // namespace fa3
