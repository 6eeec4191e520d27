// Where a warp of hopper/backward/learned.cuh leaves an item's sums.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "hopper/score_ops.cuh"
#include "hopper/sequence.cuh"

namespace fa3 {

constexpr int kBatchAxis = 0, kHeadAxis = 1, kQueryAxis = 2, kKeyAxis = 3;

// Whether all scores along the axis add to the same elements.
template <class Params>
CUTE_DEVICE bool is_summed(Params const& params, int axis) {
  return params.summed_axes >> axis & 1;
}

struct LearnedStep {
  static constexpr uint64_t kNone = ~0ull;

  uint64_t item;
  int part, batch, key;
  RowPlace first;
  Sequence sequence;
  bool is_seen, is_partial;
};

// Each part has a batch of its own in the result, and a summed axis of queries or keys keeps a step's length. The host
// adds those up.
template <class Traits, class Params>
CUTE_DEVICE void store_bias_gradient(Params const& params, Accumulator<64> const& sums, LearnedStep const& step,
                                     int first_row, int first_key) {
  using Bias = typename Traits::Bias;
  auto own = [&](int axis, int index) { return is_summed(params, axis) ? 0 : index; };
  int const batch = is_summed(params, kBatchAxis) ? step.part : step.part * params.q_lengths.sequences + step.batch;
  int const key = own(kKeyAxis, step.key) + first_key + lane_index() % 4 * 2;
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    int const query = own(kQueryAxis, step.first.token) + first_row + fragment_row(r);
    int const keys_left = query < params.queries ? params.keys - key : 0;
    char* const row = row_address(params.result, batch, query, own(kHeadAxis, step.first.head));
    auto store = [&](auto pair_of) {
      CUTE_UNROLL
      for (int c = 0; c < 16; c += 2) {
        auto const pair = pair_of(sums(r, c), sums(r, c + 1));
        if (4 * c < keys_left) reinterpret_cast<remove_const_t<decltype(pair)>*>(row)[key / 2 + 2 * c] = pair;
      }
    };
    if (!params.rounds) store([](float low, float high) { return float2{low, high}; });
    if constexpr (sizeof(Bias) == 2) {
      if (params.rounds) store([](float low, float high) { return pack_pair<Bias>(low, high); });
    }
  }
}

// Integers add up alike in any order. For those a first launch finds the largest term, which then counts as 2^30.
enum class Adding : uint32_t { kFloats, kLargest, kIntegers };

template <class Params>
CUTE_DEVICE void add_term(Params const& params, uint64_t element, float term) {
  if (term == 0.f) return;
  auto* const largest = static_cast<uint32_t*>(params.largest);
  if (Adding(params.adding) == Adding::kFloats) {
    atomicAdd(static_cast<float*>(params.result.data) + element, term);
  } else if (Adding(params.adding) == Adding::kIntegers) {
    atomicAdd(static_cast<unsigned long long*>(params.result.data) + element,
              __float2ll_rn(ops::divide(term, __uint_as_float(*largest)) * 0x1p30f));
  } else if (uint32_t const size = __float_as_uint(fabsf(term)); size > *largest) {
    atomicMax(largest, size);
  }
}

// Neighbouring scores often read the same element, as in a table that is clamped, and then share one atomic.
template <class Traits, class Params>
CUTE_DEVICE void scatter_gradient(Params const& params, Accumulator<64> const& sums, Accumulator<64> const& inputs,
                                  LearnedStep const& step, int first_row, int first_key) {
  int const key = step.key + first_key + lane_index() % 4 * 2;
  uint64_t held = 0;
  float term = 0.f;
  CUTE_UNROLL
  for (int i = 0; i < 32; ++i) {
    int const r = i / 16, c = i % 16;
    uint64_t const element =
        Traits::Target::apply(params, inputs(r, c), step.batch, step.first.head,
                              step.first.token + first_row + fragment_row(r), key, c / 2 * 8 + c % 2);
    if (element != held) add_term(params, held, term), term = 0.f;
    held = element, term += sums(r, c);
  }
  add_term(params, held, term);
}

}  // namespace fa3
