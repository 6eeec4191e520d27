// Attention of 16 rows by a single warp, one block of keys at a time.
#pragma once

#include "hopper/schedule/scheduler.cuh"
#include "hopper/softmax.cuh"
#include "hopper/user_mask.cuh"
#include "hopper/warp/gemms.cuh"

namespace fa3 {

// Bit c tells whether a user's mask hides this thread's column c of the block at `key`.
template <class Traits, class Params>
CUTE_DEVICE uint32_t hidden_by_user(Params const& params, int batch, RowPlace row, int key) {
  if (!Traits::kMasked) return 0;
  return ~UserMask<Traits, 128, Params>{params}.visible(batch, row, key) >> key % 128 / 4;
}

// Whether, by their positions, all of a tile's 16 rows see all of the block at `key`.
template <class Traits, class Params>
CUTE_DEVICE bool sees_all(WorkTile const& tile, Params const& params, int key) {
  auto const mask = mask_of<Traits>(tile, params);
  return mask.key_begin(place_in<Traits>(tile, params, 15).token) <= key &&
         key + Traits::kKeys <= mask.key_end(place_in<Traits>(tile, params, 0).token);
}

template <class Traits, class Params, int Slices = 1>
struct WarpAttention {
  using Gemms = WarpGemms<Traits, Slices>;
  using Scores = typename Gemms::Scores;
  using Bias = BiasBlock<Traits, Traits::kKeys>;

  Params const& params;
  WorkTile const& tile;
  typename Gemms::Values values;
  Softmax<typename Traits::Element> softmax;

  CUTE_DEVICE void start() {
    softmax.start_empty(tile.scale.gain);
    set_to_zero(values);
  }

  // `find_scores` fills in the block's dot products. It may wait for the block, which hides the other loads.
  template <class FindScores>
  CUTE_DEVICE void attend(int key, typename Traits::VTile& v, FindScores find_scores) {
    uint32_t const hidden[2] = {hidden_by_user<Traits>(params, tile.batch, row(0), key),
                                hidden_by_user<Traits>(params, tile.batch, row(1), key)};
    Bias bias;
    bias.load(params, tile.batch, [&](int row) { return place_in<Traits>(tile, params, row); }, key);
    Scores scores;
    find_scores(scores);
    make_logits(scores, bias, key, hidden);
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
    Gemms::add_values(values, weights, v);
  }

  CUTE_DEVICE RowPlace row(int r) const { return place_in<Traits>(tile, params, fragment_row(r)); }

 private:
  CUTE_DEVICE void make_logits(Scores& scores, Bias const& bias, int key, uint32_t const (&hidden)[2]) const {
    tile.scale.apply_sign<Traits>(scores);
    if constexpr (Traits::kTransforms) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r)
        transform_row<Traits>(params, scores, bias, r, tile.scale.factor, tile.batch, row(r), key);
    }
    auto const mask = mask_of<Traits>(tile, params);
    if (!Traits::kMasked && sees_all<Traits>(tile, params, key)) return;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) mask.apply(scores, r, row(r).token, key, hidden[r]);
  }
};

}  // namespace fa3
