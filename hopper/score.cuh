// From a dot product to a logit in base 2.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"

namespace fa3 {

// The softmax needs a positive gain: it takes the maximum before scaling, and masks with minus infinity. So a negative
// or zero scale is split into a gain and a sign, and the sign is applied where the mask is.
struct ScoreScale {
  float gain, sign;

  // FP8 scores stay under 2^26, so a tiny scale is as good as zero; and it would vanish in the emulated exponentials.
  template <bool Fp8>
  static CUTE_DEVICE ScoreScale of(float scale) {
    constexpr float log2_e = 1.44269504089f;
    if (fabsf(scale) <= (Fp8 ? 0x1p-60f : 0.f)) return {1.f, 0.f};
    return {fabsf(scale) * log2_e, copysignf(1.f, scale)};
  }

  CUTE_DEVICE bool needs_sign() const { return sign != 1.f; }

  template <class Scores>
  CUTE_DEVICE void apply_sign(Scores& scores) const {
    if (!any_lane(needs_sign())) return;
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) scores.data()[i] *= sign;
  }
};

}  // namespace fa3
