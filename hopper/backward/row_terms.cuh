// Works out each row's LSE and delta from the very weights that the backward kernel will rebuild.
//
// The saved LSE does not fit those after an FP8 forward pass, and a delta from the output carries that one's rounding.
// A block of threads has 128 queries, 64 for each of two warpgroups, and one more warp that loads.
#pragma once

#include "hopper/backward/gemms.cuh"
#include "hopper/dropout.cuh"
#include "hopper/results.cuh"
#include "hopper/score.cuh"
#include "hopper/user_mask.cuh"

namespace fa3 {

template <class Config, class Params>
class RowTerms {
 public:
  struct Traits : ScoreTraits<Config> {
    static constexpr bool kFp8 = false;
  };
  static constexpr int kRows = 128, kKeys = 64, kStages = Config::kStages;

  template <int PaddedChannels>
  struct Side {
    SharedTile<kRows, 2 * PaddedChannels> rows;           // of Q or dO
    SharedTile<kKeys, 2 * PaddedChannels> keys[kStages];  // of K or V
  };

  struct Shared {
    Side<Config::kPaddedHeadDim> scores;
    Side<Config::kPaddedValueDim> dweights;
    Ring<kStages> k_ring, v_ring;
    FullBarrier has_rows;
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);

  CUTE_DEVICE RowTerms(Params const& params, Shared& shared, SequenceTile const& tile, int head)
      : params(params),
        shared(shared),
        batch(tile.batch),
        first{tile.tile * kRows, head},
        mask(KeyMask::of(Sequence::of<Traits>(params, tile.batch), params)),
        range(mask.template blocks<kKeys>(first.token, first.token + kRows - 1)) {}

  CUTE_DEVICE void load() const {
    Sequence const sequence = mask.sequence;
    auto load_rows = [&](TensorMap const& map, auto& to) {
      load_tokens<Element, kRows, Config::kRagged>(map, batch, first, {sequence.q_start, sequence.queries}, to,
                                                   shared.has_rows, CacheHint::EVICT_NORMAL);
    };
    load_rows(params.q, shared.scores.rows), load_rows(params.dout, shared.dweights.rows);
    for_each_block([&](int key, Cursor<kStages> at, bool) {
      auto load_keys = [&](TensorMap const& map, auto& to, Ring<kStages>& ring) {
        load_tokens<Element, kKeys, Config::kRagged>(map, batch, {key, int(first.head / params.group)},
                                                     {sequence.k_start, sequence.keys}, to[at.stage], ring.acquire(at),
                                                     CacheHint::EVICT_NORMAL);
      };
      load_keys(params.k, shared.scores.keys, shared.k_ring), load_keys(params.v, shared.dweights.keys, shared.v_ring);
    });
  }

