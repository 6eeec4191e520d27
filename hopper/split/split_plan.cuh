// Chooses how many parts to split each sequence's tiles into, when their lengths are known only on the device.
//
// All parts get about the same number of keys. Each lane tries one such number, and the one that would end first wins.
// `choose_parts` in python/fa3/_attention/kernels/split.py does the same for a dense batch.
#pragma once

#include "hopper/schedule/tile_queue.cuh"

namespace fa3 {

// The tiles of one sequence, and how many keys they visit.
struct Load {
  uint32_t tiles, most_keys;
  float mean_keys;

  template <class Config, class Params>
  static CUTE_DEVICE Load of(Params const& params, int batch) {
    Sequence const sequence = Sequence::of<Config>(params, batch);
    if (sequence.queries <= params.decode_queries) return {};
    uint32_t const row_tiles = ceil_div(sequence.queries * params.packing.heads, uint32_t(Config::kTileRows));
    uint32_t const keys = most_keys_seen(params, sequence.keys, Config::kTileRows);
    return {row_tiles * params.streams, keys, fminf(keys, sequence.keys - mean_keys_ahead(params, sequence))};
  }

  CUTE_DEVICE uint32_t parts(uint32_t part_keys) const { return ::max(ceil_div(most_keys, part_keys), 1u); }

  // For batch invariance: the parts that would end first if the sequence had the GPU to itself.
  template <class Config, class Params>
  CUTE_DEVICE uint32_t fixed_parts(Params const& params) const {
    auto time = [&](uint32_t parts) {
      float const waves = ceil_div(tiles * parts, params.schedule.workers), cost = Config::kFixedPartCost;
      return fmaxf(float(most_keys) / parts + cost, waves * (mean_keys / parts + cost));
    };
    uint32_t const most = tiles < 2 * params.schedule.workers ? most_keys / Config::kShortestFixedPart : 1;
    uint32_t best = 1;
    for (uint32_t parts = 2; parts <= ::min(most, params.most_parts); ++parts) {
      if (time(parts) < 0.93f * time(best)) best = parts;
    }
    return best;
  }
};

// The whole warp takes part.
template <class Config, class Params>
CUTE_DEVICE float keys_for_each_worker(Params const& params) {
  float keys = 0.f;
  for (int batch = lane_index(); batch < params.q_lengths.sequences; batch += 32) {
    Load const load = Load::of<Config>(params, batch);
    keys += load.tiles * load.mean_keys;
  }
  return sum_over_warp(keys) / params.schedule.workers;
}

constexpr uint32_t kUnsplit = 1 << 30;

// The most keys that a part may have. All threads take part.
template <class Config, class Params>
CUTE_DEVICE uint32_t choose_part_keys(Params const& params) {
  constexpr int warps = Config::kThreads / 32;
  __shared__ uint32_t longest[warps];
  __shared__ float3 tallies[warps][32];
  int const lane = lane_index(), warp = threadIdx.x / 32, sequences = params.q_lengths.sequences;

  uint32_t most_keys = 1;
  for (int batch = threadIdx.x; batch < sequences; batch += Config::kThreads) {
    most_keys = ::max(most_keys, Load::of<Config>(params, batch).most_keys);
  }
  longest[warp] = __reduce_max_sync(kAllLanes, most_keys);
  __syncthreads();
  most_keys = __reduce_max_sync(kAllLanes, longest[lane % warps]);

  // Of the longest sequence: 1 to 8, and then six steps to an octave.
  uint32_t const parts = lane < 8 ? lane + 1 : __float2int_rn(8.f * exp2f((lane - 7) / 6.f));
  uint32_t const part_keys = ceil_div(most_keys, parts);
  float pieces = 0.f, slots = 0.f, keys = 0.f;
  for (int batch = warp; batch < sequences; batch += warps) {
    Load const load = Load::of<Config>(params, batch);
    float const own = float(load.tiles) * load.parts(part_keys);
    pieces += own;
    slots += load.most_keys > part_keys ? own : 0.f;
    keys += load.tiles * load.mean_keys;
  }
  tallies[warp][lane] = {pieces, slots, keys};
  __syncthreads();
  pieces = slots = keys = 0.f;
  for (auto const& tally : tallies) pieces += tally[lane].x, slots += tally[lane].y, keys += tally[lane].z;

  float const waves = ceilf(pieces / params.schedule.workers - 1e-3f);
  float const time = fmaxf(part_keys + Config::kTileCost, waves * (keys / fmaxf(pieces, 1.f) + Config::kTileCost)) +
                     (lane > 0 ? Config::kSplitCost * fmaxf(slots / params.schedule.workers, 1.f) : 0.f);
  bool const allowed = parts <= params.most_parts && slots <= params.workspace.slots;
  uint32_t const best = __reduce_min_sync(kAllLanes, allowed ? (__float_as_uint(time) & ~31u) | lane : ~0u) % 32;
  return __shfl_sync(kAllLanes, part_keys, best);
}

}  // namespace fa3
