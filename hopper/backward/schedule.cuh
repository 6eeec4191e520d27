// Which tile of keys comes next, and which blocks of queries it visits. A whole warp takes part in all of it.
// python/fa3/_attention/kernels/backward_schedule.py chooses the phases.
#pragma once

#include "hopper/backward/traits.cuh"
#include "hopper/user_mask.cuh"

namespace fa3 {

// Whether a stream runs the other way round: its last keys first, and each tile from its first queries to its last.
// Under a causal mask a tile then starts behind the one whose dQ it follows, and need not wait for it to get ahead.
template <class Traits, class Params>
CUTE_DEVICE bool is_mirrored(Params const& params, int batch, int kv_head) {
  return Traits::kDeterministic && !Traits::kRagged && !Traits::kMasked &&
         batch * params.kv_heads + kv_head < params.mirrored_streams;
}

// Whether each tile has a worker of its own. The workers start in order, so they then need no counter.
template <class Params>
CUTE_DEVICE bool is_one_wave(Params const& params) {
  return (params.phases[0].strands + params.phases[1].strands) * params.key_tiles <= gridDim.x;
}

// Tiles are claimed in order, so one that waits for an earlier one never waits in vain. A strand is one part of all the
// tiles of a stream. A phase's strands go in sections, the odd one first. Within a section the first keys go first, as
// under a causal mask they cost most.
template <class Traits, class Params>
CUTE_DEVICE bool claim_tile(Params const& params, KeyPlace& place, uint32_t& own_claims) {
  while (true) {
    uint32_t* claimed = is_one_wave(params) ? &own_claims : &Scratch<Traits, Params>{params}.counters().claimed;
    uint32_t index = warp_uniform(lane_index() == 0 ? atomicAdd(claimed, is_one_wave(params) ? gridDim.x : 1) : 0);
    bool const in_tail = index >= params.phases[0].strands * params.key_tiles;
    auto const& phase = params.phases[in_tail];
    if (in_tail) index -= params.phases[0].strands * params.key_tiles;
    if (index >= phase.strands * params.key_tiles) return false;

    uint32_t const later_sections = (phase.strands * params.key_tiles - 1 - index) / (phase.section * params.key_tiles);
    uint32_t const end = phase.strands - later_sections * phase.section, width = ::min(phase.section, end);
    uint32_t const within = index - (end - width) * params.key_tiles, strand = end - width + within % width;
    uint32_t const stream = phase.first_stream + strand / phase.parts;
    SequenceTile tile{int(stream / params.kv_heads), int(within / width), {}, true};
    if (is_mirrored<Traits>(params, 0, stream)) tile.tile = params.key_tiles - 1 - tile.tile;
    uint32_t const part = strand % phase.parts,
                   divided = (stream - params.first_divided) * params.key_tiles + tile.tile;
    place.part = {uint16_t(part), uint16_t(phase.parts),
                  Traits::kDeterministic ? divided * phase.parts + part : divided};
    if (Traits::kRagged) tile = find_tile<true, Traits::kKeys>(params.k_lengths, tile.tile, 0);
    place.batch = tile.batch, place.kv_head = stream % params.kv_heads, place.key = tile.tile * Traits::kKeys;
    place.sequence = Sequence::of<Traits>(params, tile.batch);
    if (tile.exists) return true;
  }
}

// The blocks of queries that a tile visits, unless a user's mask hides them.
template <class Traits, class Params>
CUTE_DEVICE BlockRange range_of_tile(Params const& params, Sequence sequence, int key) {
  return Traits::QueryMask::transposed(sequence, params)
      .template blocks<Traits::kQueries>(key, key + Traits::kKeys - 1);
}

template <class Traits, class Params>
CUTE_DEVICE uint32_t mask_summary(Params const& params, int batch, RowPlace first, int key) {
  RowPlace const last{first.token + Traits::kQueries - 1, first.head};
  return UserMask<Traits, Traits::kKeys, Params>{params}.summary(batch, first, last, key);
}

// How many tiles there are up to this visit's own, in the stream's order.
template <class Traits, class Params>
CUTE_DEVICE uint32_t tiles_through(Params const& params, Visit const& visit) {
  uint32_t const tile = uint32_t(visit.key) / Traits::kKeys;
  return is_mirrored<Traits>(params, visit.batch, visit.kv_head) ? params.key_tiles - tile : tile + 1;
}

// How many tiles there are up to the last one that visits this block before `visit` does; 0 if none does.
template <class Traits, class Params>
CUTE_DEVICE uint32_t tiles_before(Params const& params, Visit const& visit) {
  auto reaches = [&](int tiles) {
    BlockRange const range = range_of_tile<Traits>(params, visit.sequence, (tiles - 1) * Traits::kKeys);
    return tiles > 0 && visit.query < range.first_key + range.blocks * Traits::kQueries;
  };
  int tiles = tiles_through<Traits>(params, visit) - 1;
  if (is_mirrored<Traits>(params, visit.batch, visit.kv_head)) {
    return range_of_tile<Traits>(params, visit.sequence, visit.key + Traits::kKeys).first_key <= visit.query ? tiles
                                                                                                             : 0;
  }
  if constexpr (Traits::kMasked) {  // each lane looks at one tile
    for (; reaches(tiles); tiles -= 32) {
      int const own = tiles - lane_index();
      bool const visits =
          reaches(own) && kSomeVisible & mask_summary<Traits>(params, visit.batch, {visit.query, visit.head},
                                                              (own - 1) * Traits::kKeys);
      if (uint32_t const found = __ballot_sync(kAllLanes, visits)) return tiles + 1 - __ffs(found);
    }
    return 0;
  }
  return reaches(tiles) ? tiles : 0;
}

// Goes from the last queries to the first, so that a stream's tiles start together, and through the group's heads
// at each.
template <class Traits, class Params>
class VisitOrder {
 public:
  CUTE_DEVICE VisitOrder(Params const& params, KeyPlace const& place) : params(params), place(place) {
    BlockRange const range = range_of_tile<Traits>(params, place.sequence, place.key);
    uint32_t const begin = range.first_key / Traits::kQueries * params.group, end = begin + range.blocks * params.group;
    uint32_t const count = place.part.count, rounding = count - 1 - place.part.index;
    uint32_t const skipped = (begin + rounding) / count;
    first = skipped * count + place.part.index;
    left = place.sequence.queries == 0 ? 0 : (end + rounding) / count - skipped;
    if (mirrored()) first += (left - 1) * count;
    look_ahead();
  }

