// From a place in the tile order to everything that the loaders and the consumers need to know of a tile.
#pragma once

#include "hopper/mask.cuh"
#include "hopper/score.cuh"
#include "hopper/sequence.cuh"

namespace fa3 {

// A stream is a query head, or the heads that are packed into the same rows.
struct TilePlace {
  int batch, stream, row_tile;  // where tiles are split, row_tile counts their parts
  Sequence sequence;
  int parts, slot;  // a negative slot says that one worker has all the parts, and folds them as it goes
};

// One of the parts that a tile's keys are split into. Unless it is the only one, it has a slot in the workspace.
struct Split {
  int part, parts;
  int first_slot, later_slots;

  CUTE_DEVICE int slot_of(int other) const { return other == 0 ? first_slot : later_slots + other; }
  CUTE_DEVICE int slot() const { return slot_of(part); }
  CUTE_DEVICE bool is_folded() const { return first_slot < 0; }
};

// One thread works this out and publishes it, so all who follow it agree on the trip count.
struct WorkTile {
  int batch, head, kv_head, row;  // `head` is the stream's first
  int blocks;                     // of keys, visited from the last to the first; 0 ends the work
  int first_key;
  Sequence sequence;
  ScoreScale scale;
  float out_scale;
  Split split;
};

template <class Traits, class Params>
CUTE_DEVICE RowPlace place_in(WorkTile const& tile, Params const& params, int row) {
  return place_of<Traits::kPacked>(params.packing, tile.head, tile.row + row);
}

// How many of a tile's rows are queries.
template <class Traits, class Params>
CUTE_DEVICE int rows_in(WorkTile const& tile, Params const& params) {
  return ::min(int(tile.sequence.queries * rows_per_token<Traits::kPacked>(params.packing)) - tile.row, Traits::kRows);
}

template <class Traits, class Params>
CUTE_DEVICE typename Traits::KeyMask mask_of(WorkTile const& tile, Params const& params) {
  return Traits::KeyMask::of(tile.sequence, params);
}

template <class Traits>
CUTE_DEVICE int key_of(WorkTile const& tile, int block) {
  return (Traits::kHasFirstKey ? tile.first_key : 0) + block * Traits::kKeys;
}

template <class Traits, class Params>
CUTE_DEVICE void describe_scales(WorkTile& tile, Params const& params) {
  auto read = [&](auto const& descale) {
    return Traits::kDescaled && descale.data != nullptr ? *for_head(descale, tile.batch, tile.kv_head) : 1.f;
  };
  float const scale =
      Traits::kQuantized ? params.score_scale : params.score_scale * read(params.q_descale) * read(params.k_descale);
  tile.scale = ScoreScale::of<Traits>(scale, params);
  tile.out_scale = params.out_scale * read(params.v_descale);
}

// A part that is left with no block gets one past the last key, which is fully masked.
template <class Traits>
CUTE_DEVICE void keep_own_part(WorkTile& tile, TilePlace const& place) {
  uint32_t const part = uint32_t(place.row_tile) % place.parts;
  uint32_t const each = uint32_t(tile.blocks) / place.parts, longer = uint32_t(tile.blocks) % place.parts;
  int const blocks = each + (part < longer), first_slot = place.slot - part;
  tile.split = {int(part), place.parts, first_slot, first_slot};
  tile.first_key = blocks == 0 ? round_up(tile.sequence.keys, Traits::kKeys)
                               : key_of<Traits>(tile, part * each + ::min(part, longer));
  tile.blocks = ::max(blocks, 1);
}

template <class Traits, class Params>
CUTE_DEVICE void describe_tile(WorkTile& tile, Params const& params, TilePlace const& place) {
  tile.batch = place.batch;
  tile.head = place.stream * rows_per_token<Traits::kPacked>(params.packing);
  tile.kv_head = uint32_t(place.stream) / params.streams_per_kv_head;
  tile.sequence = place.sequence;
  // The blocks of a cluster share their loads, so all visit the keys that any of them needs.
  int const cluster_rows = params.cluster_size * Traits::kRows;
  int const first_row = (Traits::kSplit ? uint32_t(place.row_tile) / place.parts : place.row_tile) * cluster_rows;
  tile.row = first_row + block_rank_in_cluster() * Traits::kRows;
  auto token = [&](int row) { return place_of<Traits::kPacked>(params.packing, 0, row).token; };
  BlockRange const range =
      mask_of<Traits>(tile, params)
          .template blocks<Traits::kKeyAlignment>(token(first_row), token(first_row + cluster_rows - 1));
  tile.first_key = range.first_key;
  tile.blocks = range.blocks;
  if constexpr (Traits::kSplit) keep_own_part<Traits>(tile, place);
  describe_scales<Traits>(tile, params);
}

}  // namespace fa3
