// From a block's scores to the weights that multiply V.
#pragma once

#include "csrc/cutlass_kernels/fp8.cuh"
#include "hopper/dropout.cuh"
#include "hopper/forward/traits.cuh"

namespace fa3 {

// The last kDeferredKeys wait as exponents in registers of their own. That frees the scores' registers for the next
// Q K^T, and gives the warp something to do while it runs.
template <class Traits>
class Weights {
 public:
  using RowSoftmax = typename Traits::RowSoftmax;

  Operand<Traits::kValueSteps> operand;
  KeptWeights<Traits::kKeys> kept;

  // Exponentiates the first kEarlyKeys in place, while the P V before still reads the operand.
  template <class Scores>
  CUTE_DEVICE void prepare(Scores& scores, RowSoftmax const& softmax, bool never) const {
    if constexpr (Traits::kEarlyKeys > 0) {
      keep_together(never, [&] {
        CUTE_UNROLL
        for (int word = 0; word < Traits::kEarlyKeys / 2 / kPerWord; ++word) {
          CUTE_UNROLL
          for (int c = column(word); c < column(word) + kPerWord; ++c) {
            float const x = exponent(word, scores(word % 2, c), softmax);
            scores(word % 2, c) = emulated(word) ? x : exp2_approx(x);
          }
        }
      });
    }
  }

  // `scores` starts at FirstKey, and the other keys get weight zero. PreparedKeys have been through prepare().
  template <int FirstKey = 0, int PreparedKeys = 0, class Scores>
  CUTE_DEVICE void begin(Scores const& scores, RowSoftmax& softmax) {
    CUTE_UNROLL
    for (int word = 0; word < kWords; ++word) {
      int const c = column(word) - FirstKey / 4;
      bool const present = 0 <= c && c < kColumnsPerThread<Scores>;
      bool const prepared = word < PreparedKeys / 2 / kPerWord;
      Exponents now;
      Exponents& exponents = word < kPromptWords ? now : deferred[word - kPromptWords];
      CUTE_UNROLL
      for (int i = 0; i < kPerWord; ++i) {
        float const score = present ? scores(word % 2, c + i) : minus_infinity();
        exponents[i] = present && !prepared ? exponent(word, score, softmax) : score;
      }
      if (word < kPromptWords) operand(word) = present ? exponentiate(word, now, softmax, prepared) : 0;
    }
  }

  // Exponentiates the deferred keys.
  CUTE_DEVICE void finish(RowSoftmax& softmax, bool never) {
    if constexpr (Traits::kDeferredKeys > 0) {
      keep_together(never, [&] {
        CUTE_UNROLL
        for (int word = kPromptWords; word < kWords; ++word) {
          operand(word) = exponentiate(word, deferred[word - kPromptWords], softmax);
        }
      });
    }
  }

 private:
  // Beside the quantiser's rounding of V, the linear one hardly adds to the error.
  using Emulated = conditional_t<Traits::kFastSoftmax || Traits::kQuantized, LinearExp2, QuadraticExp2>;
  static_assert(Traits::kMmaSum || Traits::kEmulatedEighths == 0, "emulated weights exist only as e4m3");
  static_assert(Traits::kEarlyKeys + Traits::kDeferredKeys <= Traits::kKeys);
  static_assert(!Traits::kDropout || !(Traits::kMmaSum || Traits::kDeferredKeys));

  static constexpr int kPerWord = 4 / sizeof(typename Traits::Element);
  static constexpr int kWords = 4 * Traits::kValueSteps;
  static constexpr int kPromptWords = kWords - Traits::kDeferredKeys / 2 / kPerWord;
  using Exponents = float[kPerWord];

  Exponents deferred[cute::max(kWords - kPromptWords, 1)];

  // ptxas would spread the work between the instructions of a multiply and starve the tensor cores, but it moves
  // nothing out of a loop that changes it. So this is a loop of one pass: `never` is false, which ptxas cannot see.
  template <class Work>
  static CUTE_DEVICE void keep_together(bool never, Work work) {
    CUTE_NO_UNROLL
    do {
      work();
    } while (opaque(never));
  }

  static CUTE_DEVICE constexpr int column(int word) { return word / 2 * kPerWord; }

  // FP8 at small head dims is bound by the special-function unit, so an evenly spread share of words goes around it.
  static CUTE_DEVICE constexpr bool emulated(int word) {
    return word / 2 * Traits::kEmulatedEighths % 8 + Traits::kEmulatedEighths >= 8;
  }

  static CUTE_DEVICE float exponent(int word, float score, RowSoftmax const& softmax) {
    float const gain = softmax.score_gain(word % 2), bias = softmax.score_bias(word % 2);
    return emulated(word) ? fmaf(score, gain * Emulated::kGain, fmaf(bias, Emulated::kGain, Emulated::kBias))
                          : fmaf(score, gain, bias);
  }

  CUTE_DEVICE uint32_t exponentiate(int word, Exponents& x, RowSoftmax& softmax, bool prepared = false) const {
    if constexpr (Traits::kFp8) {
      if (emulated(word)) return Emulated::to_e4m3(x[0], x[1], x[2], x[3]);
    }
    CUTE_UNROLL
    for (float& value : x) {
      if (!prepared) value = exp2_approx(value);
      if (!Traits::kMmaSum) softmax.sum[word % 2] += value;
    }
    CUTE_UNROLL
    for (int i = 0; Traits::kDropout && i < kPerWord; ++i) x[i] = kept.has(word % 2, column(word) + i) ? x[i] : 0.f;
    if constexpr (Traits::kFp8) {
      return pack_e4m3(x[0], x[1], x[2], x[3]);
    } else {
      return pack_pair<typename Traits::Weight>(x[0], x[1]);
    }
  }
};

}  // namespace fa3
