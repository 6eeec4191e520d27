// Writes gradients to their tensors.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "hopper/sequence.cuh"

namespace fa3 {

// Stores a warp's 16 rows of an accumulator, as far as their tokens lie in `span`. If Transposed, the rows are channels
// and the columns tokens. Neighbours swap words, to write whole sectors.
template <class Element, bool Transposed, class Values, class Gradient>
CUTE_DEVICE void store_gradient(Values const& values, float scale, Gradient const& to, int batch, int head, Span span,
                                int first_token, int first_channel) {
  constexpr int steps = kColumnsPerThread<Values> / 4;
  int const lane = lane_index(), channel = first_channel + lane % 2 * 8 + lane % 4 / 2 * 4;
  auto word = [&](int r, int c) { return pack_pair<Element>(values(r, c) * scale, values(r, c + 1) * scale); };
  CUTE_UNROLL
  for (int eight = 0; eight < (Transposed ? 2 * steps : 2); ++eight) {
    int const token = first_token + 8 * eight + lane / 4,
              channels_left = token < span.length ? to.channels - channel : 0;
    auto* row = reinterpret_cast<uint2*>(row_address(to.rows, batch, span.start + token, head) + 2 * channel);
    CUTE_UNROLL
    for (int c = 0; c < (Transposed ? 4 : 4 * steps); c += 4) {
      uint32_t const low = Transposed ? transposed(word(0, 2 * eight)) : word(eight, c);
      uint32_t const high = Transposed ? transposed(word(1, 2 * eight)) : word(eight, c + 2);
      uint32_t const theirs = __shfl_xor_sync(kAllLanes, lane % 2 ? low : high, 1);
      if (4 * c < channels_left) row[c] = lane % 2 ? uint2{theirs, high} : uint2{low, theirs};
    }
  }
}

// Stores a warp's share of one band of 64 rows of a tile's dK or dV, from this column on.
template <class Config, class Values, class Gradient>
CUTE_DEVICE void store_band(Values const& values, float scale, Gradient const& to, int batch, int head, Span keys,
                            int first_key, int band, int column) {
  int const row = 64 * band + threadIdx.x / 32 % 4 * 16;
  store_gradient<typename Config::Element, Config::kWide>(
      values, scale, to, batch, head, keys, first_key + (Config::kWide ? column : row), Config::kWide ? row : column);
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

// The gradients of a ragged batch's tokens that are in no sequence. The whole grid takes part.
template <int Threads, class Params>
CUTE_DEVICE void clear_outside_sequences(Params const& params) {
  auto clear = [](auto const& to, auto const& lengths, uint32_t heads) {
    for_unused_tokens(lengths, blockIdx.x, gridDim.x, [&](int token) {
      for (int head = threadIdx.x / 32; head < heads; head += Threads / 32)
        clear_gradient(to, 0, head, {token, 1}, lane_index(), 32);
    });
  };
  clear(params.dq, params.q_lengths, params.heads);
  clear(params.dk, params.k_lengths, params.kv_heads), clear(params.dv, params.k_lengths, params.kv_heads);
}

}  // namespace fa3
