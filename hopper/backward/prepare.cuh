// Runs before the backward kernel. A block of threads fills in the scratch memory of one block of queries.
#pragma once

#include "hopper/backward/layout.cuh"
#include "hopper/results.cuh"

namespace fa3 {

template <class Element>
CUTE_DEVICE float dot(uint4 a, uint4 b) {
  float sum = 0.f;
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) {
    float2 const x = unpack_pair<Element>((&a.x)[i]), y = unpack_pair<Element>((&b.x)[i]);
    sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
  }
  return sum;
}

// Tiles wait for each other only if the offsets are good, or they might wait for one that never comes.
template <class Config, class Params>
CUTE_DEVICE void reset_counters(Params const& params) {
  bool falls = false;
  for (int batch = threadIdx.x; Config::kRagged && batch < params.q_lengths.sequences; batch += Config::kThreads) {
    auto const *q = static_cast<int const*>(params.q_lengths.offsets),
               *k = static_cast<int const*>(params.k_lengths.offsets);
    falls |= q[batch + 1] < q[batch] || k[batch + 1] < k[batch];
  }
  uint32_t const any_falls = __syncthreads_or(falls);
  if (threadIdx.x == 0) Scratch<Config, Params>{params}.counters() = {0, any_falls};
}

template <class Config, class Params>
CUTE_DEVICE void prepare_backward(Params const& params) {
  constexpr int queries = Config::kBlockQueries, row_lanes = Config::kThreads / queries;
  Scratch<Config, Params> const scratch{params};
  int const head = blockIdx.x % params.heads, nth = blockIdx.x / params.heads, query = threadIdx.x / row_lanes;
  wait_for_previous_kernel();
  if (blockIdx.x == 0) reset_counters<Config>(params);
  SequenceTile const place = find_tile<Config::kRagged, queries>(params.q_lengths, nth, params.sequence_blocks);
  if (!place.exists) return;

  RowPlace const row{place.tile * queries + query, head};
  bool const present = row.token < place.span.length;
  auto units = [&](auto const& rows) {
    return reinterpret_cast<uint4 const*>(row_address(rows, place.batch, place.span.start + row.token, head));
  };
  float const* stored = &stored_lse(params, Config::kRagged, place.batch, place.span.start, row);
  int64_t const index = stored - static_cast<float const*>(params.lse);
  float const lse = present ? *stored : minus_infinity();
  float const dlse = present && params.dlse != nullptr ? static_cast<float const*>(params.dlse)[index] : 0.f;
  uint4 outs[Config::kDim / 8 / row_lanes] = {}, douts[Config::kDim / 8 / row_lanes] = {};
  CUTE_UNROLL
  for (int i = 0; i < Config::kDim / 8 / row_lanes; ++i) {
    int const unit = i * row_lanes + threadIdx.x % row_lanes;
    if (present && 8 * unit < params.dv.channels)
      outs[i] = units(params.out_rows)[unit], douts[i] = units(params.dout_rows)[unit];
  }

  uint32_t const block = scratch.block(head, nth);
  auto* sums = reinterpret_cast<float4*>(&scratch.dq(block, 0, 0));
  CUTE_UNROLL
  for (int at = 0; at < queries * Config::kDim / 4; at += Config::kThreads) sums[at + threadIdx.x] = {};
  if (threadIdx.x < scratch.kWarps) *scratch.turn(block, threadIdx.x) = 0;

  float delta = 0.f;
  CUTE_UNROLL
  for (int i = 0; i < Config::kDim / 8 / row_lanes; ++i) delta += dot<typename Config::Element>(outs[i], douts[i]);
  CUTE_UNROLL
  for (int distance = 1; distance < row_lanes; distance *= 2) delta += __shfl_xor_sync(kAllLanes, delta, distance);
  if (threadIdx.x % row_lanes != 0) return;
  bool const empty = lse == minus_infinity();
  auto& stats = scratch.stats(block);
  stats.lse[stats.place(query)] = empty ? -lse : lse / kLn2;
  stats.delta[stats.place(query)] = delta = empty ? 0.f : delta - dlse;
  if (present && params.delta != nullptr) static_cast<float*>(params.delta)[index] = delta;
}

}  // namespace fa3
