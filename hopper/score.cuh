// From a dot product to a logit in base 2: the scale, the soft cap, the bias and the user's hook, with their slopes.
// python/fa3/_attention/policies/scores.py is the host's side.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/rows.cuh"
#include "hopper/bias.cuh"
#include "hopper/score_ops.cuh"

namespace fa3 {

// What the functions below ask of a variant. Every kernel's traits start from this.
template <class Config>
struct ScoreTraits : Config {
  static constexpr bool kHasScoreMod = !is_same_v<typename Config::ScoreMod, void>;
  static constexpr bool kHasBias = !is_same_v<typename Config::Bias, void>;
  static constexpr bool kHasSlope = Config::kSoftcap || kHasScoreMod;  // other than 1
  static constexpr bool kTransforms = kHasSlope || kHasBias;
  static constexpr bool kInOwnUnits = kHasScoreMod || kHasBias;  // no factor can wait for the gain
};

constexpr float kLog2E = 1.44269504089f;

// A logit is gain * transform(factor * score). The softmax needs a positive gain: it takes the maximum before scaling,
// and masks with minus infinity. With no transform the factor is only the scale's sign, applied where the mask is.
struct ScoreScale {
  float gain, factor;

  template <class Traits, class Params>
  static CUTE_DEVICE ScoreScale of(float scale, Params const& params) {
    float const softcap = params.softcap;
    if (Traits::kSoftcap) {
      float const factor = copysignf(fminf(fabsf(scale) / softcap, kLargestFloat), scale);
      return {Traits::kInOwnUnits ? kLog2E : softcap * kLog2E, factor};
    }
    if (Traits::kInOwnUnits) return {kLog2E, scale};
    // FP8 scores stay under 2^26, so a tiny scale is as good as zero; and it would vanish in the emulated exponentials.
    if constexpr (Traits::kFp8) {
      if (!Traits::kQuantized && fabsf(scale) <= 0x1p-60f) return {1.f, 0.f};
    }
    if (scale == 0.f) return {1.f, 0.f};
    return {fabsf(scale) * kLog2E, copysignf(1.f, scale)};
  }

  template <class Traits>
  CUTE_DEVICE bool needs_sign() const {
    return !Traits::kTransforms && !Traits::kQuantized && factor != 1.f;  // an INT8 Q has it already
  }

  template <class Traits, class Scores>
  CUTE_DEVICE void apply_sign(Scores& scores) const {
    if (Traits::kTransforms || Traits::kQuantized || !any_lane(needs_sign<Traits>())) return;
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) scores.data()[i] *= factor;
  }
};

struct Sloped {
  float value, slope;
};

// For one score that has its factor already. WithSlope adds the derivative by the scaled score, for the backward pass.
template <class Traits, bool WithSlope, class Params>
CUTE_DEVICE Sloped cap_and_bias(Params const& params, float score, float bias) {
  float slope = 1.f;
  if constexpr (Traits::kSoftcap) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(score));
    if (WithSlope) slope = fmaf(-score, score, 1.f);
    if (Traits::kInOwnUnits) score *= params.softcap;
  }
  return {Traits::kHasBias ? score + bias : score, slope};
}

// The same and then the hook. The score's key is `key + column`, of which the latter is a constant.
template <class Traits, bool WithSlope, class Params>
CUTE_DEVICE Sloped transform_score(Params const& params, float dot, float bias, int batch, RowPlace row, int key,
                                   int column) {
  auto [score, slope] = cap_and_bias<Traits, WithSlope>(params, dot, bias);
  if constexpr (Traits::kHasScoreMod) {
    if constexpr (WithSlope) slope *= Traits::ScoreSlope::apply(params, score, batch, row.head, row.token, key, column);
    score = Traits::ScoreMod::apply(params, score, batch, row.head, row.token, key, column);
  }
  return {score, slope};
}

// For the backward pass, where there is no slope: a weight's exponent, from an LSE in base 2.
template <class Traits, class Params>
CUTE_DEVICE float plain_exponent(Params const& params, float dot, float bias, float lse) {
  return Traits::kHasBias ? fmaf(fmaf(dot, params.score_scale, bias), kLog2E, -lse)
                          : fmaf(dot, params.score_gain, -lse);
}

// Transforms row r of the block at `key`.
template <class Traits, class Params, class Scores, class Bias>
CUTE_DEVICE void transform_row(Params const& params, Scores& scores, Bias const& bias, int r, float factor, int batch,
                               RowPlace row, int key) {
  key += lane_index() % 4 * 2;
  CUTE_UNROLL
  for (int c = 0; c < kColumnsPerThread<Scores>; ++c) {
    scores(r, c) =
        transform_score<Traits, false>(params, scores(r, c) * factor, bias(r, c), batch, row, key, c / 2 * 8 + c % 2)
            .value;
  }
}

}  // namespace fa3
