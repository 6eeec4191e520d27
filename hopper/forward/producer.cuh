// The producer warps. Each warp has one job, so a full ring holds up no other: publishing tiles, or loading their
// Q, K or V.
#pragma once

#include "hopper/forward/kv_source.cuh"
#include "hopper/forward/paged_source.cuh"
#include "hopper/forward/publisher.cuh"
#include "hopper/forward/rows_io.cuh"

namespace fa3 {

template <class Traits, class Params>
struct Producer {
  static constexpr int kLoaders = 1 + Traits::kKeyWarps + Traits::kValueWarps;

  Params const& params;
  typename Traits::Shared& shared;

  CUTE_DEVICE void run(int warp) {
    if (warp == 0) {
      Publisher<Traits, Params>(params, shared).run();
    } else if (warp == 1) {
      if (Traits::kPacked || elect_one_sync()) run_q_loader();
    } else if (Traits::kPaged || elect_one_sync()) {
      int const key_member = warp - 2 - Traits::kValueWarps;
      key_member >= 0 ? run_k_loader(Traits::kKeyWarps > 1 ? key_member : 0)
                      : run_v_loader(Traits::kValueWarps > 1 ? warp - 2 : 0);
    }
  }

 private:
  CUTE_DEVICE auto source(WorkTile const& tile, int member) const {
    if constexpr (Traits::kPaged) {
      return PagedSource<Traits, Params>{params, tile, member};
    } else {
      return KvSource<Traits, Params>{params, tile};
    }
  }

  CUTE_DEVICE void run_q_loader() {
    typename Traits::QRing::Position at;
    for_each_tile<Traits::kPacked>([&](WorkTile const& tile) {
#pragma unroll(Traits::kPacked ? 1 : Traits::kGroups)
      for (int group = 0; group < Traits::kGroups; ++group) {
        FullBarrier& full = shared.q_ring[group].acquire(at);
        RowsIo<Traits, Params>{params}.load_queries(tile, group * Traits::kGroupRows, shared.q[group], full);
        if (Traits::kPacked) __syncwarp();
      }
      at.advance();
    });
  }

  CUTE_DEVICE void run_k_loader(int member) {
    uint32_t loaded = 0;
    load_blocks(shared.k_ring, [&](WorkTile const& tile, BlockVisit visit, int stage, auto acquire) {
      source(tile, member).load_k(visit.key(), shared.k[stage], [&]() -> FullBarrier& {
        FullBarrier& full = acquire();
        if constexpr (Traits::kMasked) shared.visits[stage] = visit;
        return full;
      });
      if constexpr (Traits::kQueued) shared.blocks_loaded = ++loaded;
    });
  }

  CUTE_DEVICE void run_v_loader(int member) {
    load_blocks(shared.v_ring, [&](WorkTile const& tile, BlockVisit visit, int stage, auto acquire) {
      source(tile, member).load_v(visit.key(), shared.v[stage], acquire);
    });
  }

  template <bool WholeWarp, class Visit>
  CUTE_DEVICE void for_each_tile(Visit visit) {
    for (typename Traits::WorkRing::Position at;; at.advance()) {
      shared.work_ring.wait(at);
      conditional_t<WholeWarp, WorkTile const&, WorkTile const> tile = shared.work[at.stage];
      if (tile.blocks == 0) return;
      visit(tile);
      if (WholeWarp) __syncwarp();
      if (!WholeWarp || lane_index() == 0) shared.work_ring.empty[at.stage].arrive();
    }
  }

  template <class Load>
  CUTE_DEVICE void load_blocks(typename Traits::BlockRing& ring, Load load) {
    typename Traits::BlockRing::Position at;
    typename Traits::RunRing::Position run_at;
    BlockRun run{};
    for_each_tile<Traits::kPaged>([&](WorkTile const& tile) {
      CUTE_NO_UNROLL
      for (int block = tile.blocks - 1; block >= 0; --block, at.advance()) {
        BlockVisit const visit = Traits::kMasked ? next_visit(run, run_at) : BlockVisit{key_of<Traits>(tile, block)};
        load(tile, visit, at.stage, [&]() -> FullBarrier& { return ring.acquire(at); });
        if (Traits::kPaged) __syncwarp();
      }
    });
    ring.drain(at);
  }

  CUTE_DEVICE BlockVisit next_visit(BlockRun& run, typename Traits::RunRing::Position& at) {
    if (run.visited == 0) {
      shared.run_ring.wait(at);
      run = shared.runs[at.stage];
      if (Traits::kPaged) __syncwarp();
      if (!Traits::kPaged || lane_index() == 0) shared.run_ring.empty[at.stage].arrive();
      at.advance();
    }
    int const last = 31 - __clz(run.visited);
    run.visited ^= 1u << last;
    return {run.first_key + last * Traits::kKeys + int(run.partial >> last & 1)};
  }
};

}  // namespace fa3