  CUTE_DEVICE bool done() const { return left == 0; }

  CUTE_DEVICE void take(Visit& visit, bool is_first) {
    RowPlace const row = row_of(left - 1);
    auto const mask = Traits::QueryMask::transposed(place.sequence, params);
    int const last_key = place.key + Traits::kKeys - 1;
    bool const partial = last_key >= place.sequence.keys || row.token < mask.key_begin(last_key) ||
                         row.token + Traits::kQueries > mask.key_end(place.key) || (Traits::kMasked && hidden & 1);
    uint32_t const first_block = Traits::kRagged ? first_unit(place.sequence.q_start, place.batch, Traits::kQueries)
                                                 : place.batch * params.sequence_blocks;
    visit.head = row.head, visit.query = row.token;
    visit.block = Scratch<Traits, Params>{params}.block(row.head, first_block + row.token / Traits::kQueries);
    advance(1);
    look_ahead();
    visit.flags = {done(), partial}, visit.first = is_first, visit.ends_work = false;
    static_cast<KeyPlace&>(visit) = place;
  }

 private:
  CUTE_DEVICE bool mirrored() const { return is_mirrored<Traits>(params, place.batch, place.kv_head); }

  CUTE_DEVICE RowPlace row_of(uint32_t nth) const {
    if (mirrored()) nth = -nth;
    RowPlace const block = place_of<true>(params.packing, place.kv_head * params.group, first + nth * place.part.count);
    return {block.token * Traits::kQueries, block.head};
  }

  CUTE_DEVICE void advance(int steps) { left -= steps, known -= steps, visible >>= steps, hidden >>= steps; }

  // Skips what a user's mask hides. Each lane looks at one block.
  CUTE_DEVICE void look_ahead() {
    if constexpr (Traits::kMasked) {
      while (left > 0) {
        if (known == 0) {
          RowPlace const row = row_of(::max(left - 1 - lane_index(), 0));
          uint32_t const summary = mask_summary<Traits>(params, place.batch, row, place.key);
          visible = __ballot_sync(kAllLanes, summary & kSomeVisible);
          hidden = __ballot_sync(kAllLanes, summary & kSomeHidden);
          known = ::min(left, 31);
        }
        if (visible & 1) return;
        advance(::min(__clz(__brev(visible)), known));
      }
    }
  }

  Params const& params;
  KeyPlace const& place;
  int first, left, known = 0;
  uint32_t visible = 0, hidden = 0;  // bit i stands for the i-th visit from here
};

}  // namespace fa3
