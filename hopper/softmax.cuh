// The running maximum and sum of a thread's two rows.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"

namespace fa3 {

// What earlier blocks must be multiplied by after the maximum moved.
struct Rescale {
  float factor[2];
};

// A score's weight is 2^(gain (score - top) + kOffset). `top` follows the maximum lazily: it stays put until a weight
// would pass 2^(kOffset + kSlack), which is all that the weights' type holds.
template <class Element>
struct Softmax {
  static constexpr float kOffset = sizeof(Element) == 1 ? 6.f : 3.f;
  static constexpr float kSlack = sizeof(Element) == 1 ? 2.8f : 12.f;

  float gain;
  float top[2];
  float bias[2];  // a weight's exponent is score * gain + bias
  int limit[2];   // the bits of the smallest score that may call for a new top
  float sum[2];

  template <class Scores>
  CUTE_DEVICE void start(Scores& scores, float tile_gain) {
    gain = tile_gain;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      top[r] = exact_maximum(scores, r, -kLargestFloat);  // finite even in a fully masked row
      sum[r] = 0.f;
    }
    adopt_top(scores);
  }

  // Of this thread's scores, the largest when read as integers: Hopper has a three-way maximum only for those.
  // It is the true maximum unless all are negative.
  struct Peaks {
    int bits[2];
  };

  template <class Scores>
  static CUTE_DEVICE Peaks peaks(Scores const& scores) {
    return {fold_row(scores, 0, larger_bits), fold_row(scores, 1, larger_bits)};
  }

  CUTE_DEVICE bool outgrown_by(Peaks peaks) const { return peaks.bits[0] >= limit[0] | peaks.bits[1] >= limit[1]; }

  template <class Scores>
  CUTE_DEVICE Rescale raise_top(Scores& scores, Peaks peaks) {
    Rescale rescale;
    float next[2];
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      int const bits =
          reduce_row(::max(peaks.bits[r], __float_as_int(top[r])), [](int a, int b) { return ::max(a, b); });
      next[r] = __int_as_float(bits);
    }
    if (any_lane((__float_as_int(next[0]) | __float_as_int(next[1])) < 0)) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) next[r] = exact_maximum(scores, r, top[r]);
    }
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      rescale.factor[r] = exp2_approx((top[r] - next[r]) * gain);
      top[r] = next[r];
      sum[r] *= rescale.factor[r];
    }
    adopt_top(scores);
    return rescale;
  }

  // `total` is the whole row's sum; it is zero when the row saw no key.
  static CUTE_DEVICE float normalizer(float total) { return total == 0.f ? 0.f : __fdividef(1.f, total); }

  CUTE_DEVICE float log_sum_exp(int r, float total) const {
    constexpr float ln_2 = 0.69314718056f;
    return total == 0.f ? minus_infinity() : fmaf(top[r], gain, __log2f(total) - kOffset) * ln_2;
  }

 private:
  template <class Scores, class Combine>
  static CUTE_DEVICE int fold_row(Scores const& scores, int r, Combine combine) {
    constexpr int half = kColumnsPerThread<Scores> / 2;
    float low = scores(r, 0), high = scores(r, half);
    CUTE_UNROLL
    for (int c = 1; c < half; ++c) {
      low = combine(low, scores(r, c));
      high = combine(high, scores(r, half + c));
    }
    return __float_as_int(combine(low, high));
  }

  template <class Scores>
  static CUTE_DEVICE float exact_maximum(Scores const& scores, int r, float floor) {
    auto larger = [](float a, float b) { return fmaxf(a, b); };
    return reduce_row(fmaxf(floor, __int_as_float(fold_row(scores, r, larger))), larger);
  }

  template <class Scores>
  CUTE_DEVICE void adopt_top(Scores& scores) {
    // Past 2^10 the rounding of top * gain would show in the weights, so those scores are shifted before scaling.
    bool const huge = any_lane(fmaxf(fabsf(top[0]), fabsf(top[1])) * gain > 1024.f);
    constexpr int always = -0x7fffffff - 1;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      int const bits = __float_as_int(top[r] + __fdividef(kSlack, gain));
      limit[r] = huge || bits < 0 ? always : bits;
      bias[r] = huge ? kOffset : fmaf(-top[r], gain, kOffset);
    }
    if (!huge) return;
    CUTE_UNROLL
    for (int c = 0; c < kColumnsPerThread<Scores>; ++c) {
      scores(0, c) -= top[0];
      scores(1, c) -= top[1];
    }
  }
};

}  // namespace fa3
