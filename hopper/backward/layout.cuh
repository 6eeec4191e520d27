// What the three backward kernels share: the scratch memory of each block of queries, and the stores of gradients.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/tma.cuh"
#include "hopper/sequence.cuh"

namespace fa3 {

// Of a block's queries. Scores are computed transposed, so these are in the order in which lanes hold columns.
template <int Queries>
struct alignas(16) QueryStats {
  float lse[Queries];    // in base 2; infinite where there is no query or no key, which makes the weights zero
  float delta[Queries];  // the sum of the weights times their gradients, less the LSE's gradient

  static CUTE_DEVICE int place(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
  }

  // Columns 4 nth to 4 nth + 3.
  static CUTE_DEVICE float4 own(float const* values, int nth) {
    return reinterpret_cast<float4 const*>(values)[4 * nth + threadIdx.x % 4];
  }
};

// A warp's 16 rows of 64 channels of dQ, as its lanes hold them.
struct DqSlice {
  float4 quads[8][32];
};

struct BackwardCounters {
  uint32_t claimed, offsets_fall;
};

// python/fa3/_attention/kernels/backward.py sizes it. dQ comes in chunks of 64 x 64, which lie along the rows at head
// dim 64.
template <class Config, class Params>
struct Scratch {
  static constexpr int kQueries = Config::kBlockQueries, kChunks = kQueries / 64 * (Config::kDim / 64), kWarps = 8;

  Params const& params;

  // `nth` is as find_tile numbers blocks of queries.
  CUTE_DEVICE uint32_t block(int head, uint32_t nth) const { return head * params.query_blocks + nth; }

  CUTE_DEVICE BackwardCounters& counters() const { return *static_cast<BackwardCounters*>(params.counters); }
  CUTE_DEVICE auto& stats(uint32_t block) const { return static_cast<QueryStats<kQueries>*>(params.stats)[block]; }

  CUTE_DEVICE DqSlice& dq(uint32_t block, int chunk, int warp) const {
    return static_cast<DqSlice*>(params.dq_sums)[uint64_t(block) * 4 * kChunks + (4 * chunk + warp)];
  }

  // How many tiles of keys are past this warp's slices.
  CUTE_DEVICE uint32_t* turn(uint32_t block, int warp) const {
    return static_cast<uint32_t*>(params.turns) + uint64_t(block) * kWarps + warp;
  }

  static CUTE_DEVICE int chunk_row(int chunk) { return Config::kDim == 64 ? 64 * chunk : 0; }
  static CUTE_DEVICE int chunk_channel(int chunk) { return Config::kDim == 64 ? 0 : 64 * chunk; }
};

// Stores a warp's rows from `first_token` on, if they lie in `span`. Neighbours swap words, to write whole sectors.
template <class Element, class Values, class Gradient>
CUTE_DEVICE void store_gradient(Values const& values, float scale, Gradient const& to, int batch, int head, Span span,
                                int first_token, int first_channel) {
  int const lane = lane_index(), channel = first_channel + lane % 2 * 8 + lane % 4 / 2 * 4;
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    int const token = first_token + 8 * r + lane / 4, channels_left = token < span.length ? to.channels - channel : 0;
    auto* row = reinterpret_cast<uint2*>(row_address(to.rows, batch, span.start + token, head) + 2 * channel);
    CUTE_UNROLL
    for (int c = 0; c < kColumnsPerThread<Values>; c += 4) {
      auto word = [&](int at) { return pack_pair<Element>(values(r, at) * scale, values(r, at + 1) * scale); };
      uint32_t const low = word(c), high = word(c + 2), theirs = __shfl_xor_sync(kAllLanes, lane % 2 ? low : high, 1);
      if (4 * c < channels_left) row[c] = lane % 2 ? uint2{theirs, high} : uint2{low, theirs};
    }
  }
}

// `thread` of `threads` does its share.
template <class Gradient>
CUTE_DEVICE void clear_gradient(Gradient const& to, int batch, int head, Span tokens, int thread, int threads) {
  uint32_t const units = to.channels / 8;
  CUTE_NO_UNROLL
  for (uint32_t at = thread; at < tokens.length * units; at += threads) {
    reinterpret_cast<uint4*>(row_address(to.rows, batch, tokens.start + at / units, head))[at % units] = {};
  }
}

}  // namespace fa3
