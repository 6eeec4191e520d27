// The backward kernel: persistent over tiles of keys, with a warp that loads, one that sends dQ on, and two consumer
// warpgroups.
#pragma once

#include "hopper/backward/mainloop.cuh"
#include "hopper/backward/producer.cuh"

namespace fa3 {

template <class Config, class Params>
CUTE_DEVICE void backward(Params const& params) {
  using Traits = BackwardTraits<Config>;
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Traits::Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    constexpr int warps = 8;
    shared.stage_ring.init(warps, 2);
    shared.k_ring.init(warps);
    shared.v_ring.init(warps);
    constexpr int dq_warps = Traits::kSharesKeys || Traits::kAlternates ? 4 : warps;
    shared.dq_ring.init(1, dq_warps);
    for (auto& ring : shared.ds_ring) ring.init(dq_warps, Traits::kSharesKeys ? 4 : warps);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    params.q.prefetch(), params.k.prefetch(), params.v.prefetch(), params.dout.prefetch();
  }
  __syncthreads();
  wait_for_previous_kernel();

  int const warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Traits::kProducerRegisters>();
    if (warp == 0) BackwardProducer<Traits, Params>(params, shared).run();
    if constexpr (!Traits::kSharesKeys) {
      if (warp == 1 && elect_one_sync()) StagedDq<Traits, Params>{params, shared}.run_writer();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Traits::kConsumerRegisters>();
    BackwardConsumer<Traits, Params>(params, shared, warp / 4 - 1, warp % 4).run();
  }
}

}  // namespace fa3
