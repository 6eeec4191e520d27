// The decode kernel's stretches. A team's members take neighbouring KV heads of the same keys, which lie together in
// memory. With clusters, a team is one worker, and a cluster's stretches make up one tile.
//
// For batch invariance a tile has fixed parts, which follow from its own length alone. A team takes those that start in
// its stretch. Each has a slot, and all are merged in one way, whether by their one worker or by the kernel after.
#pragma once

#include "hopper/decode/traits.cuh"
#include "hopper/schedule/stretch.cuh"
#include "hopper/split/combine.cuh"

namespace fa3 {

template <class Traits, class Params>
class DecodeSchedule {
 public:
  CUTE_DEVICE DecodeSchedule(Params const& params, uint32_t worker)
      : params(params), stretch{worker >> params.team_bits}, member(worker - (stretch.team << params.team_bits)) {}

  // Calls visit(WorkTile, finish) for each of this worker's tiles. The tile lacks its split until finish() is called,
  // which can wait until its first loads are on their way. The whole warp takes part.
  template <class Visit>
  CUTE_DEVICE void for_each_tile(Visit visit) {
    int const requests = params.q_lengths.sequences, lane = lane_index();
    uint64_t prefill = 0;
    auto tally = [&](Request const& each) { return prefill += each.prefill_cost, each.cost(); };
    uint64_t own = lane < requests ? tally(request(lane)) : 0, total = own;
#pragma unroll 4
    for (int batch = 32 + lane; batch < requests; batch += 32) total += tally(request(batch));
    total = sum_over_lanes(total);
    uint32_t const busy = Traits::kRagged && Traits::kPaged ? busy_teams(total, sum_over_lanes(prefill)) : teams();
    stretch.quota = ::max((total + busy - 1) / busy, uint64_t(Traits::kCrews));
    stretch.for_each_tile(
        requests, own, [&](int batch) { return request(batch); },
        [&](int batch, Request const& whole, uint32_t index, uint64_t at) {
          WorkTile tile = place(batch, whole.sequence, index);
          if constexpr (Traits::kInvariant) {
            visit_fixed_parts(tile, whole.range, at, visit);
          } else {
            visit_own_part(tile, whole.range, at, visit);
          }
        });
  }

  CUTE_DEVICE StretchSlots slots() const { return {stretch.team, member * teams(), workers()}; }

 private:
  // A tile costs about as much as this many more blocks. Large heads have far more of Q to load and of the output to
  // store.
  static constexpr uint32_t kTileCost = Traits::kCrews * (Traits::kSlices == 1 ? 1 : Traits::kWidens ? 2 : 4);

  struct Request {
    Sequence sequence;
    BlockRange range;
    uint32_t tiles, tile_cost;  // of each member
    uint64_t prefill_cost;      // what it takes in the forward kernel, if it goes there

    CUTE_DEVICE uint64_t cost() const { return uint64_t(tiles) * tile_cost; }
  };

  static CUTE_DEVICE uint64_t sum_over_lanes(uint64_t value) {
    constexpr int bits = 27;
    return (uint64_t(__reduce_add_sync(kAllLanes, uint32_t(value >> bits))) << bits) +
           __reduce_add_sync(kAllLanes, uint32_t(value) % (1 << bits));
  }

  static CUTE_DEVICE uint32_t workers() { return gridDim.x * Traits::kWorkers; }
  CUTE_DEVICE uint32_t teams() const { return workers() >> params.team_bits; }
  CUTE_DEVICE uint32_t member_heads() const { return params.streams >> params.team_bits; }

  // Some of the multiprocessors can keep memory busy. The others are left to a prefill that runs at the same time.
  CUTE_DEVICE uint32_t busy_teams(float decode, float prefill) const {
    return prefill > 0.15f * decode ? __float2uint_ru(teams() * params.least_share) : teams();
  }

  // Short parts fill the GPU with a single request, and long ones cost a full GPU less.
  CUTE_DEVICE int part_blocks(BlockRange range) const {
    int const fewest_keys = Traits::kShortestPart * (range.blocks * Traits::kKeys <= 2048 ? 1 : 2);
    return ::max(ceil_div(uint32_t(range.blocks), params.most_parts), uint32_t(fewest_keys / Traits::kKeys));
  }

