// How other warps learn from the publisher what comes next.
#pragma once

#include "hopper/forward/traits.cuh"

namespace fa3 {

// A warp that multiplies must be known to stay together.
template <class Traits, bool WholeWarp, bool Multiplies = false, class Visit>
CUTE_DEVICE void for_each_tile(typename Traits::Shared& shared, Visit visit) {
  for (typename Traits::WorkRing::Position at;; at.advance()) {
    shared.work_ring.wait(at);
    conditional_t<WholeWarp, WorkTile const&, WorkTile const> tile = shared.work[at.stage];
    if (Multiplies ? any_lane(tile.blocks == 0) : tile.blocks == 0) return;
    visit(tile);
    if (WholeWarp) __syncwarp();
    if (!WholeWarp || lane_index() == 0) shared.work_ring.empty[at.stage].arrive();
    if (Multiplies) __syncwarp();
  }
}

// The next block under a user's mask.
template <class Traits, bool WholeWarp>
CUTE_DEVICE BlockVisit next_visit(typename Traits::Shared& shared, BlockRun& run,
                                  typename Traits::RunRing::Position& at) {
  if (run.visited == 0) {
    shared.run_ring.wait(at);
    run = shared.runs[at.stage];
    if (WholeWarp) __syncwarp();
    if (!WholeWarp || lane_index() == 0) shared.run_ring.empty[at.stage].arrive();
    at.advance();
  }
  int const last = 31 - __clz(run.visited);
  run.visited ^= 1u << last;
  return {run.first_key + last * Traits::kKeys + int(run.partial >> last & 1)};
}

}  // namespace fa3