  CUTE_DEVICE void compute(int warp) const {
    float peak[2] = {-kLargestFloat, -kLargestFloat}, total[2] = {}, delta[2] = {};
    auto row = [&](int r) { return RowPlace{first.token + 16 * warp + fragment_row(r), first.head}; };
    shared.has_rows.wait(0);
    for_each_block([&](int key, Cursor<kStages> at, bool partial) {
      Accumulator<kKeys> weights, dweights;
      Bias bias;
      bias.load(params, batch, [&](int own) { return RowPlace{first.token + 16 * warp + own, first.head}; }, key);
      shared.k_ring.wait(at);
      issue_dots<Element, Config::kHeadDim>(weights, shared.scores.rows, warp / 4 * 64, shared.scores.keys[at.stage]);
      shared.v_ring.wait(at);
      issue_dots<Element, Config::kValueDim>(dweights, shared.dweights.rows, warp / 4 * 64,
                                             shared.dweights.keys[at.stage]);
      KeptWeights<kKeys> kept;
      if constexpr (Config::kDropout) kept.draw(params, batch, {first.token + 16 * warp, first.head}, key);
      wait_for_product<1>(weights);
      arrive_as_warp(shared.k_ring.empty[at.stage]);
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        to_logits(weights, bias, r, row(r), key, partial);
        float const shrink = to_weights(weights, r, peak[r]);
        total[r] *= shrink, delta[r] *= shrink;
      }
      wait_for_product<0>(dweights);
      arrive_as_warp(shared.v_ring.empty[at.stage]);
      CUTE_UNROLL
      for (int i = 0; i < size(weights); ++i) {
        float const dweight = Config::kDropout ? kept.undo(params, dweights(i), i % 2, i / 2) : dweights(i);
        total[i % 2] += weights(i), delta[i % 2] = fmaf(weights(i), dweight, delta[i % 2]);
      }
    });
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      auto sum = [](float value) { return reduce_row(value, [](float a, float b) { return a + b; }); };
      store(row(r), {peak[r], sum(total[r])}, sum(delta[r]));
    }
  }

 private:
  using Element = typename Config::Element;
  using Bias = BiasBlock<Traits, kKeys>;
  using KeyMask = Mask<Config, false, true, kKeys>;

  // Calls visit(key, stage, whether the block needs masks).
  template <class Visit>
  CUTE_DEVICE void for_each_block(Visit visit) const {
    RowPlace const last{first.token + kRows - 1, first.head};
    Cursor<kStages> at;
    CUTE_NO_UNROLL
    for (int block = 0; block < range.blocks; ++block) {
      int const key = range.first_key + block * kKeys;
      uint32_t const summary = Config::kMasked ? user_mask().summary(batch, first, last, key) : kSomeVisible;
      if (!(summary & kSomeVisible)) continue;
      visit(key, at,
            summary & kSomeHidden || key < mask.key_begin(last.token) || key + kKeys > mask.key_end(first.token));
      at.advance();
    }
  }

  CUTE_DEVICE auto user_mask() const { return UserMask<Traits, kKeys, Params>{params}; }

  // In base 2.
  CUTE_DEVICE void to_logits(Accumulator<kKeys>& scores, Bias const& bias, int r, RowPlace row, int key,
                             bool partial) const {
    ScoreScale const scale = ScoreScale::of<Traits>(params.score_scale, params);
    if constexpr (Traits::kTransforms) transform_row<Traits>(params, scores, bias, r, scale.factor, batch, row, key);
    CUTE_UNROLL
    for (int c = 0; c < kKeys / 4; ++c)
      scores(r, c) = __fmul_rn(scores(r, c), Traits::kTransforms ? scale.gain : params.score_gain);
    if (any_lane(partial))
      mask.apply(scores, r, row.token, key, Config::kMasked ? ~user_mask().visible(batch, row, key) : 0);
  }

  // Moves the row's peak, and returns what that does to its earlier weights.
  static CUTE_DEVICE float to_weights(Accumulator<kKeys>& logits, int r, float& peak) {
    float const before = peak;
    CUTE_UNROLL
    for (int c = 0; c < kKeys / 4; ++c) peak = fmaxf(peak, logits(r, c));
    peak = reduce_row(peak, [](float a, float b) { return fmaxf(a, b); });
    CUTE_UNROLL
    for (int c = 0; c < kKeys / 4; ++c) logits(r, c) = exp2_approx(logits(r, c) - peak);
    return exp2_approx(before - peak);
  }

  CUTE_DEVICE void store(RowPlace row, RowWeight weight, float delta) const {
    if (row.token >= mask.sequence.queries || threadIdx.x % 4 != 0) return;
    float lse = weight.log_sum_exp(), scale = normalizer(weight.total);
    if (params.sinks != nullptr) scale *= add_sink(lse, sink_of(params, row.head));
    float& stored = stored_lse(params, Config::kRagged, batch, mask.sequence.q_start, row);
    stored = lse;
    static_cast<float*>(params.exact_delta)[&stored - static_cast<float*>(params.lse)] = delta * scale;
  }

  Params const& params;
  Shared& shared;
  int batch;
  RowPlace first;
  KeyMask mask;
  BlockRange range;
};

// A head's last queries go first, as under a causal mask they cost most.
template <class Config, class Params>
CUTE_DEVICE void row_terms(Params const& params) {
  using Terms = RowTerms<Config, Params>;
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Terms::Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.k_ring.init(8), shared.v_ring.init(8), shared.has_rows.init(2);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  uint32_t const nth = params.query_blocks - 1 - blockIdx.x % params.query_blocks;
  SequenceTile const tile = find_tile<Config::kRagged, Terms::kRows>(params.q_lengths, nth, params.sequence_blocks);
  if (!any_lane(tile.exists)) return;
  Terms const terms(params, shared, tile, blockIdx.x / params.query_blocks);
  int const warp = warp_uniform(threadIdx.x / 32);
  if (warp < 8) return terms.compute(warp);
  if (elect_one_sync()) terms.load();
}

}  // namespace fa3
