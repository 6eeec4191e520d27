// Which tile of keys comes next, and which blocks of queries it visits. A whole warp takes part in all of it.
#pragma once

#include "hopper/backward/traits.cuh"
#include "hopper/user_mask.cuh"

namespace fa3 {

// Tiles are claimed in order, so one that waits for an earlier tile of its stream never waits in vain. A section has
// as many streams as L2 holds. Within it the first keys go first, as under a causal mask they cost most.
template <class Traits, class Params>
CUTE_DEVICE bool claim_tile(Params const& params, KeyPlace& place) {
  while (true) {
    uint32_t* claimed = &Scratch<Traits, Params>{params}.counters().claimed;
    uint32_t const index = warp_uniform(lane_index() == 0 ? atomicAdd(claimed, 1) : 0);
    if (index >= params.streams * params.key_tiles) return false;
    uint32_t const tail = params.streams - params.tail_streams;
    uint32_t const first = index >= tail * params.key_tiles
                               ? tail
                               : index / (params.section_streams * params.key_tiles) * params.section_streams;
    uint32_t const width = first == tail ? params.tail_streams : ::min(params.section_streams, tail - first);
    uint32_t const within = index - first * params.key_tiles, stream = first + within % width;
    SequenceTile tile{int(stream / params.kv_heads), int(within / width), {}, true};
    if (Traits::kRagged) tile = find_tile<true, Traits::kKeys>(params.k_lengths, tile.tile, 0);
    place = {tile.batch, int(stream % params.kv_heads), tile.tile * Traits::kKeys,
             Sequence::of<Traits>(params, tile.batch)};
    if (tile.exists) return true;
  }
}

// Goes from the last queries to the first, so that a stream's tiles start together, and through the group's heads
// at each.
template <class Traits, class Params>
class VisitOrder {
 public:
  CUTE_DEVICE VisitOrder(Params const& params, KeyPlace const& place) : params(params), place(place) {
    BlockRange const range = range_of(place.key);
    first_query = range.first_key;
    left = place.sequence.queries == 0 ? 0 : range.blocks * params.group;
    look_ahead();
  }

  CUTE_DEVICE bool done() const { return left == 0; }

  CUTE_DEVICE void take(Visit& visit, bool first) {
    int const query = query_of(left - 1), head = head_of(left - 1);
    auto const mask = Traits::QueryMask::transposed(place.sequence, params);
    int const last_key = place.key + Traits::kKeys - 1;
    bool const partial = last_key >= place.sequence.keys || query < mask.key_begin(last_key) ||
                         query + Traits::kQueries > mask.key_end(place.key) || (Traits::kMasked && hidden & 1);
    uint32_t const first_block = Traits::kRagged ? first_unit(place.sequence.q_start, place.batch, Traits::kQueries)
                                                 : place.batch * params.sequence_blocks;
    uint32_t const block = Scratch<Traits, Params>{params}.block(head, first_block + query / Traits::kQueries);
    advance(1);
    look_ahead();
    visit = {place.batch, head,           place.kv_head,     query, place.key, place.sequence,
             block,       turn_at(query), {done(), partial}, first, false};
  }

 private:
  CUTE_DEVICE BlockRange range_of(int key) const {
    return Traits::QueryMask::transposed(place.sequence, params)
        .template blocks<Traits::kQueries>(key, key + Traits::kKeys - 1);
  }

  CUTE_DEVICE int query_of(uint32_t nth) const {
    return first_query + quotient(nth, params.packing) * Traits::kQueries;
  }
  CUTE_DEVICE int head_of(uint32_t nth) const {
    return place_of<true>(params.packing, place.kv_head * params.group, nth).head;
  }

  // The tiles that visit a block are neighbours, so it is enough to follow the one before.
  CUTE_DEVICE uint32_t turn_at(int query) const {
    if (!Traits::kDeterministic || place.key == 0) return 0;
    if (Traits::kRagged && Scratch<Traits, Params>{params}.counters().offsets_fall) return 0;
    BlockRange const before = range_of(place.key - Traits::kKeys);
    return query < before.first_key + before.blocks * Traits::kQueries ? place.key / Traits::kKeys : 0;
  }

  CUTE_DEVICE void advance(int steps) { left -= steps, known -= steps, visible >>= steps, hidden >>= steps; }

  // Skips what a user's mask hides, unless tiles take turns. Each lane looks at one block.
  CUTE_DEVICE void look_ahead() {
    while (Traits::kMasked && left > 0) {
      if (known == 0) {
        UserMask<Traits::kKeys, decltype(params.mask)> const user{params.mask};
        uint32_t const nth = ::max(left - 1 - lane_index(), 0);
        RowPlace const first{query_of(nth), head_of(nth)}, last{first.token + Traits::kQueries - 1, first.head};
        uint32_t const summary = user.summary(place.batch, first, last, place.key);
        visible = __ballot_sync(kAllLanes, Traits::kDeterministic || summary & user.kSomeVisible);
        hidden = __ballot_sync(kAllLanes, summary & user.kSomeHidden);
        known = ::min(left, 31);
      }
      if (visible & 1) return;
      advance(::min(__clz(__brev(visible)), known));
    }
  }

  Params const& params;
  KeyPlace const& place;
  int first_query, left, known = 0;
  uint32_t visible = 0, hidden = 0;  // bit i stands for the i-th visit from here
};

}  // namespace fa3
