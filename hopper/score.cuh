// From a dot product to a logit in base 2: the scale, the soft cap and the user's hook.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/rows.cuh"
#include "hopper/score_ops.cuh"

namespace fa3 {

// A logit is gain * transform(factor * score). The softmax needs a positive gain: it takes the maximum before scaling,
// and masks with minus infinity. With no transform the factor is only the scale's sign, applied where the mask is.
struct ScoreScale {
  float gain, factor;

  template <class Traits>
  static CUTE_DEVICE ScoreScale of(float scale, float softcap) {
    constexpr float log2_e = 1.44269504089f;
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

// Applies the soft cap and then the hook to row r of the block at `key`.
template <class Traits, class Params, class Scores>
CUTE_DEVICE void transform_row(Params const& params, Scores& scores, int r, float factor, int batch, RowPlace row,
                               int key) {
  key += lane_index() % 4 * 2;
  CUTE_UNROLL
  for (int c = 0; c < kColumnsPerThread<Scores>; ++c) {
    float score = scores(r, c) * factor;
    if constexpr (Traits::kSoftcap) asm("tanh.approx.f32 %0, %0;" : "+f"(score));
    if constexpr (Traits::kHasScoreMod) {
      if (Traits::kSoftcap) score *= params.softcap;
      score = Traits::ScoreMod::apply(params, score, batch, row.head, row.token, key, c / 2 * 8 + c % 2);
    }
    scores(r, c) = score;
  }
}

}  // namespace fa3
