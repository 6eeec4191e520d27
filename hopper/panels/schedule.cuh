// Which tiles a worker of the kernel for large heads takes without a planner. A team's members take neighbouring rows
// of a request, and so find each other's keys in L2.
#pragma once

#include "hopper/panels/traits.cuh"
#include "hopper/schedule/ranking.cuh"
#include "hopper/schedule/stretch.cuh"

namespace fa3 {

template <class Traits, class Params>
CUTE_DEVICE bool in_stretches(Params const& params) {
  return (Traits::kPaged || Traits::kSparse) && !Traits::kMasked && params.team_size > 0;
}

template <class Traits, class Params>
class PanelSchedule {
 public:
  CUTE_DEVICE explicit PanelSchedule(Params const& params) : params(params), stretch{blockIdx.x / params.team_size} {}

  // Tiles stay whole if that is about as fast as cutting them. They are then ranked, or else all count as the dearest.
  template <class Publish>
  CUTE_DEVICE void for_each_tile(Publish publish) {
    prefetch_lengths<Traits>(params);
    bool const may_cut = params.most_parts > 1;
    if (may_cut && lane_index() == 0) slots().clear(params);
    auto const [cost, tiles, most_tiles, dearest] = tally();
    uint32_t const cut = ::max(ceil_div(cost, teams()), ceil_div(dearest, params.most_parts - may_cut));
    uint32_t const whole = ceil_div(tiles, teams()) * dearest;
    // Idle workers leave their power to the others, which is worth a sixteenth.
    uint32_t const limit = may_cut ? cut + cut / 16 + kSplitCost : whole;
    if (tiles > teams() && dearest <= limit && whole > cut + kTileCost) {
      auto cost_of = [&](int batch) { return request(batch).cost_of_each(); };
      Ranking const ranking(params.q_lengths.sequences, most_tiles, teams(), dearest, cost_of);
      if (ranking.longest_share() <= limit) return follow_ranking(ranking, publish);
    }
    stretch.quota = whole <= limit ? (least_tile_cost = dearest, whole) : cut;
    follow_stretch(publish);
  }

 private:
  // In blocks: what a tile costs besides its keys, and what it costs a call to store parts and merge them.
  static constexpr uint32_t kTileCost = 2, kSplitCost = 8;

  // A team takes a stream's rows in several turns. Each counts as a tile that visits all that any query sees.
  struct Request {
    uint32_t row_tiles, turns, tiles, blocks, tile_cost;

    CUTE_DEVICE uint32_t cost() const { return tiles * tile_cost; }
    CUTE_DEVICE uint32_t cost_of_each() const { return tiles > 0 ? tile_cost : 0; }
  };

  CUTE_DEVICE uint32_t teams() const { return gridDim.x / params.team_size; }
  CUTE_DEVICE uint32_t member() const { return blockIdx.x - stretch.team * params.team_size; }
  CUTE_DEVICE StretchSlots slots() const { return {stretch.team, member() * teams(), gridDim.x}; }

  CUTE_DEVICE BlockRange range_of(Sequence sequence) const {
    return Traits::KeyMask::of(sequence, params).template blocks<Traits::kKeyAlignment>(0, sequence.queries - 1);
  }

  CUTE_DEVICE Request request(int batch) const {
    Sequence const sequence = Sequence::of<Traits>(params, batch);
    uint32_t const row_tiles = ceil_div(sequence.queries * params.packing.heads, uint32_t(Traits::kRows));
    uint32_t const turns = ceil_div(row_tiles, params.team_size), blocks = range_of(sequence).blocks;
    return {row_tiles, turns, turns * params.streams, blocks, ::max(blocks + kTileCost, least_tile_cost)};
  }

  struct Tally {
    uint32_t cost, tiles, most_tiles, dearest;
  };

  CUTE_DEVICE Tally tally() const {
    Tally own{};
    for (int batch = lane_index(); batch < params.q_lengths.sequences; batch += 32) {
      Request const each = request(batch);
      own = {own.cost + each.cost(), own.tiles + each.tiles, ::max(own.most_tiles, each.tiles),
             ::max(own.dearest, each.cost_of_each())};
    }
    return {__reduce_add_sync(kAllLanes, own.cost), __reduce_add_sync(kAllLanes, own.tiles),
            __reduce_max_sync(kAllLanes, own.most_tiles), __reduce_max_sync(kAllLanes, own.dearest)};
  }

  template <class Ranking, class Publish>
  CUTE_DEVICE void follow_ranking(Ranking const& ranking, Publish publish) const {
    for (uint32_t round = 0;; ++round) {
      auto const [batch, index] = ranking.tile_of(stretch.team, round);
      if (batch < 0) return;
      Request const whole = request(batch);
      if (index < whole.tiles) publish_blocks(batch, whole, index, 0, whole.blocks, publish);
    }
  }

  template <class Publish>
  CUTE_DEVICE void follow_stretch(Publish publish) const {
    int const requests = params.q_lengths.sequences, lane = lane_index();
    stretch.for_each_tile(
        requests, lane < requests ? request(lane).cost() : 0, [&](int batch) { return request(batch); },
        [&](int batch, Request const& whole, uint32_t index, uint32_t at) {
          publish_blocks(batch, whole, index, stretch.first_block(at), stretch.end_block(at, whole.blocks), publish);
        });
  }

  // This member's rows of a request's tile, over its blocks from `first` to before `end`.
  template <class Publish>
  CUTE_DEVICE void publish_blocks(int batch, Request const& whole, uint32_t index, uint32_t first, uint32_t end,
                                  Publish publish) const {
    int const row_tile = own_row_tile(index % whole.turns, whole.turns);
    if (first >= end || row_tile >= whole.row_tiles) return;
    publish([&](WorkTile& tile) {
      describe_tile<Traits>(tile, params,
                            {batch, int(index / whole.turns), row_tile, Sequence::of<Traits>(params, batch), 1});
      if (end - first < whole.blocks) keep_part(tile, first, end);
    });
  }

  // Under a causal mask the first rows see fewer keys than they count as, so they alternate with the last.
  CUTE_DEVICE int own_row_tile(uint32_t turn, uint32_t turns) const {
    return (turn % 2 ? turn / 2 : turns - 1 - turn / 2) * params.team_size + member();
  }

  CUTE_DEVICE void keep_part(WorkTile& tile, uint32_t first, uint32_t end) const {
    BlockRange const range = range_of(tile.sequence);
    tile.first_key = range.first_key + first * Traits::kKeys;
    tile.blocks = end - first;
    tile.split = slots().between(stretch.team - ceil_div(first, stretch.quota),
                                 stretch.team + ceil_div(range.blocks - end, stretch.quota));
  }

  Params const& params;
  Stretch<uint32_t> stretch;  // the host sees to it that the costs fit
  uint32_t least_tile_cost = 0;
};

}  // namespace fa3
