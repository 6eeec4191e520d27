// Everything that follows from a decode variant: types and shared memory.
#pragma once

#include "csrc/cutlass_kernels/pipeline.cuh"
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

  // A block of threads is one or more workers. A worker's crews take turns at a tile's blocks of keys, and each warp of
  // a crew has 16 of the rows. Large heads do not fit one warp's registers, so kSlices warps then share those rows.
  static constexpr int kCrewWarps = Config::kCrewWarps, kCrews = Config::kCrews,
                       kWorkerThreads = 32 * kCrewWarps * kCrews;
  static constexpr int kWorkers = Config::kThreads / kWorkerThreads;
  static constexpr int kRows = 16 * kCrewWarps / Config::kSlices, kKeys = Config::kBlockKeys;
  static constexpr int kKeyUnits = round_up(Config::kHeadDim * int(sizeof(KvStorage)), 64) / 16;
  static constexpr int kValueUnits = round_up(Config::kValueDim * int(sizeof(KvStorage)), 64) / 16;

  // A load from the page table takes as long as all blocks that are on their way. A ring of large 16-bit rows turns too
  // fast for that, so there a block's copies bring the pages of a later one.
  static constexpr bool kCopiesPages = Config::kSlices > 1 && Config::kPaged && !kWidens;

  // What the pieces that are shared with the forward kernel ask.
  static constexpr bool kFp8 = false, kQuantized = false, kPacked = true, kHasFirstKey = true;
  using KeyMask = Mask<Config, false, true, kKeys>;  // a window covers causal and full attention

  using KTile = SharedTile<kKeys, 16 * kKeyUnits>;
  using VTile = conditional_t<Config::kSharesV, KTile, SharedTile<kKeys, 16 * kValueUnits>>;

  struct BlocksApart {
    KTile k[Config::kStages];
    VTile v[Config::kStages];
  };
  struct BlocksShared {  // V is the first channels of K
    union {
      KTile k[Config::kStages], v[Config::kStages];
    };
  };
  using Blocks = conditional_t<Config::kSharesV, BlocksShared, BlocksApart>;
  struct SlicedBlocks : Blocks {
    float4 partial_scores[kCrewWarps][kKeys / 8][32];
    int pages[4][kKeys];  // by stage: of the block that loads while that stage is multiplied
    static_assert(Config::kStages <= 4);
  };

  union CrewMemory {
    conditional_t<(Config::kSlices > 1), SlicedBlocks, Blocks> blocks;
    struct {
      float4 sums[kRows][Config::kValueDim / 4 + 2];  // padded against bank conflicts
      RowWeight weights[kRows];
    };
  };
  static_assert(kCrews > 1 || (Config::kPaged && !Config::kInvariant), "other tiles are finished in shared memory");
  using Shared = CrewMemory[kCrews];  // of a worker
  static_assert(kWorkers * sizeof(Shared) == Config::kSharedBytes);

  static CUTE_DEVICE uint32_t worker_in_block() { return kWorkers > 1 ? threadIdx.x / kWorkerThreads : 0; }
  static CUTE_DEVICE uint32_t thread_in_worker() { return threadIdx.x - worker_in_block() * kWorkerThreads; }

  static CUTE_DEVICE void sync_crew() { sync<8, 32 * kCrewWarps>(); }
  static CUTE_DEVICE void sync_worker() { sync<1, kWorkerThreads>(); }

  // Whether a cluster shares each tile. That takes lengths which the host knows.
  template <class Params>
  static CUTE_DEVICE bool in_clusters(Params const& params) {
    return !Config::kPaged && !Config::kRagged && params.cluster_size > 1;
  }

 private:
  template <int FirstBarrier, int Threads>
  static CUTE_DEVICE void sync() {
    if (Threads == 32) return __syncwarp();
    if (Threads == Config::kThreads) return __syncthreads();
    NamedBarriers<FirstBarrier, Threads>::wait(threadIdx.x / Threads);
  }
};

}  // namespace fa3
