// The gradient of the bias, or of one tensor element that a hook reads for each score. It runs after the backward
// kernel and computes the score gradients once more. python/fa3/_attention/kernels/learned.py is the host's side.
//
// The scores are cut into steps of one sequence, one head, 128 queries and 64 or 128 keys. An item is the steps that
// add to the same elements, so their sum stays in registers. One warp finds the steps and loads, and two warpgroups
// follow.
#pragma once

#include "csrc/cutlass_kernels/gather.cuh"
#include "hopper/backward/gemms.cuh"
#include "hopper/backward/learned_results.cuh"
#include "hopper/dropout.cuh"
#include "hopper/results.cuh"
#include "hopper/user_mask.cuh"

namespace fa3 {

template <class Config>
struct LearnedTraits : ScoreTraits<Config> {
  static constexpr bool kFp8 = false, kOfBias = is_same_v<typename Config::Target, void>;
  static constexpr int kRows = 128, kKeys = Config::kStepKeys, kConsumerWarps = 8;
  using KeyMask = Mask<Config, false, true, 64>;

  struct Stage {
    SharedTile<kRows, 2 * Config::kPaddedHeadDim> q;
    SharedTile<kKeys, 2 * Config::kPaddedHeadDim> k;
    SharedTile<kRows, 2 * Config::kPaddedValueDim> dout;
    SharedTile<kKeys, 2 * Config::kPaddedValueDim> v;
    float lse[kRows], delta[kRows];
  };

  struct Shared {
    Stage stages[Config::kStages];
    LearnedStep steps[Config::kStages];
    Ring<Config::kStages> ring;
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);
};

template <class Traits, class Params>
class LearnedProducer {
 public:
  static constexpr int kArrivals = 4 + 32;  // each tensor's, and each lane's

  CUTE_DEVICE LearnedProducer(Params const& params, typename Traits::Shared& shared) : params(params), shared(shared) {}

  // Each lane looks at one step.
  CUTE_DEVICE void run() {
    count_steps();
    for (uint64_t nth = lane_index(); any_lane(item_of(nth) < items); nth += 32) {
      LearnedStep step;
      bool const is_needed = item_of(nth) < items && find(step, item_of(nth), nth % part_steps);
      for (uint32_t lanes = __ballot_sync(kAllLanes, is_needed); lanes != 0; lanes &= lanes - 1) {
        FullBarrier& full = shared.ring.acquire(at);
        if (lane_index() == __ffs(lanes) - 1) shared.steps[at.stage] = step;
        __syncwarp();
        load(shared.steps[at.stage], shared.stages[at.stage], full);
        at.advance();
      }
    }
    FullBarrier& full = shared.ring.acquire(at);
    shared.steps[at.stage].item = LearnedStep::kNone;
    for (int arrival = lane_index(); arrival < kArrivals; arrival += 32) full.arrive();
  }

 private:
  CUTE_DEVICE uint64_t item_of(uint64_t nth) const { return blockIdx.x + nth / part_steps * gridDim.x; }

  // A ragged batch's bounds on the lengths may be wrong, so the longest are found here.
  CUTE_DEVICE void count_steps() {
    int queries = 1, keys = 1;
    for (int batch = lane_index(); batch < (Traits::kRagged ? params.q_lengths.sequences : 32); batch += 32) {
      Sequence const sequence = Sequence::of<Traits>(params, batch);
      queries = ::max(queries, sequence.queries), keys = ::max(keys, sequence.keys);
    }
    queries =
        Traits::kOfBias && !is_summed(params, kQueryAxis) ? params.queries : __reduce_max_sync(kAllLanes, queries);
    keys = Traits::kOfBias && !is_summed(params, kKeyAxis) ? params.keys : __reduce_max_sync(kAllLanes, keys);
    counts[kBatchAxis] = params.q_lengths.sequences, counts[kHeadAxis] = params.heads;
    counts[kQueryAxis] = ceil_div(queries, Traits::kRows), counts[kKeyAxis] = ceil_div(keys, Traits::kKeys);
    items = params.parts, item_steps = 1;
    CUTE_UNROLL
    for (int axis = 0; axis < 4; ++axis) {
      item_steps *= is_summed(params, axis) ? counts[axis] : 1, items *= is_summed(params, axis) ? 1 : counts[axis];
    }
    part_steps = (item_steps - 1) / params.parts + 1;
  }

