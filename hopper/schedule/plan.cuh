// Runs before attention that takes its tiles from a queue. Block 0 fills that; for a ragged batch, the others clear the
// tokens of no sequence.
#pragma once

#include "hopper/split/parts.cuh"
#include "hopper/split/split_plan.cuh"

namespace fa3 {

// The sum over the threads before this one. `carry` gains the sum over all.
template <int Threads>
CUTE_DEVICE uint32_t sum_before(uint32_t value, uint32_t& carry) {
  __shared__ uint32_t warp_sums[Threads / 32];
  int const lane = lane_index(), warp = threadIdx.x / 32;
  uint32_t sum = sum_through_lane(value);
  __syncthreads();
  if (lane == 31) warp_sums[warp] = sum;
  __syncthreads();
  uint32_t const each = lane < Threads / 32 ? warp_sums[lane] : 0;
  sum += carry + __reduce_add_sync(kAllLanes, lane < warp ? each : 0);
  carry += __reduce_add_sync(kAllLanes, each);
  return sum - value;
}

// A counting sort by keys, eight buckets to an octave. Ties fall in any order, which changes no result.
template <class Config, class Params>
CUTE_DEVICE void sort_sequences(Params const& params, QueueState& state) {
  constexpr int threads = Config::kThreads;
  static_assert(threads == 256, "a thread for each bucket");
  __shared__ uint32_t slots[threads];
  auto bucket = [&](int batch) {
    float const keys = Sequence::of<Config>(params, batch).keys + 1;
    return threads - 1 - (__float_as_uint(keys) - __float_as_uint(1.f) >> 20);
  };
  int const sequences = params.q_lengths.sequences;
  slots[threadIdx.x] = 0;
  __syncthreads();
  for (int batch = threadIdx.x; batch < sequences; batch += threads) atomicAdd(&slots[bucket(batch)], 1);
  __syncthreads();
  uint32_t total = 0;
  slots[threadIdx.x] = sum_before<threads>(slots[threadIdx.x], total);
  __syncthreads();
  for (int batch = threadIdx.x; batch < sequences; batch += threads) {
    state.sequences[atomicAdd(&slots[bucket(batch)], 1)].batch = batch;
  }
  __syncthreads();
}

template <class Config, class Params>
CUTE_DEVICE void list_sequences(Params const& params) {
  auto& state = *static_cast<QueueState*>(params.queue);
  sort_sequences<Config>(params, state);
  bool const may_split = params.most_parts > 1;
  uint32_t const part_keys = may_split ? choose_part_keys<Config>(params) : kUnsplit;
  uint32_t tiles = 0, slots = 0;
  for (int first = 0; first < params.q_lengths.sequences; first += Config::kThreads) {
    int const rank = first + threadIdx.x;
    bool const present = rank < params.q_lengths.sequences;
    Load const load = present ? Load::of<Config>(params, state.sequences[rank].batch) : Load{};
    uint32_t const parts = load.parts(part_keys), own = load.tiles * parts;
    uint32_t const first_tile = sum_before<Config::kThreads>(own, tiles);
    uint32_t const first_slot = may_split ? sum_before<Config::kThreads>(parts > 1 ? own : 0, slots) : 0;
    if (present) state.sequences[rank] = {state.sequences[rank].batch, first_tile, parts, first_slot};
  }
  // The host's bound on the tiles holds unless bad offsets make sequences overlap.
  if (threadIdx.x == 0) state.tiles = ::min(tiles, params.schedule.tiles + params.workspace.slots);
  for (int slot = threadIdx.x; slot < params.workspace.slots; slot += Config::kThreads) {
    workspace_of(params).record(slot).split.parts = 0;
  }
}

template <class Config, class Params>
CUTE_DEVICE void plan(Params const& params) {
  wait_for_previous_kernel();
  if (blockIdx.x > 0) return clear_unused_tokens<Config::kThreads>(params, blockIdx.x - 1, gridDim.x - 1);
  if (threadIdx.x == 0) static_cast<QueueState*>(params.queue)->claimed = 0;
  if constexpr (Config::kRagged || Config::kPaged) list_sequences<Config>(params);
}

}  // namespace fa3
