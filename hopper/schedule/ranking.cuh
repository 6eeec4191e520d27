// Deals whole tiles to teams from the dearest to the cheapest, back and forth, so that all have about as much work.
//
// Every worker derives that from the lengths, by a counting sort in which lane n of a warp counts the n-th grade of
// cost. Grade 0 is the dearest.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

struct RankedTile {
  int batch;       // negative once a team has had all of its tiles
  uint32_t index;  // in the request
};

// `cost_of` gives the cost of each of a request's tiles, or 0 if it has none. The whole warp takes part in each call.
template <class CostOf>
class Ranking {
 public:
  CUTE_DEVICE Ranking(int requests, uint32_t tiles_each, uint32_t teams, uint32_t dearest, CostOf cost_of)
      : requests(requests), tiles_each(tiles_each), teams(teams), dearest(dearest), cost_of(cost_of) {
    int const lane = lane_index();
    uint32_t count = 0;
    for (int batch = 0; batch < requests; batch += 32) {
      int const grade = grade_of(batch + lane);
      uint32_t alike = __ballot_sync(kAllLanes, grade >= 0);
      CUTE_UNROLL
      for (int bit = 1; bit < 32; bit *= 2)
        alike &= __ballot_sync(kAllLanes, grade & bit) ^ (lane & bit ? 0 : kAllLanes);
      count += __popc(alike);
    }
    through = sum_through_lane(count) * tiles_each;
    ranked = __shfl_sync(kAllLanes, through, 31);
  }

  // About what the busiest team has. Each lane tries one.
  CUTE_DEVICE float longest_share() const {
    uint32_t const team = lane_index() * (teams - 1) / 31;
    uint32_t steps = 0;
    for (uint32_t round = 0; round * teams < ranked; ++round) steps += kSteps - grade_at(rank_of(team, round));
    return __reduce_max_sync(kAllLanes, steps) * (dearest * (1.f / kSteps));
  }

  CUTE_DEVICE RankedTile tile_of(uint32_t team, uint32_t round) const {
    uint32_t const rank = rank_of(team, round);
    if (rank >= ranked) return {-1};
    int const grade = grade_at(rank);
    uint32_t const in_grade = __shfl_sync(kAllLanes, through, grade) - 1 - rank;
    return {nth_request(grade, in_grade / tiles_each), in_grade % tiles_each};
  }

 private:
  static constexpr int kSteps = 31;  // from the dearest to nothing

  CUTE_DEVICE uint32_t rank_of(uint32_t team, uint32_t round) const {
    return round * teams + (round % 2 ? teams - 1 - team : team);
  }

  CUTE_DEVICE int grade_of(int batch) const {
    uint32_t const cost = batch < requests ? cost_of(batch) : 0;
    return cost > 0 ? int(((dearest - cost) * kSteps + dearest / 2) / dearest) : -1;
  }

  // Past the last rank, that of no cost.
  CUTE_DEVICE int grade_at(uint32_t rank) const {
    int grade = 0;
    CUTE_UNROLL
    for (int step = 16; step > 0; step /= 2)
      grade += __shfl_sync(kAllLanes, through, grade + step - 1) <= rank ? step : 0;
    return grade;
  }

  CUTE_DEVICE int nth_request(int grade, int nth) const {
    for (int batch = 0; batch < requests; batch += 32) {
      uint32_t const alike = __ballot_sync(kAllLanes, grade_of(batch + lane_index()) == grade);
      int const through_lane = __popc(alike << (31 - lane_index()));
      if (nth < __popc(alike)) return batch + __popc(__ballot_sync(kAllLanes, through_lane <= nth));
      nth -= __popc(alike);
    }
    return -1;
  }

  int requests;
  uint32_t tiles_each, teams, dearest;
  CostOf cost_of;
  uint32_t through, ranked;  // how many tiles have this lane's grade or a dearer one, and any
};

}  // namespace fa3