  CUTE_DEVICE Request request(int batch) const {
    Sequence const sequence = Sequence::of<Traits>(params, batch);
    auto const mask = Traits::KeyMask::of(sequence, params);
    uint32_t const rows = sequence.queries <= params.decode_queries ? sequence.queries * params.packing.heads : 0;
    BlockRange const range = mask.template blocks<Traits::kKeys>(0, sequence.queries - 1);
    uint32_t const tile_cost =
        Traits::in_clusters(params)
            ? ::max(ceil_div(range.blocks, params.cluster_size), Traits::kCrews) * params.cluster_size
            : range.blocks + kTileCost * (Traits::kInvariant ? ceil_div(range.blocks, part_blocks(range)) : 1);
    // Multiplying a key with 128 rows takes about as long as reading it in FP8.
    uint32_t const prefill_tiles = ceil_div(sequence.queries * params.packing.heads - rows, 128u) * member_heads();
    return {sequence, range, ceil_div(rows, uint32_t(Traits::kRows)) * member_heads(), tile_cost,
            uint64_t(prefill_tiles) * range.blocks / sizeof(typename Traits::KvStorage)};
  }

  CUTE_DEVICE WorkTile place(int batch, Sequence sequence, uint32_t index) const {
    WorkTile tile;
    tile.batch = batch;
    tile.sequence = sequence;
    uint32_t const row_tile = index < member_heads() ? 0 : index / member_heads();
    tile.kv_head = (index - row_tile * member_heads() << params.team_bits) + member;
    tile.head = tile.kv_head * params.packing.heads;
    tile.row = row_tile * Traits::kRows;
    return tile;
  }

  // This team's blocks of the tile that starts `at`. Where parts are limited, or in a cluster, there may be none while
  // a part is still due.
  template <class Visit>
  CUTE_DEVICE void visit_own_part(WorkTile& tile, BlockRange range, uint64_t at, Visit visit) const {
    uint32_t const blocks = range.blocks;
    uint32_t first = stretch.first_block(at), end = stretch.end_block(at, blocks), last_cut = blocks - 1;
    if (blocks > params.most_parts) {
      uint32_t const grain = ceil_div(blocks, params.most_parts);
      first = round_up(first, grain), end = ::min(round_up(end, grain), blocks), last_cut = last_cut / grain * grain;
    }
    if (first > last_cut && !Traits::in_clusters(params)) return;
    first = ::min(first, end);
    tile.first_key = range.first_key + first * Traits::kKeys;
    tile.blocks = end - first;
    visit(tile, [&] { tile.split = slots().between(at / stretch.quota, (at + last_cut) / stretch.quota); });
  }

  // A team has one set of slots for the tiles that it finishes, and one for its last, which other teams write at once.
  template <class Visit>
  CUTE_DEVICE void visit_fixed_parts(WorkTile& tile, BlockRange range, uint64_t at, Visit visit) const {
    uint32_t const blocks = part_blocks(range), cost = blocks + kTileCost,
                   parts = ceil_div(uint32_t(range.blocks), blocks);
    uint32_t const first_team = at / stretch.quota, last_team = (at + (parts - 1) * cost) / stretch.quota;
    if (stretch.team > last_team) return;
    int const first_slot =
        (first_team == last_team ? slots().continuing(last_team) : slots().starting(first_team)) * params.most_parts;
    uint32_t part = ceil_div(stretch.first_block(at), cost);
    for (; part < parts && at + part * cost < stretch.end(); ++part) {
      tile.first_key = range.first_key + part * blocks * Traits::kKeys;
      tile.blocks = ::min(blocks, range.blocks - part * blocks);
      tile.split = {int(part), int(parts), first_slot, first_slot};
      visit(tile, [] {});
    }
    if (parts == 1) return;
    tile.split = slots().between(first_team, last_team);
    PartRecord record = record_of(tile, rows_in<Traits>(tile, params));
    record.fixed_parts = parts, record.first_fixed_slot = first_slot;
    if (first_team == last_team) {
      merge_share<typename Traits::Output, Traits::kWorkerThreads, Traits::kWideMerge>(params, record,
                                                                                       Traits::thread_in_worker());
    } else if (Traits::thread_in_worker() == 0) {
      workspace_of(params).record(tile.split.slot()) = record;
    }
  }

  Params const& params;
  Stretch<uint64_t> stretch;
  uint32_t member;
};

}  // namespace fa3
