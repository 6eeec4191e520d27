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

// A worker folds a tile's fixed parts more cheaply than the merge does. So they are shared out only if the tile would
// otherwise end well after the workers do on average.
template <class Config, class Params>
class LateTiles {
 public:
  CUTE_DEVICE LateTiles(Params const& params)
      : workers(params.schedule.workers), mean_end(Config::kInvariant ? keys_for_each_worker<Config>(params) : 0.f) {}

  // All threads take part, with the sequences in the queue's order.
  CUTE_DEVICE bool has(Load load) {
    constexpr float unit = 64.f;  // keys
    uint32_t const last_tile = sum_before<Config::kThreads>(load.tiles, tiles) + load.tiles - 1;
    float const own = load.tiles * load.mean_keys, before = unit * sum_before<Config::kThreads>(own / unit, units);
    float const wave_start = (before + own - (last_tile % workers + 1) * load.mean_keys) / workers;
    return wave_start + load.most_keys > 1.2f * mean_end;
  }

 private:
  uint32_t workers, tiles = 0, units = 0;
  float mean_end;
};

template <class Config, class Params>
CUTE_DEVICE void list_sequences(Params const& params) {
  auto& state = *static_cast<QueueState*>(params.queue);
  __shared__ uint32_t first_whole_tile;
  if (threadIdx.x == 0) first_whole_tile = ~0u;
  sort_sequences<Config>(params, state);
  bool const may_split = params.most_parts > 1;
  uint32_t const part_keys = may_split && !Config::kInvariant ? choose_part_keys<Config>(params) : kUnsplit;
  LateTiles<Config, Params> late(params);
  uint32_t tiles = 0, slots = 0;
  for (int first = 0; first < params.q_lengths.sequences; first += Config::kThreads) {
    int const rank = first + threadIdx.x;
    bool const present = rank < params.q_lengths.sequences;
    Load const load = present ? Load::of<Config>(params, state.sequences[rank].batch) : Load{};
    uint32_t const parts = Config::kInvariant ? load.fixed_parts<Config>(params) : load.parts(part_keys);
    bool const shared = (!Config::kInvariant || late.has(load)) && parts > 1;
    uint32_t const own_slots = shared ? load.tiles * parts : 0;
    int const first_slot = may_split ? sum_before<Config::kThreads>(own_slots, slots) : 0;
    bool const folds = Config::kInvariant && parts > 1 && (!shared || first_slot + own_slots > params.workspace.slots);
    uint32_t const first_tile = sum_before<Config::kThreads>(load.tiles * (folds ? 1 : parts), tiles);
    if (present) state.sequences[rank] = {state.sequences[rank].batch, first_tile, parts, folds ? -1 : first_slot};
    if (Config::kInvariant && load.tiles > 0 && (folds || parts == 1)) atomicMin(&first_whole_tile, first_tile);
  }
  if (Config::kInvariant) __syncthreads();
  // The host's bound on the tiles holds unless bad offsets make sequences overlap.
  if (threadIdx.x == 0) state.tiles = ::min(tiles, params.schedule.tiles + params.workspace.slots);
  if (Config::kInvariant && threadIdx.x == 0) state.start = ::min(first_whole_tile, state.tiles);
  for (int slot = threadIdx.x; slot < params.workspace.slots; slot += Config::kThreads) {
    workspace_of(params).record(slot).split.parts = 0;
  }
}

template <class Config, class Params>
CUTE_DEVICE void plan(Params const& params) {
  wait_for_previous_kernel();
  if (blockIdx.x > 0) {
    if constexpr (Config::kRagged)
      clear_unused_tokens<Config::kThreads, !Config::kPaged>(params, blockIdx.x - 1, gridDim.x - 1);
    return;
  }
  if (threadIdx.x == 0) static_cast<QueueState*>(params.queue)->claimed = 0;
  if constexpr (Config::kRagged || Config::kPaged) list_sequences<Config>(params);
}

}  // namespace fa3
