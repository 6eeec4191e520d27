// The producer warp that decides what comes next: tiles, and under a user's mask their blocks.
#pragma once

#include "hopper/forward/traits.cuh"
#include "hopper/schedule/tile_order.cuh"
#include "hopper/schedule/tile_queue.cuh"
#include "hopper/user_mask.cuh"

namespace fa3 {

template <class Traits, class Params>
class Publisher {
 public:
  CUTE_DEVICE Publisher(Params const& params, typename Traits::Shared& shared) : params(params), shared(shared) {}

  CUTE_DEVICE void run() {
    if constexpr (Traits::kQueued) {
      follow_queue();
      if (elect_one_sync()) publish_end();
    } else if (elect_one_sync()) {
      follow_order();
      publish_end();
    }
  }

  // For a schedule that has the whole warp call publish(describe) for each tile.
  template <class Schedule>
  CUTE_DEVICE void follow(Schedule schedule) {
    schedule.for_each_tile([&](auto describe) {
      once([&] {
        FullBarrier& full = shared.work_ring.acquire(at());
        describe(tile());
        full.arrive();
      });
      ++tiles;
    });
    if (elect_one_sync()) publish_end();
  }

 private:
  // A tile is claimed only when the loads are this near the end of the last one, or one worker would hoard several.
  static constexpr int kLeadBlocks = (Traits::kMasked ? 768 : 512) / Traits::kKeys;

  CUTE_DEVICE void follow_order() {
    visit_tiles<Traits::kCausal>(params.schedule, cluster_id_in_grid().x, [&](uint32_t stream, int row_tile) {
      FullBarrier& full = shared.work_ring.acquire(at());
      describe_tile<Traits>(
          tile(), params,
          {int(stream / params.streams), int(stream % params.streams), row_tile, Sequence::of<Traits>(params, 0),
           int(params.most_parts), int(stream * params.schedule.row_tiles + row_tile)});
      full.arrive();
      ++tiles;
    });
  }

  CUTE_DEVICE void follow_queue() {
    TileQueue<Traits, Params> const queue{params};
    uint32_t blocks_published = 0;
    for (uint32_t index = queue.first(); index < queue.size(); index = queue.claim()) {
      TilePlace place;
      if (!queue.find(index, place)) continue;
      do {
        once([&] {
          shared.work_ring.acquire(at());
          describe_tile<Traits>(tile(), params, place);
        });
        if constexpr (Traits::kMasked) {
          publish_masked_tile();
        } else {
          once([&] { shared.work_ring.full[at().stage].arrive(); });
        }
        blocks_published += tile().blocks;
        ++tiles;
      } while (Traits::kInvariant && place.slot < 0 && uint32_t(++place.row_tile) % place.parts > 0);
      while (any_lane(blocks_published - shared.blocks_loaded > kLeadBlocks)) __nanosleep(100);
    }
  }

  // The trip count must come first, so the mask's summary is read twice.
  CUTE_DEVICE void publish_masked_tile() {
    int const end = key_of<Traits>(tile(), tile().blocks);
    int blocks = 0;
    for_each_run(end, [&](BlockRun run) { blocks += __popc(run.visited); });
    once([&] {
      tile().blocks = ::max(blocks, 1);
      shared.work_ring.full[at().stage].arrive();
    });
    // A block past the last key loads as zeros.
    if (blocks == 0) return publish_run({round_up(tile().sequence.keys, Traits::kKeys), 1, 1});
    for_each_run(end, [&](BlockRun run) {
      if (run.visited != 0) publish_run(run);
    });
  }

  // Each lane looks at one block.
  template <class Visit>
  CUTE_DEVICE void for_each_run(int end, Visit visit) const {
    UserMask<Traits, Traits::kKeys, Params> const user{params};
    CUTE_NO_UNROLL
    for (; end > key_of<Traits>(tile(), 0); end -= 32 * Traits::kKeys) {
      int const first_key = end - 32 * Traits::kKeys, key = first_key + lane_index() * Traits::kKeys;
      RowPlace const first{place_in<Traits>(tile(), params, 0).token, tile().head};
      RowPlace const last{place_in<Traits>(tile(), params, Traits::kRows - 1).token,
                          int(tile().head + rows_per_token<Traits::kPacked>(params.packing) - 1)};
      auto const mask = mask_of<Traits>(tile(), params);
      bool const at_edge = key < mask.key_begin(last.token) || key + Traits::kKeys > mask.key_end(first.token);
      uint32_t const summary = key >= key_of<Traits>(tile(), 0) ? user.summary(tile().batch, first, last, key) : 0;
      bool const partial = at_edge || (summary & kSomeHidden) || tile().scale.template needs_sign<Traits>();
      visit({first_key, __ballot_sync(kAllLanes, summary & kSomeVisible), __ballot_sync(kAllLanes, partial)});
    }
  }

  CUTE_DEVICE void publish_run(BlockRun run) {
    once([&] {
      auto const run_at = Traits::RunRing::Position::after(runs);
      FullBarrier& full = shared.run_ring.acquire(run_at);
      shared.runs[run_at.stage] = run;
      full.arrive();
    });
    ++runs;
  }

  CUTE_DEVICE void publish_end() {
    FullBarrier& full = shared.work_ring.acquire(at());
    tile().blocks = 0;
    full.arrive();
  }

  template <class Work>
  static CUTE_DEVICE void once(Work work) {
    __syncwarp();
    if (elect_one_sync()) work();
    __syncwarp();
  }

  CUTE_DEVICE auto at() const { return Traits::WorkRing::Position::after(tiles); }
  CUTE_DEVICE WorkTile& tile() const { return shared.work[at().stage]; }

  Params const& params;
  typename Traits::Shared& shared;
  uint32_t tiles = 0, runs = 0;  // published so far; positions would take twice the registers
};

}  // namespace fa3
