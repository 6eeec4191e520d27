// One warp's share of a tile: every kWarps-th block, with a softmax of its own. It waits for no other warp.
#pragma once

#include "hopper/decode/gemms.cuh"
#include "hopper/decode/loader.cuh"
#include "hopper/decode/queries.cuh"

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
    softmax.start_empty(tile.scale.gain);
    set_to_zero(values);

    int page = pages[stages - 1], stage = 0, free_stage = stages - 1;
    CUTE_NO_UNROLL
    for (int block = warp; block < tile.blocks; block += stride) {
      loader.load_block(block + (stages - 1) * stride, page, memory.k[free_stage], memory.v[free_stage]);
      page = loader.look_up(block + stages * stride);
      attend(key_of<Traits>(tile, block), stage);
      free_stage = stage;
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      memory.weights[fragment_row(r)] = softmax.weight(r, softmax.row_total(r));
      Gemms::write_row(memory.sums[fragment_row(r)], values, r, tile.out_scale * softmax.kUnit);
    }
  }

 private:
  using Gemms = DecodeGemms<Traits>;
  using Scores = typename Gemms::Scores;

  CUTE_DEVICE void attend(int key, int stage) {
    uint32_t const hidden[2] = {hidden_by_user(0, key), hidden_by_user(1, key)};
    wait_for_copies<Traits::kStages - 1>();
    __syncwarp();
    Scores scores;
    Gemms::scores_of(scores, queries.operand, memory.k[stage]);
    make_logits(scores, key, hidden);
    Peaks const peaks = softmax.exact_peaks(scores);
    if (any_lane(softmax.outgrown_by(peaks))) {
      Rescale const rescale = softmax.move_top(scores, peaks, false);
      CUTE_UNROLL
      for (int i = 0; i < size(values); ++i) values(i) *= rescale.factor[i % 2];
    }
    Operand<Traits::kKeys / 16> weights;
    CUTE_UNROLL
    for (int word = 0; word < size(weights); ++word) {
      int const r = word % 2, c = word / 2 * 2;
      auto weigh = [&](float score) { return exp2_approx(fmaf(score, softmax.gain, softmax.bias[r])); };
      float const low = weigh(scores(r, c)), high = weigh(scores(r, c + 1));
      softmax.sum[r] += low + high;
      weights(word) = pack_pair<typename Traits::Element>(low, high);
    }
    Gemms::add_values(values, weights, memory.v[stage]);
    __syncwarp();
  }

  CUTE_DEVICE void make_logits(Scores& scores, int key, uint32_t const (&hidden)[2]) const {
    tile.scale.apply_sign<Traits>(scores);
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      if constexpr (Traits::kScalesQueries) {
        CUTE_UNROLL
        for (int c = 0; c < kColumnsPerThread<Scores>; ++c) scores(r, c) *= queries.descale[r];
      }
      if constexpr (Traits::kTransforms) {
        transform_row<Traits>(params, scores, r, tile.scale.factor, tile.batch, row(r), key);
      }
    }
    auto const mask = mask_of<Traits>(tile, params);
    bool const whole = mask.key_begin(tile.sequence.queries - 1) <= key && key + Traits::kKeys <= mask.key_end(0);
    if (whole && !Traits::kMasked) return;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) mask.apply(scores, r, row(r).token, key, hidden[r]);
  }

  CUTE_DEVICE uint32_t hidden_by_user(int r, int key) const {
    if (!Traits::kMasked) return 0;
    UserMask<128, decltype(params.mask)> const user{params.mask};
    return ~user.visible(tile.batch, row(r), key) >> key % 128 / 4;
  }

  CUTE_DEVICE RowPlace row(int r) const { return place_in<Traits>(tile, params, fragment_row(r)); }

  Params const& params;
  WorkTile& tile;
  typename Traits::WarpMemory& memory;
  DecodeQueries<Traits> queries;
  typename Gemms::Values values;
  Softmax<typename Traits::Element> softmax;
};

}  // namespace fa3
