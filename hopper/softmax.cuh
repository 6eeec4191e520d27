// The running maximum and sum of a thread's two rows.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"

namespace fa3 {

// What earlier blocks must be multiplied by after the maximum moved.
struct Rescale {
  float factor[2];
};

// The largest of a thread's scores in each of its rows.
struct Peaks {
  float value[2];
};

// How the scores of an INT8 multiply come. A seeded one adds its integers to the bits of kSeed, so that they are floats
// already: kSeed plus the score. That spares a conversion for each.
enum class Integers { kNone, kPlain, kSeeded };
constexpr float kSeed = 0x1.8p23f;

CUTE_DEVICE float from_integer(float bits) { return __int2float_rn(__float_as_int(bits)); }

// `total` is the whole row's sum; it is zero when the row saw no key.
CUTE_DEVICE float normalizer(float total) { return total == 0.f ? 0.f : __fdividef(1.f, total); }

constexpr float kLn2 = 0.69314718056f;

// A denominator of total * 2^peak. As one logarithm it would lose the total beside a huge peak.
struct alignas(8) RowWeight {
  float peak, total;

  CUTE_DEVICE float log_sum_exp() const { return total == 0.f ? minus_infinity() : (peak + __log2f(total)) * kLn2; }
};

// A score's weight is 2^(gain (score - top) + kOffset). `top` follows the maximum lazily: it stays put until a weight
// would pass 2^(kOffset + kSlack), which is all that the weights' type holds.
//
// Integer scores count in a unit that changes with each block and row. The gain is then part of that, and peaks, tops
// and limits are already exponents.
template <class Element, Integers Kind = Integers::kNone>
struct Softmax {
  static constexpr bool kInUnits = Kind != Integers::kNone, kSeeded = Kind == Integers::kSeeded;
  static constexpr float kOffset = sizeof(Element) == 1 ? 6.f : 3.f;
  static constexpr float kUnit = 1.f / (1 << int(kOffset));
  static constexpr float kSlack = sizeof(Element) == 1 ? 2.8f : 12.f;
  static constexpr float kPeakMargin = 4.f;  // less is more exact, but slows rows of plain noise

  float gain;
  float unit[2], zero[2];  // an integer score stands for score * unit + zero
  float top[2];
  float bias[2];   // a weight's exponent is score * gain + bias
  float limit[2];  // the smallest score that calls for a new top
  float sum[2];
  Peaks highest;        // of this thread, if it is told of each block's exact peaks
  bool negative_limit;  // whether `limit` is negative in any row of the warp

  template <class Scores>
  CUTE_DEVICE void start(Scores& scores, float tile_gain) {
    gain = kInUnits ? 1.f : tile_gain;
    Peaks const peaks = exact_peaks(scores);
    highest = peaks;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      top[r] = row_maximum(peaks.value[r], -kLargestFloat);  // finite even in a fully masked row
      sum[r] = 0.f;
    }
    adopt_top(scores, peaks);
  }

