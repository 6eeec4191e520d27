// Lays all requests' blocks of keys end to end, and gives each team of workers an equal stretch.
//
// Every worker derives that from the lengths, so nothing is planned ahead and there is no counter. A tile is followed
// by a gap that stands for what it costs besides its keys. The members of a team take tiles that read the same memory.
#pragma once

#include "hopper/split/parts.cuh"

namespace fa3 {

// A schedule reads the lengths 32 at a time, and would wait for memory each time. No two threads fetch the same sector,
// since prefetches of one are not merged.
template <class Traits, class Params>
CUTE_DEVICE void prefetch_lengths(Params const& params) {
  int const batch = 8 * threadIdx.x;
  if (batch >= params.q_lengths.sequences) return;
  if (Traits::kRagged) prefetch_to_l1(static_cast<int const*>(params.q_lengths.offsets) + batch);
  if (Traits::kPaged) prefetch_to_l1(static_cast<int const*>(params.k_lengths.offsets) + batch);
}

// A worker has two slots: for a tile that it continues, and for one that it starts.
struct StretchSlots {
  uint32_t team, first_of_member, workers;

  CUTE_DEVICE int continuing(int of_team) const { return first_of_member + of_team; }
  CUTE_DEVICE int starting(int of_team) const { return workers + continuing(of_team); }

  CUTE_DEVICE Split between(uint32_t first_team, uint32_t last_team) const {
    return {int(team - first_team), int(last_team - first_team + 1), starting(first_team), continuing(first_team)};
  }

  template <class Params>
  CUTE_DEVICE void clear(Params const& params) const {
    workspace_of(params).record(continuing(team)).split.parts = 0;
    workspace_of(params).record(starting(team)).split.parts = 0;
  }
};

template <class Cost>
struct Stretch {
  uint32_t team;
  Cost quota;

  CUTE_DEVICE Cost begin() const { return team * quota; }
  CUTE_DEVICE Cost end() const { return begin() + quota; }

  // Calls visit(batch, request, index, where it starts) for each tile that reaches into the stretch. `request_of` gives
  // a request's `tiles` and their `tile_cost`, and `own` is the cost of the lane's request. The whole warp takes part.
  template <class RequestOf, class Visit>
  CUTE_DEVICE void for_each_tile(int requests, Cost own, RequestOf request_of, Visit visit) const {
    int const lane = lane_index();
    int batch = 0;
    Cost through = sum_through_lane(own);
    while (!any_lane(through > begin())) {
      if ((batch += 32) >= requests) return;
      own = batch + lane < requests ? request_of(batch + lane).cost() : 0;
      through = __shfl_sync(kAllLanes, through, 31) + sum_through_lane(own);
    }
    int const found = __popc(__ballot_sync(kAllLanes, through <= begin()));
    Cost at = __shfl_sync(kAllLanes, through - own, found);
    for (batch += found; batch < requests && at < end(); ++batch) {
      auto const request = request_of(batch);
      uint32_t index = request.tiles > 1 && at < begin() ? (begin() - at) / request.tile_cost : 0;
      at += Cost(index) * request.tile_cost;
      for (; index < request.tiles && at < end(); ++index, at += request.tile_cost) visit(batch, request, index, at);
    }
  }

  // Of a tile that starts `at`, the first block within the stretch, and the one after the last.
  CUTE_DEVICE uint32_t first_block(Cost at) const { return ::max(begin(), at) - at; }
  CUTE_DEVICE uint32_t end_block(Cost at, uint32_t blocks) const { return ::min(end() - at, Cost(blocks)); }
};

}  // namespace fa3
