// The producer warpgroup. One thread of each warp has one job, so a full ring holds up no other:
// publishing tiles, or loading their Q, K or V.
#pragma once

#include "csrc/cutlass_kernels/tma.cuh"
#include "hopper/forward/kv_source.cuh"

namespace fa3 {

template <class Traits, class Params>
struct Producer {
  static constexpr int kLoaders = 3;

  Params const& params;
  typename Traits::Shared& shared;

  CUTE_DEVICE void run(int warp) {
    DenseKvSource<Traits, Params> const source{params};
    if (warp == 0) {
      publish_tiles();
    } else if (warp == 1) {
      load_queries();
    } else if (warp == 2) {
      load_blocks(shared.k_ring, [&](WorkTile const& tile, int block, int stage, FullBarrier& full) {
        source.load_k(tile, block, shared.k[stage], full);
      });
    } else {
      load_blocks(shared.v_ring, [&](WorkTile const& tile, int block, int stage, FullBarrier& full) {
        source.load_v(tile, block, shared.v[stage], full);
      });
    }
  }

 private:
  CUTE_DEVICE void publish_tiles() {
    typename Traits::WorkRing::Position at;
    visit_tiles<Traits::kCausal>(params.schedule, cluster_id_in_grid().x, [&](uint32_t batch_head, int row_tile) {
      FullBarrier& full = shared.work_ring.acquire(at);
      describe_tile<Traits>(shared.work[at.stage], params, batch_head, row_tile);
      full.arrive();
      at.advance();
    });
    FullBarrier& full = shared.work_ring.acquire(at);
    shared.work[at.stage].blocks = 0;
    full.arrive();
  }

  template <class Visit>
  CUTE_DEVICE void for_each_tile(Visit visit) {
    for (typename Traits::WorkRing::Position at;; at.advance()) {
      shared.work_ring.wait(at);
      WorkTile const tile = shared.work[at.stage];
      if (tile.blocks == 0) return;
      visit(tile);
      shared.work_ring.empty[at.stage].arrive();
    }
  }

  CUTE_DEVICE void load_queries() {
    typename Traits::QRing::Position at;
    for_each_tile([&](WorkTile const& tile) {
      CUTE_UNROLL
      for (int group = 0; group < Traits::kGroups; ++group) {
        TileOrigin const from{tile.batch, tile.head, tile.row + group * Traits::kGroupRows, 0};
        load_tile<typename Traits::Element, Traits::kGroupRows>(
            params.q, from, shared.q[group], shared.q_ring[group].acquire(at), CacheHint::EVICT_FIRST);
      }
      at.advance();
    });
  }

  template <class Load>
  CUTE_DEVICE void load_blocks(typename Traits::BlockRing& ring, Load load) {
    typename Traits::BlockRing::Position at;
    for_each_tile([&](WorkTile const& tile) {
      CUTE_NO_UNROLL
      for (int block = tile.blocks - 1; block >= 0; --block, at.advance())
        load(tile, block, at.stage, ring.acquire(at));
    });
    ring.drain(at);
  }
};

}  // namespace fa3