  // Starts with no scores at hand. The limit is set so that the first block moves the top.
  CUTE_DEVICE void start_empty(float tile_gain) {
    gain = tile_gain, negative_limit = true;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) top[r] = -kLargestFloat, limit[r] = minus_infinity(), bias[r] = sum[r] = 0.f;
  }

  template <class Scores>
  CUTE_DEVICE Peaks exact_peaks(Scores const& scores) const {
    return from_units(fold(scores, [](float a, float b) { return fmaxf(a, b); }));
  }

  // Of scores as an INT8 multiply left them.
  template <class Scores>
  CUTE_DEVICE Peaks integer_peaks(Scores const& scores) const {
    Peaks const peaks = fold(scores, larger_bits);
    return from_units(kSeeded ? peaks : Peaks{from_integer(peaks.value[0]), from_integer(peaks.value[1])});
  }

  CUTE_DEVICE void set_unit(int r, float value) { unit[r] = value, zero[r] = value * -kSeed; }
  CUTE_DEVICE float score_gain(int r) const { return kInUnits ? unit[r] : gain; }
  CUTE_DEVICE float score_bias(int r) const { return kSeeded ? bias[r] + zero[r] : bias[r]; }

  // Beside the seed an exponent is rounded to about one unit, which must not make a weight overflow.
  CUTE_DEVICE bool is_coarse() const { return kSeeded && fmaxf(unit[0], unit[1]) > 0x1p-6f; }

  // Takes the seed out again if the unit is coarse, and tells whether it did.
  template <class Scores>
  CUTE_DEVICE bool unseed_if_coarse(Scores& scores) {
    if (!kSeeded || !any_lane(is_coarse())) return false;
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) scores.data()[i] -= kSeed;
    zero[0] = zero[1] = 0.f;
    return true;
  }

  // Hopper has a three-way maximum for integers only. On the bits of floats it errs only when all are negative, which
  // does not matter unless there is a negative_limit.
  template <class Scores>
  static CUTE_DEVICE Peaks quick_peaks(Scores const& scores) {
    return fold(scores, larger_bits);
  }

  CUTE_DEVICE void note(Peaks exact) {
    highest = {fmaxf(highest.value[0], exact.value[0]), fmaxf(highest.value[1], exact.value[1])};
  }

  CUTE_DEVICE float largest_score(int r) const { return row_maximum(highest.value[r], minus_infinity()) * gain * kLn2; }

  CUTE_DEVICE bool outgrown_by(Peaks peaks) const { return peaks.value[0] >= limit[0] | peaks.value[1] >= limit[1]; }

  // Whether the top can stay. Unlike !outgrown_by(peaks), this is false if a peak is NaN.
  CUTE_DEVICE bool holds(Peaks peaks) const { return peaks.value[0] < limit[0] & peaks.value[1] < limit[1]; }

  // Whether the scores have fallen so far below the top that e4m3 is losing their weights.
  CUTE_DEVICE bool left_behind(Peaks peaks) const {
    return fmaxf(top[0] - peaks.value[0], top[1] - peaks.value[1]) * gain > kOffset + 2.f;
  }

  // Raises the top to the peaks, or with `may_lower` also lowers it to them, which takes exact ones.
  template <class Scores>
  CUTE_DEVICE Rescale move_top(Scores& scores, Peaks peaks, bool may_lower) {
    Rescale rescale;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      float const next = row_maximum(peaks.value[r], may_lower ? lowest_top(r) : top[r]);
      rescale.factor[r] = exp2_approx((top[r] - next) * gain);
      top[r] = next;
      sum[r] *= rescale.factor[r];
    }
    adopt_top(scores, peaks);
    return rescale;
  }

  // Adds up the sums of a row's four lanes. Sums that the tensor cores made are whole already, and skip this.
  CUTE_DEVICE float row_total(int r) const {
    return reduce_row(sum[r], [](float a, float b) { return a + b; });
  }

  // The row's denominator without the weights' 2^kOffset. An output that it divides must be multiplied by kUnit too.
  CUTE_DEVICE RowWeight weight(int r, float total) const {
    return {total == 0.f ? -kLargestFloat : fminf(fmaxf(top[r] * gain, -kLargestFloat), kLargestFloat), total * kUnit};
  }

  CUTE_DEVICE float log_sum_exp(int r, float total) const {
    return total == 0.f ? minus_infinity() : fmaf(top[r], gain, __log2f(total) - kOffset) * kLn2;
  }

 private:
  CUTE_DEVICE Peaks from_units(Peaks peaks) const {
    if (kSeeded) return {fmaf(peaks.value[0], unit[0], zero[0]), fmaf(peaks.value[1], unit[1], zero[1])};
    return kInUnits ? Peaks{__fmul_rn(peaks.value[0], unit[0]), __fmul_rn(peaks.value[1], unit[1])} : peaks;
  }

  template <class Scores, class Combine>
  static CUTE_DEVICE Peaks fold(Scores const& scores, Combine combine) {
    constexpr int half = kColumnsPerThread<Scores> / 2;
    Peaks peaks;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      float low = scores(r, 0), high = scores(r, half);
      CUTE_UNROLL
      for (int c = 1; c < half; ++c) {
        low = combine(low, scores(r, c));
        high = combine(high, scores(r, half + c));
      }
      peaks.value[r] = combine(low, high);
    }
    return peaks;
  }

  static CUTE_DEVICE float row_maximum(float peak, float floor) {
    return reduce_row(fmaxf(peak, floor), [](float a, float b) { return fmaxf(a, b); });
  }

  // The top falls only while the sum stays near 2^18, so nothing can overflow; what is lost below that cannot matter.
  CUTE_DEVICE float lowest_top(int r) const {
    return top[r] - __fdividef(fminf(fmaxf(18.f - __log2f(sum[r]), 0.f), 12.f), gain);
  }

  // Only the top's own weight is exact in e4m3, which shows where one key dominates. A lane whose peak lies far below
  // the top suggests such a row, and there the top follows the maximum closely.
  CUTE_DEVICE float slack(int r, Peaks peaks) const {
    if (sizeof(Element) > 1) return kSlack;
    return fminf(fmaxf(fmaf(peaks.value[r] - top[r], gain, kPeakMargin), 0.05f), kSlack);
  }

  template <class Scores>
  CUTE_DEVICE void adopt_top(Scores& scores, Peaks peaks) {
    // Past 2^10 the rounding of top * gain would show in the weights, so those scores are shifted before scaling, and
    // every block comes through here.
    bool const huge = any_lane(fmaxf(fabsf(top[0]), fabsf(top[1])) * gain > 1024.f);
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      limit[r] = huge ? minus_infinity() : top[r] + __fdividef(slack(r, peaks), gain);
      bias[r] = huge ? kOffset : fmaf(-top[r], gain, kOffset);
    }
    negative_limit = any_lane(fminf(limit[0], limit[1]) < 0.f);
    if (!huge) return;
    CUTE_UNROLL
    for (int c = 0; c < kColumnsPerThread<Scores>; ++c) {
      Peaks const own = from_units({scores(0, c), scores(1, c)});
      scores(0, c) = own.value[0] - top[0];
      scores(1, c) = own.value[1] - top[1];
    }
    unit[0] = unit[1] = 1.f, zero[0] = zero[1] = 0.f;
  }
};

// Sinks are float32, or BF16 as models hold them: a copy would cost a decoding step a launch in each layer.
template <class Params>
CUTE_DEVICE void const* sink_address(Params const& params, int head) {
  return static_cast<char const*>(params.sinks) + head * params.sink_bytes;
}

template <class Params>
CUTE_DEVICE float sink_of(Params const& params, int head) {
  void const* const at = sink_address(params, head);
  return params.sink_bytes == 2 ? float(*static_cast<bfloat16_t const*>(at)) : *static_cast<float const*>(at);
}

// Adds a logit that has no value to a row's LSE. Returns the share of the denominator that is left to the keys.
CUTE_DEVICE float add_sink(float& lse, float sink) {
  bool const empty = lse == minus_infinity();
  float const lead = sink - lse, smaller = __expf(-fabsf(lead));
  lse = empty ? sink : fmaxf(lse, sink) + __logf(1.f + smaller);
  return empty ? 0.f : __fdividef(lead > 0.f ? smaller : 1.f, 1.f + smaller);
}

}  // namespace fa3