  // Neighbouring items share their queries or their keys, and take their steps together.
  CUTE_DEVICE bool find(LearnedStep& step, uint64_t item, uint64_t nth) const {
    step.item = item, step.part = item / (items / params.parts);
    uint64_t within = step.part * part_steps + nth;
    bool const exists = within < item_steps;
    int place[4];
    CUTE_UNROLL
    for (int axis = 3; axis >= 0; --axis) {
      uint64_t const number = is_summed(params, axis) ? within : item, rest = number / counts[axis];
      place[axis] = number - rest * counts[axis];
      is_summed(params, axis) ? within = rest : item = rest;
    }
    step.batch = place[kBatchAxis], step.key = place[kKeyAxis] * Traits::kKeys;
    step.first = {place[kQueryAxis] * Traits::kRows, place[kHeadAxis]};
    step.sequence = Sequence::of<Traits>(params, step.batch);
    auto const mask = Traits::KeyMask::of(step.sequence, params);
    RowPlace const first = step.first, last{first.token + Traits::kRows - 1, first.head};
    uint32_t const summary =
        Traits::kMasked ? UserMask<Traits, Traits::kKeys, Params>{params}.summary(step.batch, first, last, step.key)
                        : kSomeVisible;
    step.is_seen = exists && summary & kSomeVisible && first.token < step.sequence.queries &&
                   step.key < mask.key_end(last.token) && step.key + Traits::kKeys > mask.key_begin(first.token);
    step.is_partial = summary & kSomeHidden || last.token >= step.sequence.queries ||
                      step.key < mask.key_begin(last.token) || step.key + Traits::kKeys > mask.key_end(first.token);
    return step.is_seen || (Traits::kOfBias && nth == 0);  // an item with no step still writes its zeros
  }

  CUTE_DEVICE void load(LearnedStep const& step, typename Traits::Stage& to, FullBarrier& full) const {
    Span const queries{step.sequence.q_start, step.sequence.queries}, keys{step.sequence.k_start, step.sequence.keys};
    if (elect_one_sync()) {
      RowPlace const key{step.key, int(step.first.head / params.group)};
      auto tokens = [&](auto rows, TensorMap const& map, RowPlace first, Span span, auto& tile) {
        if (!step.is_seen) return full.arrive();
        load_tokens<typename Traits::Element, decltype(rows)::value, Traits::kRagged>(
            map, step.batch, first, span, tile, full, CacheHint::EVICT_NORMAL);
      };
      tokens(Int<Traits::kRows>{}, params.q, step.first, queries, to.q);
      tokens(Int<Traits::kKeys>{}, params.k, key, keys, to.k);
      tokens(Int<Traits::kRows>{}, params.dout, step.first, queries, to.dout);
      tokens(Int<Traits::kKeys>{}, params.v, key, keys, to.v);
    }
    __syncwarp();
    float const* lse = &stored_lse(params, Traits::kRagged, step.batch, queries.start, step.first);
    float const* delta = static_cast<float const*>(params.delta) + (lse - static_cast<float const*>(params.lse));
    int const lane = lane_index(), rows = queries.length - step.first.token;
    CUTE_UNROLL
    for (int first = 0; first < Traits::kRows; first += 32) {
      int const row = first + lane;
      copy_word_async(cast_smem_ptr_to_uint(&to.lse[row]), lse + row, row < rows);
      copy_word_async(cast_smem_ptr_to_uint(&to.delta[row]), delta + row, row < rows);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(cast_smem_ptr_to_uint(&full)) : "memory");
  }

  Params const& params;
  typename Traits::Shared& shared;
  Cursor<Traits::kStages> at;
  uint32_t counts[4];  // of steps along each axis
  uint64_t items, item_steps, part_steps;
};

template <class Traits, class Params>
class LearnedConsumer {
 public:
  CUTE_DEVICE LearnedConsumer(Params const& params, typename Traits::Shared& shared, int warp)
      : params(params), shared(shared), warp(warp) {}

  CUTE_DEVICE void run() {
    for (shared.ring.wait(at); any_lane(step().item != LearnedStep::kNone);) {
      LearnedStep const first = step();
      for_each_half([](Half& half, int) { set_to_zero(half.sums); });
      if (Traits::kOfBias) load_bias();
      do {
        if (!Traits::kOfBias) load_bias();
        if (any_lane(step().is_seen)) for_each_half([&](Half& half, int key) { add(half, key); });
        __syncwarp();
        arrive_as_warp(shared.ring.empty[at.stage]);
        at.advance();
        shared.ring.wait(at);
      } while (any_lane(step().item == first.item));
      for_each_half([&](Half& half, int key) {
        if constexpr (Traits::kOfBias) {
          store_bias_gradient<Traits>(params, half.sums, first, 16 * warp, key);
        } else {
          scatter_gradient<Traits>(params, half.sums, half.inputs, first, 16 * warp, key);
        }
      });
    }
  }

