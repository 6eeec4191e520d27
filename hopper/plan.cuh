// Runs before attention that takes its tiles from a queue. Block 0 fills that; for a ragged batch, the others clear the
// tokens of no sequence.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "hopper/tile_queue.cuh"

namespace fa3 {

// The sum over the threads before this one. `carry` gains the sum over all.
template <int Threads>
CUTE_DEVICE uint32_t sum_before(uint32_t value, uint32_t& carry) {
  __shared__ uint32_t warp_sums[Threads / 32];
  int const lane = lane_index(), warp = threadIdx.x / 32;
  uint32_t sum = value;
  CUTE_UNROLL
  for (int step = 1; step < 32; step *= 2) {
    uint32_t const earlier = __shfl_up_sync(kAllLanes, sum, step);
    if (lane >= step) sum += earlier;
  }
  __syncthreads();
  if (lane == 31) warp_sums[warp] = sum;
  __syncthreads();
  uint32_t const each = lane < Threads / 32 ? warp_sums[lane] : 0;
  sum += carry + __reduce_add_sync(kAllLanes, lane < warp ? each : 0);
  carry += __reduce_add_sync(kAllLanes, each);
  return sum - value;
}

// A counting sort by keys, eight buckets to an octave. Ties fall in any order, which changes no result.
template <int Threads, class Params>
CUTE_DEVICE void sort_sequences(Params const& params, QueueState& state) {
  static_assert(Threads == 256, "a thread for each bucket");
  __shared__ uint32_t slots[Threads];
  auto bucket = [&](int batch) {
    float const keys = span_of<true>(params.k_lengths, batch).length + 1;
    return Threads - 1 - (__float_as_uint(keys) - __float_as_uint(1.f) >> 20);
  };
  int const sequences = params.q_lengths.sequences;
  slots[threadIdx.x] = 0;
  __syncthreads();
  for (int batch = threadIdx.x; batch < sequences; batch += Threads) atomicAdd(&slots[bucket(batch)], 1);
  __syncthreads();
  uint32_t total = 0;
  slots[threadIdx.x] = sum_before<Threads>(slots[threadIdx.x], total);
  __syncthreads();
  for (int batch = threadIdx.x; batch < sequences; batch += Threads) {
    state.sequences[atomicAdd(&slots[bucket(batch)], 1)].batch = batch;
  }
  __syncthreads();
}

template <class Config, class Params>
CUTE_DEVICE void list_sequences(Params const& params) {
  auto& state = *static_cast<QueueState*>(params.queue);
  sort_sequences<Config::kThreads>(params, state);
  uint32_t tiles = 0;
  for (int first = 0; first < params.q_lengths.sequences; first += Config::kThreads) {
    int const rank = first + threadIdx.x;
    bool const present = rank < params.q_lengths.sequences;
    uint32_t const queries = present ? span_of<true>(params.q_lengths, state.sequences[rank].batch).length : 0;
    uint32_t const own = ceil_div(queries * params.packing.heads, uint32_t(Config::kTileRows)) * params.streams;
    uint32_t const before = sum_before<Config::kThreads>(own, tiles);
    if (present) state.sequences[rank].first_tile = before;
  }
  if (threadIdx.x == 0) state.tiles = ::min(tiles, params.most_tiles);  // only overlapping sequences have more
}

template <class Config, class Params>
CUTE_DEVICE void clear_unused_tokens(Params const& params) {
  auto const& lengths = params.q_lengths;
  Span const last = span_of<true>(lengths, lengths.sequences - 1);
  int const begin = span_of<true>(lengths, 0).start, used = ::max(last.start + last.length - begin, 0);
  uint32_t const heads = params.streams * params.packing.heads;
  for (int unused = blockIdx.x - 1; unused < lengths.tokens - used; unused += gridDim.x - 1) {
    int const token = unused < begin ? unused : unused + used;
    for (uint32_t at = threadIdx.x; at < heads * params.out_units; at += Config::kThreads) {
      uint32_t const head = at / params.out_units, unit = at % params.out_units;
      reinterpret_cast<uint4*>(row_address(params.out_rows, 0, token, head))[unit] = {};
      if (params.lse != nullptr && unit == 0) {
        static_cast<float*>(params.lse)[int64_t(head) * lengths.tokens + token] = minus_infinity();
      }
    }
  }
}

template <class Config, class Params>
CUTE_DEVICE void plan(Params const& params) {
  wait_for_previous_kernel();
  if (blockIdx.x > 0) return clear_unused_tokens<Config>(params);
  if (threadIdx.x == 0) static_cast<QueueState*>(params.queue)->claimed = 0;
  if (params.q_lengths.offsets != nullptr) list_sequences<Config>(params);
}

}  // namespace fa3
