// Runs before the backward kernel. A block of threads fills in the scratch memory of one block of queries.
#pragma once

#include "hopper/backward/scratch.cuh"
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
  constexpr int lane_units = ceil_div(Config::kValueDim / 8, row_lanes);
  Scratch<Config, Params> const scratch{params};
  int const head = blockIdx.x % params.heads, nth = blockIdx.x / params.heads, query = threadIdx.x / row_lanes;
  wait_for_previous_kernel();
  if (blockIdx.x == 0) reset_counters<Config>(params);
  if (params.tile_slots == 1) {
    clear_memory(params.tile_sums, uint64_t(params.divided_tiles) * sizeof(TileSums<Config>),
                 uint64_t(blockIdx.x) * Config::kThreads + threadIdx.x, uint64_t(gridDim.x) * Config::kThreads);
  }
  if (nth >= params.query_blocks) return;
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
  bool const has_delta = params.exact_delta != nullptr;
  uint4 outs[lane_units] = {}, douts[lane_units] = {};
  CUTE_UNROLL
  for (int i = 0; i < lane_units; ++i) {
    int const unit = i * row_lanes + threadIdx.x % row_lanes;
    if (present && !has_delta && 8 * unit < params.dv.channels)
      outs[i] = units(params.out_rows)[unit], douts[i] = units(params.dout_rows)[unit];
  }

  int const first = place.tile * queries, rows = ::min(place.span.length - first, queries);
  for (int panel = 0; params.starts_cleared && panel < scratch.kPanels; ++panel) {
    clear_memory(scratch.dq(place.batch, head, panel, place.span.start + first), rows * scratch.kRowBytes, threadIdx.x,
                 Config::kThreads);
  }

  float delta = 0.f;
  CUTE_UNROLL
  for (int i = 0; i < lane_units; ++i) delta += dot<typename Config::Element>(outs[i], douts[i]);
  delta = sum_over_warp<row_lanes>(delta);
  if (present && has_delta) delta = static_cast<float const*>(params.exact_delta)[index];
  bool const empty = lse == minus_infinity(), is_coarse = __syncthreads_or(!empty && fabsf(lse) > kCoarseLse);
  auto& stats = scratch.stats(scratch.block(head, nth));
  if (threadIdx.x == 0) stats.is_coarse = is_coarse, stats.tiles_past = 0;
  if (threadIdx.x % row_lanes != 0) return;
  stats.lse[stats.place(query)] = empty ? -lse : lse / kLn2;
  stats.delta[stats.place(query)] = delta = empty ? 0.f : delta - dlse;
  if (present && params.delta != nullptr) static_cast<float*>(params.delta)[index] = delta;
}

}  // namespace fa3
