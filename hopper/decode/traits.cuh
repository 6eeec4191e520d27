// Everything that follows from a decode variant: types and shared memory.
#pragma once

#include "csrc/cutlass_kernels/tile.cuh"
#include "hopper/split/parts.cuh"

namespace fa3 {

template <class Config>
struct DecodeTraits : ScoreTraits<Config> {
  using Query = typename Config::Query;
  using KvStorage = typename Config::Storage;

  static constexpr bool kWidens = sizeof(KvStorage) == 1, kDescaled = kWidens;
  using Element = conditional_t<kWidens, half_t, KvStorage>;  // FP8 becomes half precision in one step
  static constexpr bool kScalesQueries = kWidens && is_same_v<Query, bfloat16_t>;

  static constexpr int kRows = 16, kKeys = Config::kBlockKeys, kWarps = Config::kThreads / 32;
  static constexpr int kKeyUnits = Config::kHeadDim * sizeof(KvStorage) / 16;
  static constexpr int kValueUnits = Config::kValueDim * sizeof(KvStorage) / 16;
  static_assert(kKeys == 16 || kKeys == 32, "a lane finds one key");

  // What the pieces that are shared with the forward kernel ask.
  static constexpr bool kFp8 = false, kQuantized = false, kPacked = true, kHasFirstKey = true;
  using KeyMask = Mask<Config, false, true, kKeys>;  // a window covers causal and full attention

  using KTile = SharedTile<kKeys, round_up(16 * kKeyUnits, 64)>;
  using VTile = SharedTile<kKeys, round_up(16 * kValueUnits, 64)>;

  union WarpMemory {
    struct {
      KTile k[Config::kStages];
      VTile v[Config::kStages];
    };
    struct {
      float4 sums[kRows][Config::kValueDim / 4 + 2];  // padded against bank conflicts
      RowWeight weights[kRows];
    };
  };
  using Shared = WarpMemory[kWarps];
  static_assert(sizeof(Shared) == Config::kSharedBytes);

  // Whether a cluster shares each tile. That takes lengths which the host knows.
  template <class Params>
  static CUTE_DEVICE bool in_clusters(Params const& params) {
    return !Config::kPaged && !Config::kRagged && params.cluster_size > 1;
  }
};

}  // namespace fa3
