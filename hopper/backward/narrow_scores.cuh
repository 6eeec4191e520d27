// The narrow kernel's way from transposed scores and their weights' gradients to the weights and the scores' gradients.
#pragma once

#include "csrc/cutlass_kernels/wgmma.cuh"
#include "hopper/backward/traits.cuh"
#include "hopper/dropout.cuh"
#include "hopper/score.cuh"
#include "hopper/user_mask.cuh"

namespace fa3 {

// The score gradients lack the softmax scale, which dQ and dK get at the end.
template <class Traits, class Params>
struct ScoreGradients {
  using Block = Accumulator<Traits::kQueries>;
  using Stats = QueryStats<Traits::kQueries>;
  static constexpr int kColumns = Traits::kQueries / 4;

  // Whether the registers have room for a visit's LSEs, and then its deltas, before they are needed.
  static constexpr bool kHoldsStats =
      Traits::kQueries == 64 || !(Traits::kHasSlope || Traits::kMasked || Traits::kDropout);

  // A value for each of this thread's queries.
  template <bool Held>
  struct Columns {
    float4 quads[kColumns / 4];

    float const* values;

    CUTE_DEVICE void load(float const* from) {
      values = from;
      CUTE_UNROLL
      for (int nth = 0; Held && nth < kColumns / 4; ++nth) quads[nth] = Stats::own(values, nth);
    }
    CUTE_DEVICE float operator[](int c) const {
      float4 const quad = Held ? quads[c / 4] : Stats::own(values, c / 4);
      return (&quad.x)[c % 4];
    }
  };

  Columns<kHoldsStats && !Traits::kHasBias> lse;  // a bias takes their registers
  Columns<kHoldsStats> delta;
  BiasBlock<Traits, Traits::kQueries, true> bias;
  Block scores, dweights;
  Operand<Traits::kQueries / 16> weights, gradients;
  KeptWeights<Traits::kQueries, true> kept;

  CUTE_DEVICE void fetch_bias(Params const& params, Visit const& visit, int first_key) {
    if constexpr (Traits::kHasBias) {
      bias.load(
          params, visit.batch, [&](int query) { return RowPlace{visit.query + query, visit.head}; },
          visit.key + first_key);
    }
  }

  // Turns the scores into weights, while both multiplies are still running. `first_key` is this warp's, in the tile.
  CUTE_DEVICE void weigh(Params const& params, Visit const& visit, bool partial, bool is_coarse, int first_key,
                         Stats const& stats) {
    if constexpr (Traits::kDropout) kept.draw(params, visit.batch, {visit.query, visit.head}, visit.key + first_key);
    bias.turn();
    warpgroup_wait<Traits::kHasSlope ? 0 : 1>();
    fence_registers(scores);
    if (Traits::kHasSlope) fence_registers(dweights), delta.load(stats.delta);
    to_exponents(params, visit, first_key);
    if (any_lane(partial || is_coarse)) {
      mask(params, visit, first_key);
      if (any_lane(is_coarse)) limit_to_zero(scores);
    }
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) scores.data()[i] = exp2_approx(scores.data()[i]);
    fence_registers(scores);
  }

  // Dropout's scale is left to the end of the tile.
  CUTE_DEVICE void pack_weights(Params const& params) {
    if constexpr (Traits::kDropout) {
      pack_operand<typename Traits::Element>(weights, kept.copy(params.heads == 0).of(scores));
    } else {
      pack_operand<typename Traits::Element>(weights, scores);
    }
  }

  CUTE_DEVICE void load_deltas(Stats const& stats) {
    if (!Traits::kHasSlope) delta.load(stats.delta);
  }

  // Needs the weights as floats, and frees them.
  CUTE_DEVICE void differentiate(Params const& params) {
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) {
      float const weight = scores(i % 2, i / 2);
      float& gradient = dweights(i % 2, i / 2);
      // A hook's slope may be anything where its score is hidden.
      gradient = !Traits::kHasSlope                      ? weight * less_delta(params, i % 2, i / 2)
                 : Traits::kHasScoreMod && weight == 0.f ? 0.f
                                                         : weight * gradient;
    }
    pack_operand<typename Traits::Element>(gradients, dweights);
  }

 private:
  CUTE_DEVICE float less_delta(Params const& params, int r, int c) const {
    if (!Traits::kDropout) return dweights(r, c) - delta[c];
    return fmaf(kept.has(r, c) ? dweights(r, c) : 0.f, params.out_scale, -delta[c]);
  }

  static CUTE_DEVICE int query_of(Visit const& visit, int c) {
    return visit.query + threadIdx.x % 4 * 2 + c / 2 * 8 + c % 2;
  }

  // With a slope, `dweights` also loses its delta here, and is multiplied by the slope.
  CUTE_DEVICE void to_exponents(Params const& params, Visit const& visit, int first_key) {
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) {
      int const r = i % 2, c = i / 2;
      if constexpr (Traits::kHasSlope) {
        ScoreScale const scale = ScoreScale::of<Traits>(params.score_scale, params);
        int const key = visit.key + first_key + 8 * r + threadIdx.x % 32 / 4;
        Sloped const logit = transform_score<Traits, true>(params, scores(r, c) * scale.factor, bias(r, c), visit.batch,
                                                           {query_of(visit, c), visit.head}, key, 0);
        scores(r, c) = fmaf(logit.value, scale.gain, -lse[c]);
        dweights(r, c) = less_delta(params, r, c) * logit.slope;
      } else {
        scores(r, c) = plain_exponent<Traits>(params, scores(r, c), bias(r, c), lse[c]);
      }
    }
  }

  CUTE_DEVICE void mask(Params const& params, Visit const& visit, int first_key) {
    int const key = visit.key + first_key + fragment_row(0);
    uint32_t visible[2] = {~0u, ~0u};
    if constexpr (Traits::kMasked) {
      UserMask<Traits, 128, Params> const user{params};
      user.template visible_from<Traits::kQueries>(visible, visit.batch, {visit.query, visit.head}, key);
    }
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      uint32_t const hidden = key + 8 * r < visit.sequence.keys ? ~visible[r] : ~0u;
      Traits::QueryMask::transposed(visit.sequence, params).apply(scores, r, key + 8 * r, visit.query, hidden);
    }
  }
};

}  // namespace fa3
