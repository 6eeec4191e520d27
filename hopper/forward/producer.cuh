// The producer warps. Each warp has one job, so a full ring holds up no other: publishing tiles, loading their
// Q, K or V, or converting those.
#pragma once

#include "hopper/forward/converter.cuh"
#include "hopper/forward/follower.cuh"
#include "hopper/forward/kv_source.cuh"
#include "hopper/forward/paged_source.cuh"
#include "hopper/forward/publisher.cuh"
#include "hopper/forward/rows_io.cuh"

namespace fa3 {

template <class Traits, class Params>
struct Producer {
  static constexpr int kFollowers = 1 + Traits::kKeyWarps + Traits::kValueWarps + Traits::kConverterWarps;

  Params const& params;
  typename Traits::Shared& shared;

  CUTE_DEVICE void run(int warp) {
    if (warp == 0) {
      Publisher<Traits, Params>(params, shared).run();
    } else if (warp == 1) {
      if (kWarpLoadsQ || elect_one_sync()) run_q_loader();
    } else if (Traits::kConverterWarps > 0 && warp >= 4) {
      if constexpr (Traits::kConverterWarps > 0) run_converter(warp - 4);
    } else if (Traits::kWarpsLoad || elect_one_sync()) {
      int const key_member = warp - 2 - Traits::kValueWarps;
      key_member >= 0 ? run_k_loader(Traits::kKeyWarps > 1 ? key_member : 0)
                      : run_v_loader(Traits::kValueWarps > 1 ? warp - 2 : 0);
    }
  }

 private:
  using Position = typename Traits::BlockRing::Position;
  static constexpr bool kWarpLoadsQ = Traits::kPacked || Traits::kLoadersTranspose;

  CUTE_DEVICE auto source(WorkTile const& tile, int member) const {
    if constexpr (Traits::kFollowsPages) {
      return PagedSource<Traits, Params>{params, tile, member};
    } else {
      return KvSource<Traits, Params>{params, tile};
    }
  }

  CUTE_DEVICE void run_q_loader() {
    typename Traits::QRing::Position at;
    uint32_t blocks = 0;
    for_each_tile<Traits, kWarpLoadsQ>(shared, [&](WorkTile const& tile) {
#pragma unroll(kWarpLoadsQ ? 1 : Traits::kGroups)
      for (int group = 0; group < Traits::kGroups; ++group) {
        FullBarrier& full = shared.q_ring[group].acquire(at);
        if (Traits::kPacked || !kWarpLoadsQ || elect_one_sync()) {
          RowsIo<Traits, Params>{params}.load_queries(tile, group * Traits::kGroupRows, shared.q[group], full);
        }
        if (kWarpLoadsQ) __syncwarp();
      }
      at.advance();
      if constexpr (Traits::kLoadersTranspose) {
        CUTE_NO_UNROLL
        for (int left = tile.blocks; left > 0; --left) help_with_v(blocks++, 2);
      }
    });
    help_with_v(blocks, 2);
  }

  // The loaders of Q and K help a block late, so that their own loads are not held up.
  CUTE_DEVICE void help_with_v(uint32_t next_block, int member) {
    if constexpr (Traits::kLoadersTranspose) {
      if (next_block > 0) transpose_as_loader<Traits>(shared, Position::after(next_block - 1), member);
    }
  }

  // Where there are no warps to spare, a loader converts what it has loaded.
  CUTE_DEVICE void run_k_loader(int member) {
    uint32_t loaded = 0;
    Position const end = load_blocks([&](WorkTile const& tile, BlockVisit visit, Position at) {
      auto& to = reinterpret_cast<typename Traits::LandedK&>(shared.k[at.stage]);
      KeySizes sizes;
      if constexpr (Traits::kQuantized) sizes = source(tile, member).sizes_of(visit.key());
      source(tile, member).load_k(visit.key(), to, [&]() -> FullBarrier& {
        FullBarrier& full = shared.k_ring.acquire(at);
        if constexpr (Traits::kMasked) shared.visits[at.stage] = visit;
        if constexpr (Traits::kQuantized) shared.key_sizes[at.stage] = sizes;
        return Traits::kWidens ? shared.k_landed[at.stage] : full;
      });
      if constexpr (Traits::kQueued) shared.blocks_loaded = loaded + 1;
      if constexpr (Traits::kIdleConsumerWidens) {
        if (!consumer_widens<Traits>(tile, params)) converter(0).convert_keys(at);
      }
      help_with_v(loaded++, 1);
    });
    help_with_v(loaded, 1);
    shared.k_ring.drain(end);
  }

  CUTE_DEVICE void run_v_loader(int member) {
    shared.v_ring.drain(load_blocks([&](WorkTile const& tile, BlockVisit visit, Position at) {
      auto& to = reinterpret_cast<typename Traits::LandedV&>(shared.v[at.stage]);
      source(tile, member).load_v(visit.key(), to, [&]() -> FullBarrier& {
        FullBarrier& full = shared.v_ring.acquire(at);
        return Traits::kConverts ? shared.v_landed[at.stage] : full;
      });
      if constexpr (Traits::kIdleConsumerWidens) {
        if (!consumer_widens<Traits>(tile, params)) converter(0).convert_values(at);
      }
      if constexpr (Traits::kLoadersTranspose) transpose_as_loader<Traits>(shared, at, 0);
    }));
  }

  // Where K is converted too, V trails it by a block, as it does in the consumers.
  CUTE_DEVICE void run_converter(int member) {
    uint32_t blocks = 0;
    for_each_tile<Traits, true>(shared, [&](WorkTile const& tile) {
      uint32_t const end = blocks + tile.blocks;
      auto keys = [&, own = !consumer_widens<Traits>(tile, params)](uint32_t block) {
        converter(member).pass_keys(Position::after(block));
        if (own) converter(member).convert_keys(Position::after(block));
      };
      if constexpr (Traits::kWidens) keys(blocks);
      CUTE_NO_UNROLL
      for (; blocks < end; ++blocks) {
        if constexpr (Traits::kWidens) {
          if (blocks + 1 < end) keys(blocks + 1);
        }
        converter(member).convert_values(Position::after(blocks));
      }
    });
  }

  CUTE_DEVICE auto converter(int member) const {
    return Converter<Traits, Traits::kLoadersConvert ? 4 : 1>{shared, member};
  }

  // Returns the position after the last block.
  template <class Load>
  CUTE_DEVICE Position load_blocks(Load load) {
    Position at;
    typename Traits::RunRing::Position run_at;
    BlockRun run{};
    for_each_tile<Traits, Traits::kWarpsLoad>(shared, [&](WorkTile const& tile) {
      CUTE_NO_UNROLL
      for (int block = tile.blocks - 1; block >= 0; --block, at.advance()) {
        BlockVisit const visit = Traits::kMasked ? next_visit<Traits, Traits::kWarpsLoad>(shared, run, run_at)
                                                 : BlockVisit{key_of<Traits>(tile, block)};
        load(tile, visit, at);
        if (Traits::kWarpsLoad) __syncwarp();
      }
    });
    return at;
  }
};

}  // namespace fa3
