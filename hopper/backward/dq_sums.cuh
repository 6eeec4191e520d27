// Adds a warp's share of dQ to the sums in global memory.
#pragma once

#include "hopper/backward/traits.cuh"

namespace fa3 {

template <class Traits, class Params>
struct DqSums {
  Params const& params;
  typename Traits::Shared& shared;
  int group, warp;
  uint32_t* owed = nullptr;  // the turn that this warp has yet to pass on
  uint32_t next_turn;

  CUTE_DEVICE void add(Accumulator<64> const& values, Visit const& visit, int own_chunk) {
    Scratch<Traits, Params> const scratch{params};
    int const lane = lane_index();
    DqSlice& sums = scratch.dq(visit.block, group * Traits::kOwnChunks + own_chunk, warp);
    float const* own = values.data();
    if constexpr (Traits::kStagesDq) {
      DqSlice& staged = shared.dq[4 * group + warp];
      tma_store_wait<0>();
      __syncwarp();
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) staged.quads[i][lane] = {own[4 * i], own[4 * i + 1], own[4 * i + 2], own[4 * i + 3]};
      tma_store_fence();
      if (own_chunk == 0) take_turn(visit);
      __syncwarp();
      if (elect_one_sync()) {
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(&sums),
                     "r"(cast_smem_ptr_to_uint(&staged)), "n"(sizeof(DqSlice))
                     : "memory");
        tma_store_arrive();
      }
      __syncwarp();
    } else {
      if (own_chunk == 0) take_turn(visit);
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) {
        asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&sums.quads[i][lane]),
                     "f"(own[4 * i]), "f"(own[4 * i + 1]), "f"(own[4 * i + 2]), "f"(own[4 * i + 3]));
      }
    }
  }

  // Called a good while after add(), so that it seldom has to wait for those sums.
  CUTE_DEVICE void pass_turn() {
    if (!Traits::kDeterministic || owed == nullptr) return;
    if (Traits::kStagesDq) asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
    __syncwarp();
    if (lane_index() == 0) asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(owed), "r"(next_turn) : "memory");
    __syncwarp();
    owed = nullptr;
  }

  CUTE_DEVICE void drain() {
    pass_turn();
    if (Traits::kStagesDq) tma_store_wait<0>();
  }

 private:
  CUTE_DEVICE void take_turn(Visit const& visit) {
    if constexpr (Traits::kDeterministic) {
      owed = Scratch<Traits, Params>{params}.turn(visit.block, 4 * group + warp);
      next_turn = visit.key / Traits::kKeys + 1;
      for (uint32_t seen = 0; any_lane(seen < visit.turn);) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(owed) : "memory");
      }
      if (Traits::kStagesDq) asm volatile("fence.proxy.async.global;" ::: "memory");
    }
  }
};

}  // namespace fa3
