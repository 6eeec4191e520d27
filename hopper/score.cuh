// From a dot product to a logit in base 2: the scale, the soft cap and the user's hook, with their slopes.
// python/fa3/_attention/policies/scores.py is the host's side.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/rows.cuh"
#include "hopper/score_ops.cuh"

namespace fa3 {

// What the functions below ask of a variant. Every kernel's traits start from this.
template <class Config>
struct ScoreTraits : Config {
  static constexpr bool kHasScoreMod = !is_same_v<typename Config::ScoreMod, void>;
  static constexpr bool kTransforms = Config::kSoftcap || kHasScoreMod;
};

// A logit is gain * transform(factor * score). The softmax needs a positive gain: it takes the maximum before scaling,
// and masks with minus infinity. With no transform the factor is only the scale's sign, applied where the mask is.
struct ScoreScale {
  float gain, factor;

  template <class Traits, class Params>
  static CUTE_DEVICE ScoreScale of(float scale, Params const& params) {
    constexpr float log2_e = 1.44269504089f;
    float const softcap = params.softcap;
    if (Traits::kSoftcap) {
      float const factor = copysignf(fminf(fabsf(scale) / softcap, kLargestFloat), scale);
      return {Traits::kHasScoreMod ? log2_e : softcap * log2_e, factor};
    }
    if (Traits::kHasScoreMod) return {log2_e, scale};
    // FP8 scores stay under 2^26, so a tiny scale is as good as zero; and it would vanish in the emulated exponentials.
    if (fabsf(scale) <= (Traits::kFp8 ? 0x1p-60f : 0.f)) return {1.f, 0.f};
    return {fabsf(scale) * log2_e, copysignf(1.f, scale)};
  }

  template <class Traits>
  CUTE_DEVICE bool needs_sign() const {
    return !Traits::kTransforms && factor != 1.f;
  }

  template <class Traits, class Scores>
  CUTE_DEVICE void apply_sign(Scores& scores) const {
    if (Traits::kTransforms || !any_lane(needs_sign<Traits>())) return;
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) scores.data()[i] *= factor;
  }
};

struct Sloped {
  float value, slope;
};

// The soft cap and then the hook, for one score that has its factor already. The score's key is `key + column`, of
// which the latter is a constant. WithSlope adds the derivative by the scaled score, for the backward pass.
template <class Traits, bool WithSlope, class Params>
CUTE_DEVICE Sloped transform_score(Params const& params, float score, int batch, RowPlace row, int key, int column) {
  float slope = 1.f;
  if constexpr (Traits::kSoftcap) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(score));
    if (WithSlope) slope = fmaf(-score, score, 1.f);
  }
  if constexpr (Traits::kHasScoreMod) {
    if (Traits::kSoftcap) score *= params.softcap;
    if constexpr (WithSlope) slope *= Traits::ScoreSlope::apply(params, score, batch, row.head, row.token, key, column);
    score = Traits::ScoreMod::apply(params, score, batch, row.head, row.token, key, column);
  }
  return {score, slope};
}

// Transforms row r of the block at `key`.
template <class Traits, class Params, class Scores>
CUTE_DEVICE void transform_row(Params const& params, Scores& scores, int r, float factor, int batch, RowPlace row,
                               int key) {
  key += lane_index() % 4 * 2;
  CUTE_UNROLL
  for (int c = 0; c < kColumnsPerThread<Scores>; ++c) {
    scores(r, c) =
        transform_score<Traits, false>(params, scores(r, c) * factor, batch, row, key, c / 2 * 8 + c % 2).value;
  }
}

}  // namespace fa3
