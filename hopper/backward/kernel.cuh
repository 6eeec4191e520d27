// The backward kernel: persistent over tiles of keys, with a warp that loads, two that send dQ on, and two consumer
// warpgroups.
#pragma once

#include "hopper/backward/narrow_consumer.cuh"
#include "hopper/backward/producer.cuh"
#include "hopper/backward/wide_consumers.cuh"

namespace fa3 {

template <class Traits>
CUTE_DEVICE void init_barriers(typename Traits::Shared& shared) {
  constexpr int one = 4, both = 8;  // consumers, in warps
  for (auto& barrier : shared.published) barrier.init(1);
  shared.k_ring.init(both);
  shared.dq_ring.init(1, Traits::kWide || Traits::kAlternates ? one : both);
  if constexpr (Traits::kWide) {
    shared.stage_ring.init(both);
    shared.dout_ring.init(both);
    shared.v_ring.init(one);
    shared.ds_ring.init(both, one);
    shared.has_weights.init(one);
  } else {
    shared.stage_ring.init(both, 2);
    shared.v_ring.init(both);
    shared.ds_ring.init(Traits::kAlternates ? one : both, both);
  }
  cutlass::arch::fence_barrier_init();
}

template <class Config, class Params>
CUTE_DEVICE void backward(Params const& params) {
  using Traits = BackwardTraits<Config>;
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Traits::Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    init_barriers<Traits>(shared);
    shared.own_claims = blockIdx.x;
  } else if (threadIdx.x == 32) {
    params.q.prefetch(), params.k.prefetch(), params.v.prefetch(), params.dout.prefetch();
  }
  __syncthreads();
  int const warp = warp_uniform(threadIdx.x / 32);
  // The pass before has waited for the inputs. The producer needs that pass only for the counter and the stats.
  if (warp > 0 || !is_one_wave(params)) wait_for_previous_kernel();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<Traits::kProducerRegisters>();
    if (warp == 0) BackwardProducer<Traits, Params>(params, shared).run();
    if (warp >= 2) DqSender<Traits, Params>{params, shared}.run(warp - 2);
  } else if constexpr (!Traits::kWide) {
    cutlass::arch::warpgroup_reg_alloc<Traits::kConsumerRegisters>();
    NarrowConsumer<Traits, Params>(params, shared, warp / 4 - 1, warp % 4).run();
  } else if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<Traits::kConsumerRegisters - Traits::kLentRegisters>();
    ValueConsumer<Traits, Params>(params, shared, warp % 4).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Traits::kConsumerRegisters + Traits::kLentRegisters>();
    KeyConsumer<Traits, Params>(params, shared, warp % 4).run();
  }
}

}  // namespace fa3
