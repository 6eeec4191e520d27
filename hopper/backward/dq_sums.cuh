// Adds a visit's dQ to the sums in global memory.
#pragma once

#include "hopper/backward/traits.cuh"

namespace fa3 {

// With a fixed order, a tile adds to a block only after the tile before it has.
template <class Traits, class Params>
struct Turn {
  uint32_t* counter = nullptr;
  uint32_t next;

  CUTE_DEVICE void take(Params const& params, Visit const& visit, int warp) {
    if constexpr (Traits::kDeterministic) {
      counter = Scratch<Traits, Params>{params}.turn(visit.block, warp);
      next = visit.key / Traits::kKeys + 1;
      for (uint32_t seen = 0; seen < visit.turn;) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
      }
    }
  }

  CUTE_DEVICE void pass() const {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(counter), "r"(next) : "memory");
  }
};

// Consumers leave dQ in shared memory, and one thread of the producer group sends it on.
template <class Traits, class Params>
struct StagedDq {
  Params const& params;
  typename Traits::Shared& shared;

  // There is one buffer. But a consumer that skips every other phase of a barrier would confuse them, so it has two.
  CUTE_DEVICE void acquire(uint32_t nth) const {
    shared.dq_ring.acquire(Cursor<2>::after(nth));
    shared.dq_ring.acquire(Cursor<2>::after(nth + 1));
  }

  template <class Values>
  CUTE_DEVICE void stage(uint32_t nth, Values const& values, int first_chunk, int warp) const {
    float4* const to = shared.dq[4 * first_chunk + warp].quads[0] + lane_index();
    CUTE_UNROLL
    for (int i = 0; i < size(values) / 4; ++i) {
      float const* own = values.data() + 4 * i;
      to[i / 8 * 4 * 256 + i % 8 * 32] = {own[0], own[1], own[2], own[3]};
    }
    tma_store_fence();
    __syncwarp();
    arrive_as_warp(shared.dq_ring.full[nth % 2]);
  }

  // Wakes the sending thread with no dQ, so that it sees the end of the work.
  CUTE_DEVICE void stop(uint32_t nth) const {
    acquire(nth);
    arrive_as_warp(shared.dq_ring.full[nth % 2]);
  }

  CUTE_DEVICE void run_writer() const {
    for (uint32_t nth = 0;; ++nth) {
      shared.dq_ring.wait(Cursor<2>::after(nth));
      Visit const& visit = shared.visits[nth % 8];
      if (visit.ends_work) return;
      Turn<Traits, Params> turn;
      turn.take(params, visit, 0);
      if (Traits::kDeterministic) asm volatile("fence.proxy.async.global;" ::: "memory");
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                       &Scratch<Traits, Params>{params}.dq(visit.block, 0, 0)),
                   "r"(cast_smem_ptr_to_uint(shared.dq)), "n"(sizeof(shared.dq))
                   : "memory");
      tma_store_arrive();
      tma_store_wait<0>();
      shared.dq_ring.empty[nth % 2].arrive();
      if constexpr (Traits::kDeterministic) {
        asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
        turn.pass();
      }
    }
  }
};

// Where shared memory has no room, each warp adds its slices straight from its registers.
template <class Traits, class Params>
struct DirectDq {
  Params const& params;
  Turn<Traits, Params> turn;

  CUTE_DEVICE void add(Accumulator<64> const& values, Visit const& visit, int chunk, int warp) {
    if (chunk % 2 == 0) turn.take(params, visit, 2 * chunk + warp);
    __syncwarp();
    float4* const to = Scratch<Traits, Params>{params}.dq(visit.block, chunk, warp).quads[0] + lane_index();
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) {
      float const* own = values.data() + 4 * i;
      asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + 32 * i), "f"(own[0]),
                   "f"(own[1]), "f"(own[2]), "f"(own[3]));
    }
  }

  // Called a good while after add(), so that it seldom has to wait for those sums.
  CUTE_DEVICE void pass_turn() {
    if (!Traits::kDeterministic || turn.counter == nullptr) return;
    __syncwarp();
    if (lane_index() == 0) turn.pass();
    __syncwarp();
    turn.counter = nullptr;
  }
};

}  // namespace fa3
