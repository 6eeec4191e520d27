// Runs after the backward kernel: scales and rounds dQ, and clears the gradients of tokens that are in no sequence.
#pragma once

#include "hopper/backward/layout.cuh"

namespace fa3 {

template <int Threads, class Gradient, class Lengths>
CUTE_DEVICE void clear_outside_sequences(Gradient const& to, Lengths const& lengths, uint32_t heads) {
  for_unused_tokens(lengths, blockIdx.x, gridDim.x, [&](int token) {
    for (int head = threadIdx.x / 32; head < heads; head += Threads / 32)
      clear_gradient(to, 0, head, {token, 1}, lane_index(), 32);
  });
}

// Each warp finishes one slice of dQ: 16 rows of 64 channels.
template <class Config, class Params>
CUTE_DEVICE void finish_backward(Params const& params) {
  Scratch<Config, Params> const scratch{params};
  static_assert(Config::kThreads == 128 * scratch.kChunks);
  int const head = blockIdx.x % params.heads, nth = blockIdx.x / params.heads;
  int const chunk = threadIdx.x / 128, warp = threadIdx.x / 32 % 4;
  wait_for_previous_kernel();
  if constexpr (Config::kRagged) {
    clear_outside_sequences<Config::kThreads>(params.dq, params.q_lengths, params.heads);
    clear_outside_sequences<Config::kThreads>(params.dk, params.k_lengths, params.kv_heads);
    clear_outside_sequences<Config::kThreads>(params.dv, params.k_lengths, params.kv_heads);
  }
  SequenceTile const place =
      find_tile<Config::kRagged, Config::kBlockQueries>(params.q_lengths, nth, params.sequence_blocks);
  if (!place.exists) return;

  Accumulator<64> values;
  DqSlice const& slice = scratch.dq(scratch.block(head, nth), chunk, warp);
  CUTE_UNROLL
  for (int i = 0; i < 8; ++i) {
    float4 const quad = __ldcs(&slice.quads[i][threadIdx.x % 32]);
    CUTE_UNROLL
    for (int j = 0; j < 4; ++j) values.data()[4 * i + j] = (&quad.x)[j];
  }
  int const first_token = place.tile * Config::kBlockQueries + scratch.chunk_row(chunk) + 16 * warp;
  store_gradient<typename Config::Element>(values, params.score_scale, params.dq, place.batch, head, place.span,
                                           first_token, scratch.chunk_channel(chunk));
}

}  // namespace fa3
