// The segment GEMM: persistent, with two consumer warpgroups of 64 rows each and one warp that loads.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/segment_gemm/schedule.cuh"
#include "csrc/cutlass_kernels/tma.cuh"
#include "csrc/cutlass_kernels/wgmma.cuh"

namespace fa3 {

template <class Config>
struct GemmShared {
  static constexpr int kDepth = 64, kConsumerWarps = 8;
  using Weights = conditional_t<Config::kRowMajor, SharedTile<kDepth, 2 * Config::kColumns>,
                                SharedTile<Config::kColumns, 2 * kDepth>>;

  SharedTile<Config::kRows, 2 * kDepth> x[Config::kStages];
  Weights weights[Config::kStages];
  SharedTile<16, 128> out[kConsumerWarps][2];
  Ring<Config::kStages> ring;
};

// The maps of x and the output clip at the segment's end.
CUTE_DEVICE RaggedOrigin origin_in(GemmTile const& tile, int row, int column) {
  return {tile.rows.start + tile.rows.length, 0, kRaggedExtent - tile.rows.length + tile.row + row, column};
}

template <class Config, class Params>
CUTE_DEVICE void load_operands(Params const& params, GemmShared<Config>& shared) {
  using Element = typename Config::Element;
  constexpr int depth = GemmShared<Config>::kDepth, half = Config::kRows / 2;
  SegmentSchedule<Config, Params> schedule(params);
  Cursor<Config::kStages> at;
  for (GemmTile tile; schedule.next(tile);) {
    for (int channel = 0; tile.weights >= 0 && channel < params.channels; channel += depth, at.advance()) {
      FullBarrier& full = shared.ring.acquire(at);
      if (!elect_one_sync()) continue;
      if (params.cluster_size == 1) {
        load_tile<Element, Config::kRows>(params.x, origin_in(tile, 0, channel), shared.x[at.stage], full,
                                          CacheHint::EVICT_NORMAL);
      } else {  // each block fetches half of the rows for both
        int const row = half * block_rank_in_cluster();
        RaggedOrigin const from = origin_in(tile, row, channel);
        full.arrive_and_expect_tx(sizeof(shared.x[0]));
        SM90_TMA_LOAD_MULTICAST_5D::copy(&params.x, reinterpret_cast<uint64_t*>(&full), 0b11,
                                         uint64_t(CacheHint::EVICT_NORMAL), shared.x[at.stage].panel(0, row),
                                         from.column, from.row, 0, from.end, kRaggedRewind);
      }
      TileOrigin const from{tile.weights, 0, Config::kRowMajor ? channel : tile.column,
                            Config::kRowMajor ? tile.column : channel};
      load_tile<Element, Config::kRowMajor ? depth : Config::kColumns>(params.weights, from, shared.weights[at.stage],
                                                                       full, CacheHint::EVICT_NORMAL);
    }
    __syncwarp();
  }
  shared.ring.drain(at);
}

template <class Config, class Params>
class GemmConsumer {
 public:
  CUTE_DEVICE GemmConsumer(Params const& params, GemmShared<Config>& shared, int warp)
      : params(params), shared(shared), warp(warp) {}

  CUTE_DEVICE void run() {
    SegmentSchedule<Config, Params> schedule(params);
    for (GemmTile tile; schedule.next(tile);) {
      Sums sums;
      if (any_lane(tile.weights >= 0)) {
        multiply(sums);
      } else {
        set_to_zero(sums);
      }
      if (any_lane(tile.row + 16 * warp < tile.rows.length)) store(sums, tile);
    }
    tma_store_wait<0>();
  }

 private:
  using Element = typename Config::Element;
  using Sums = Accumulator<Config::kColumns>;
  static constexpr int kDepth = GemmShared<Config>::kDepth;

  CUTE_DEVICE void multiply(Sums& sums) {
    uint32_t before;
    CUTE_NO_UNROLL
    for (int channel = 0; channel < params.channels; channel += kDepth, at.advance()) {
      shared.ring.wait(at);
      auto const& weights = shared.weights[at.stage];
      warpgroup_arrive();
      CUTE_UNROLL
      for (int step = 0; step < kDepth / 16; ++step) {
        uint64_t const a = shared.x[at.stage].descriptor(warp / 4 * 64, 2 * step);
        uint64_t const b = Config::kRowMajor ? weights.descriptor(16 * step, 0) : weights.descriptor(0, 2 * step);
        Wgmma<Element, Config::kColumns, Config::kRowMajor>::add(sums.data(), a, b, channel > 0 || step > 0);
      }
      warpgroup_commit_batch();
      warpgroup_wait<1>();
      if (channel > 0) release(before);
      before = at.stage;
    }
    warpgroup_wait<0>();
    fence_registers(sums);
    release(before);
  }

  // A warpgroup tells each block of the cluster once.
  CUTE_DEVICE void release(uint32_t stage) const {
    shared.ring.empty[stage].arrive(warp % 4, warp % 4 < params.cluster_size && threadIdx.x % 32 == 0);
  }

  // A warp sends its 16 rows in panels of 64 columns, through two buffers in turn.
  CUTE_DEVICE void store(Sums const& sums, GemmTile const& tile) {
    int const lane = lane_index();
    CUTE_UNROLL
    for (int panel = 0; panel < Config::kColumns / 64; ++panel) {
      auto& staged = shared.out[warp][panels++ % 2];
      tma_store_wait<1>();
      __syncwarp();
      CUTE_UNROLL
      for (int step = 0; step < 4; ++step) {
        float const* values = sums.data() + 32 * panel + 8 * step;
        auto word = [&](int nth) { return pack_pair<Element>(values[2 * nth], values[2 * nth + 1]); };
        SM90_U32x4_STSM_N::copy(word(0), word(1), word(2), word(3), staged.at(lane % 16, 2 * step + lane / 16));
      }
      tma_store_fence();
      __syncwarp();
      if (lane == 0) {
        store_panel(params.out, &staged, origin_in(tile, 16 * warp, tile.column + 64 * panel), CacheHint::EVICT_NORMAL);
        tma_store_arrive();
      }
    }
  }

  Params const& params;
  GemmShared<Config>& shared;
  int warp;
  Cursor<Config::kStages> at;
  uint32_t panels = 0;
};

template <class Config, class Params>
CUTE_DEVICE void segment_gemm(Params const& params) {
  using Shared = GemmShared<Config>;
  static_assert(sizeof(Shared) == Config::kSharedBytes);
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.ring.init(2 * params.cluster_size, 2);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    params.x.prefetch(), params.weights.prefetch(), params.out.prefetch();
  }
  cluster_sync();
  wait_for_previous_kernel();

  int const warp = warp_uniform(threadIdx.x / 32);
  if (warp == Shared::kConsumerWarps) {
    load_operands<Config>(params, shared);
  } else {
    GemmConsumer<Config, Params>(params, shared, warp).run();
  }
}

}  // namespace fa3