 private:
  using Block = Accumulator<64>;

  struct Half {
    Block sums, inputs;  // the latter are the hook's, by which it may index
    BiasBlock<Traits, 64> bias;
  };

  // Calls visit(half, its first key).
  template <class Visit>
  CUTE_DEVICE void for_each_half(Visit visit) {
    visit(lower, 0);
    if constexpr (Traits::kKeys > 64) visit(upper, 64);
  }

  CUTE_DEVICE void load_bias() {
    for_each_half([&](Half& half, int key) {
      half.bias.load(params, step().batch, [&](int row) { return place(row); }, step().key + key);
    });
  }

  CUTE_DEVICE void add(Half& half, int first_key) {
    using Element = typename Traits::Element;
    auto const& stage = shared.stages[at.stage];
    int const batch = step().batch, key = step().key + first_key;
    RowPlace const rows[2] = {place(fragment_row(0)), place(fragment_row(1))};
    bool const is_partial = step().is_partial;
    float lse[2], delta[2];
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      lse[r] = stage.lse[16 * warp + fragment_row(r)], delta[r] = stage.delta[16 * warp + fragment_row(r)];
      lse[r] = lse[r] == minus_infinity() ? -lse[r] : lse[r] / kLn2;
    }
    Block weights, dweights, slopes;
    issue_dots<Element, Traits::kHeadDim>(weights, stage.q, warp / 4 * 64, stage.k, nullptr, first_key);
    issue_dots<Element, Traits::kValueDim>(dweights, stage.dout, warp / 4 * 64, stage.v, nullptr, first_key);
    KeptWeights<64> kept;
    if constexpr (Traits::kDropout) kept.draw(params, batch, place(0), key);
    wait_for_product<1>(weights);
    ScoreScale const scale = ScoreScale::of<Traits>(params.score_scale, params);
    CUTE_UNROLL
    for (int i = 0; i < size(weights); ++i) {
      int const r = i % 2, c = i / 2, own_key = key + threadIdx.x % 4 * 2, column = c / 2 * 8 + c % 2;
      float logit = half.inputs(i) =
          cap_and_bias<Traits, false>(params, weights(i) * scale.factor, half.bias(r, c)).value;
      if constexpr (Traits::kHasScoreMod) {
        slopes(i) = Traits::ScoreSlope::apply(params, logit, batch, rows[r].head, rows[r].token, own_key, column);
        logit = Traits::ScoreMod::apply(params, logit, batch, rows[r].head, rows[r].token, own_key, column);
      }
      weights(i) = fmaf(logit, scale.gain, -lse[r]);
    }
    if (any_lane(is_partial || fmaxf(fabsf(lse[0]), fabsf(lse[1])) > kCoarseLse)) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        uint32_t hidden = rows[r].token < step().sequence.queries ? 0 : ~0u;
        if (Traits::kMasked) hidden |= ~UserMask<Traits, 64, Params>{params}.visible(batch, rows[r], key);
        Traits::KeyMask::of(step().sequence, params).apply(weights, r, rows[r].token, key, hidden);
      }
      limit_to_zero(weights);
    }
    CUTE_UNROLL
    for (int i = 0; i < size(weights); ++i) weights(i) = exp2_approx(weights(i));
    wait_for_product<0>(dweights);
    CUTE_UNROLL
    for (int i = 0; i < size(weights); ++i) {
      float const dweight = Traits::kDropout ? kept.undo(params, dweights(i), i % 2, i / 2) : dweights(i);
      // A hook's slope may be anything where its score is hidden.
      float const factor = Traits::kHasScoreMod && weights(i) != 0.f ? weights(i) * slopes(i) : weights(i);
      half.sums(i) = fmaf(factor, dweight - delta[i % 2], half.sums(i));
    }
  }

  CUTE_DEVICE LearnedStep const& step() const { return shared.steps[at.stage]; }
  CUTE_DEVICE RowPlace place(int row) const { return {step().first.token + 16 * warp + row, step().first.head}; }

  Params const& params;
  typename Traits::Shared& shared;
  int warp;
  Cursor<Traits::kStages> at;
  Half lower, upper;
};

template <class Config, class Params>
CUTE_DEVICE void learned_gradient(Params const& params) {
  using Traits = LearnedTraits<Config>;
  using Producer = LearnedProducer<Traits, Params>;
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Traits::Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.ring.init(Traits::kConsumerWarps, Producer::kArrivals);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  int const warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == 0) Producer(params, shared).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    LearnedConsumer<Traits, Params>(params, shared, warp - 4).run();
  }
}

}  // namespace fa3
