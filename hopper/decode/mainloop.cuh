// One warp's share of a tile: every kWarps-th block, with a softmax of its own. It waits for no other warp.
#pragma once

#include "hopper/decode/loader.cuh"
#include "hopper/decode/queries.cuh"
#include "hopper/warp/attention.cuh"

namespace fa3 {

template <class Traits, class Params>
class DecodeWarp {
 public:
  CUTE_DEVICE DecodeWarp(Params const& params, WorkTile& tile, typename Traits::WarpMemory& memory)
      : params(params), tile(tile), memory(memory) {}

  // Leaves its rows' sums and weights in its memory.
  template <class Meanwhile>
  CUTE_DEVICE void run(int warp, Meanwhile meanwhile) {
    constexpr int stages = Traits::kStages, stride = Traits::kWarps;
    DecodeLoader<Traits, Params> const loader{params, tile};
    int pages[stages];
    CUTE_UNROLL
    for (int i = 0; i < stages; ++i) pages[i] = loader.look_up(warp + i * stride);
    // Small loads go first, or they would wait behind the large ones.
    queries.load(params, tile);
    describe_scales<Traits>(tile, params, tile.kv_head);
    CUTE_UNROLL
    for (int i = 0; i < stages - 1; ++i) loader.load_block(warp + i * stride, pages[i], memory.k[i], memory.v[i]);
    meanwhile();
    queries.convert();
    attention.start();

    int page = pages[stages - 1], stage = 0, free_stage = stages - 1;
    CUTE_NO_UNROLL
    for (int block = warp; block < tile.blocks; block += stride) {
      loader.load_block(block + (stages - 1) * stride, page, memory.k[free_stage], memory.v[free_stage]);
      page = loader.look_up(block + stages * stride);
      attend(key_of<Traits>(tile, block), stage);
      free_stage = stage;
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
    auto const& softmax = attention.softmax;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      memory.weights[fragment_row(r)] = softmax.weight(r, softmax.row_total(r));
      Gemms::write_row(memory.sums[fragment_row(r)], attention.values, r, tile.out_scale * softmax.kUnit);
    }
  }

 private:
  using Gemms = WarpGemms<Traits>;

  CUTE_DEVICE void attend(int key, int stage) {
    attention.attend(key, memory.v[stage], [&](auto& scores) {
      wait_for_copies<Traits::kStages - 1>();
      __syncwarp();
      Gemms::scores_of(scores, queries.operand, memory.k[stage]);
      if constexpr (Traits::kScalesQueries) {
        CUTE_UNROLL
        for (int i = 0; i < size(scores); ++i) scores(i) *= queries.descale[i % 2];
      }
    });
    __syncwarp();
  }

  Params const& params;
  WorkTile& tile;
  typename Traits::WarpMemory& memory;
  DecodeQueries<Traits> queries;
  WarpAttention<Traits, Params> attention{params, tile};
};

}  // namespace fa3
