// The order of tiles whose costs have no closed form. Workers claim them from a counter, the dearest first.
#pragma once

#include "hopper/schedule/scheduler.cuh"

namespace fa3 {

// One call's own memory, so streams and graph replays share nothing. hopper/schedule/plan.cuh fills it. Where all
// lengths are the same it has only the counter.
struct QueueState {
  uint32_t claimed, tiles;
  uint32_t start;  // with fixed parts, the tiles before this one are all in small pieces, and go last
  struct {
    uint32_t batch, first_tile, parts;
    int first_slot;  // negative if the parts of a tile all go to one worker
  } sequences[1];    // and the others after it, by falling length
};

// Whether the decode kernel, which was launched just before, has the batch's other requests. Both then run at once, and
// some of the forward kernel's workers start only when the decode kernel's have ended.
template <class Traits, class Params>
CUTE_DEVICE bool runs_beside_decoding(Params const& params) {
  return Traits::kRagged && Traits::kPaged && params.decode_queries > 0;
}

template <class Traits, class Params>
struct TileQueue {
  Params const& params;

  CUTE_DEVICE uint32_t size() const { return Traits::kListed ? state().tiles : params.schedule.tiles; }

  // Where all workers start together, their first tiles need no claim. The whole warp takes part, here and in find().
  CUTE_DEVICE uint32_t first() const { return runs_beside_decoding<Traits>(params) ? claim() : blockIdx.x; }
  CUTE_DEVICE uint32_t claim() const {
    uint32_t const given = runs_beside_decoding<Traits>(params) ? 0 : gridDim.x;
    return given + warp_uniform(lane_index() == 0 ? atomicAdd(&state().claimed, 1) : 0);
  }

  // Returns false if there is no such tile, which happens only with bad offsets.
  CUTE_DEVICE bool find(uint32_t index, TilePlace& place) const {
    if constexpr (Traits::kListed) {
      if (Traits::kInvariant && (index += state().start) >= size()) index -= size();
      auto const* sequences = state().sequences;
      int const rank =
          last_at_most(index, params.q_lengths.sequences, [&](int at) { return sequences[at].first_tile; });
      place.batch = sequences[rank].batch;
      place.sequence = Sequence::of<Traits>(params, place.batch);
      index -= sequences[rank].first_tile;
      place.parts = Traits::kSplit ? sequences[rank].parts : 1;
      bool const folds = Traits::kInvariant && sequences[rank].first_slot < 0;
      uint32_t const row_tiles =
          ceil_div(place.sequence.queries * params.packing.heads, uint32_t(Traits::kRows)) * (folds ? 1 : place.parts);
      if (index >= row_tiles * params.streams) return false;
      find_in_streams(index, params.streams, row_tiles, place);
      if (Traits::kSplit) place.slot += sequences[rank].first_slot;
      if (folds) place.row_tile *= place.parts, place.slot = -1;
    } else {
      place.parts = params.most_parts;
      place.sequence = Sequence::of<Traits>(params, 0);
      find_in_streams(index, params.q_lengths.sequences * params.streams, params.schedule.row_tiles, place);
      place.batch = place.stream / params.streams;
      place.stream %= params.streams;
    }
    return true;
  }

 private:
  CUTE_DEVICE QueueState& state() const { return *static_cast<QueueState*>(params.queue); }

  // A section has as many streams as keep their keys in L2. Within it the last rows go first, so the cheap ones end it.
  CUTE_DEVICE void find_in_streams(uint32_t index, uint32_t streams, uint32_t row_tiles, TilePlace& place) const {
    uint32_t keys = ::max(place.sequence.keys, Traits::kRows);
    if (Traits::kWindowed) keys = most_keys_seen(params, keys, 2 * Traits::kRows);
    uint32_t const kv_heads = ::max(params.section_keys / keys, 1u);
    uint32_t const section = ::min(kv_heads * params.streams_per_kv_head, streams);
    uint32_t const first = index / (section * row_tiles) * section, width = ::min(section, streams - first);
    index -= first * row_tiles;
    place.stream = first + index % width;
    place.row_tile = row_tiles - 1 - index / width;
    place.slot = place.stream * row_tiles + place.row_tile;
  }
};

}  // namespace fa3
