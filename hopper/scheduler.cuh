// From a place in the tile order to everything that the loaders and the consumers need to know of a tile.
#pragma once

#include "hopper/score.cuh"
#include "hopper/sequence.cuh"
#include "hopper/tile_order.cuh"

namespace fa3 {

// One thread works this out and publishes it, so all who follow it agree on the trip count.
struct WorkTile {
  int batch, head, kv_head, row;
  int blocks;  // of keys, visited from the last to the first; 0 ends the work
  Sequence sequence;
  ScoreScale scale;
  float out_scale;
};

template <class PerHead>
CUTE_DEVICE float const* for_head(PerHead const& source, int batch, int head) {
  return static_cast<float const*>(source.data) + batch * source.batch_stride + head * source.head_stride;
}

template <class Traits, class Params>
CUTE_DEVICE void describe_tile(WorkTile& tile, Params const& params, uint32_t batch_head, int row_tile) {
  tile.batch = batch_head / params.heads;
  tile.head = batch_head % params.heads;
  tile.kv_head = uint32_t(tile.head) / params.heads_per_kv_head;
  tile.sequence = Sequence::of(params, tile.batch);
  // The blocks of a cluster share their loads, so all visit the keys that the last of them needs.
  int const cluster_rows = params.cluster_size * Traits::kRows;
  tile.row = row_tile * cluster_rows + block_rank_in_cluster() * Traits::kRows;
  tile.blocks = typename Traits::KeyMask{tile.sequence}.blocks((row_tile + 1) * cluster_rows - 1);

  auto read = [&](auto const& descale) {
    return Traits::kFp8 && descale.data != nullptr ? *for_head(descale, tile.batch, tile.kv_head) : 1.f;
  };
  // The quantiser leaves a descale for each tile of each query head.
  int const q_tile = ::min(tile.row, tile.sequence.queries - 1) / Traits::kRows;
  float const q_descale =
      Traits::kQuantized ? for_head(params.q_descale, tile.batch, tile.head)[q_tile] : read(params.q_descale);
  tile.scale = ScoreScale::of<Traits::kFp8>(params.score_scale * q_descale * read(params.k_descale));
  tile.out_scale = params.out_scale * read(params.v_descale);
}

}  // namespace fa3
