// Lays all requests' blocks of keys end to end, and gives each team of workers an equal stretch.
//
// Every worker derives that from the lengths, so nothing is planned ahead and there is no counter. A team's members
// take neighbouring KV heads of the same keys, which lie together in memory.
#pragma once

#include "hopper/decode/traits.cuh"

namespace fa3 {

template <class Traits, class Params>
class DecodeSchedule {
 public:
  CUTE_DEVICE explicit DecodeSchedule(Params const& params)
      : params(params), team(blockIdx.x >> params.team_bits), member(blockIdx.x - (team << params.team_bits)) {}

  // Calls visit(WorkTile) for each of this worker's tiles. The whole warp takes part.
  template <class Visit>
  CUTE_DEVICE void for_each_tile(Visit visit) {
    int const requests = params.q_lengths.sequences, lane = lane_index();
    uint64_t total = 0;
#pragma unroll 4
    for (int batch = lane; batch < requests; batch += 32) total += request(batch).cost();
    total = __shfl_sync(kAllLanes, sum_through_lane(total), 31);
    quota = ::max((total + teams() - 1) / teams(), uint64_t(Traits::kWarps));

    uint64_t start = 0;
    for (int first = 0; first < requests && start < begin() + quota; first += 32) {
      uint64_t const own = first + lane < requests ? request(first + lane).cost() : 0;
      uint64_t const before = start + sum_through_lane(own) - own;
      uint32_t ours = __ballot_sync(kAllLanes, own > 0 && before + own > begin() && before < begin() + quota);
      if (ours == 0) start = __shfl_sync(kAllLanes, before + own, 31);
      if (ours == 0) continue;
      start = __shfl_sync(kAllLanes, before, __ffs(ours) - 1);
      for (int batch = first + __ffs(ours) - 1; batch < requests && start < begin() + quota; ++batch) {
        start = visit_request(batch, start, visit);
      }
      return;
    }
  }

  // A worker has two slots: for a tile that it continues, and for one that it starts.
  CUTE_DEVICE int continuing_slot(int of_team) const { return member * teams() + of_team; }
  CUTE_DEVICE int starting_slot(int of_team) const { return gridDim.x + continuing_slot(of_team); }

  CUTE_DEVICE void clear_slots() const {
    workspace_of(params).record(continuing_slot(team)).split.parts = 0;
    workspace_of(params).record(starting_slot(team)).split.parts = 0;
  }

 private:
  // A tile costs about as much as this many more blocks.
  static constexpr uint32_t kTileCost = Traits::kWarps;

  struct Request {
    Sequence sequence;
    BlockRange range;
    uint32_t tiles;  // of each member

    CUTE_DEVICE uint32_t tile_cost() const { return range.blocks + kTileCost; }
    CUTE_DEVICE uint64_t cost() const { return uint64_t(tiles) * tile_cost(); }
  };

  CUTE_DEVICE uint32_t teams() const { return gridDim.x >> params.team_bits; }
  CUTE_DEVICE uint32_t member_heads() const { return params.streams >> params.team_bits; }
  CUTE_DEVICE uint64_t begin() const { return team * quota; }

  CUTE_DEVICE Request request(int batch) const {
    Sequence const sequence = Sequence::of<Traits>(params, batch);
    typename Traits::KeyMask const mask{sequence, params.window_left, params.window_right};
    uint32_t const rows = sequence.queries <= params.decode_queries ? sequence.queries * params.packing.heads : 0;
    return {sequence, mask.template blocks<Traits::kKeys>(0, sequence.queries - 1),
            ceil_div(rows, uint32_t(Traits::kRows)) * member_heads()};
  }

  // Returns where the next request starts.
  template <class Visit>
  CUTE_DEVICE uint64_t visit_request(int batch, uint64_t start, Visit visit) const {
    Request const whole = request(batch);
    uint32_t const first = start < begin() ? (begin() - start) / whole.tile_cost() : 0;
    uint64_t at = start + uint64_t(first) * whole.tile_cost();
    for (uint32_t index = first; index < whole.tiles && at < begin() + quota; ++index, at += whole.tile_cost()) {
      WorkTile tile;
      tile.batch = batch;
      tile.sequence = whole.sequence;
      tile.kv_head = (index % member_heads() << params.team_bits) + member;
      tile.head = tile.kv_head * params.packing.heads;
      tile.row = index / member_heads() * Traits::kRows;
      if (cut(tile, whole.range, at)) visit(tile);
    }
    return at;
  }

  // Gives the tile that starts `at` this team's blocks, which may be none. False if it has no part in it.
  CUTE_DEVICE bool cut(WorkTile& tile, BlockRange range, uint64_t at) const {
    uint32_t const blocks = range.blocks, grain = ceil_div(blocks, params.most_parts);
    uint32_t const first_team = at / quota, last_team = (at + (blocks - 1) / grain * grain) / quota;
    auto blocks_before = [&](uint64_t place) {
      return ::min(round_up(uint32_t(::min(::max(place, at) - at, uint64_t(blocks))), grain), blocks);
    };
    tile.first_key = range.first_key + blocks_before(begin()) * Traits::kKeys;
    tile.blocks = blocks_before(begin() + quota) - blocks_before(begin());
    tile.split = {int(team - first_team), int(last_team - first_team + 1), starting_slot(first_team),
                  continuing_slot(first_team)};
    return team <= last_team;
  }

  Params const& params;
  uint32_t team, member;
  uint64_t quota;
};

}  // namespace fa3
