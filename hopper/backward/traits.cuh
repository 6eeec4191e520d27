// Everything that follows from a backward variant: how the two consumers divide a tile, and shared memory.
#pragma once

#include "hopper/backward/layout.cuh"
#include "hopper/mask.cuh"

namespace fa3 {

CUTE_DEVICE void arrive_as_warp(EmptyBarrier& barrier) {
  if (elect_one_sync()) barrier.arrive();
}

struct KeyPlace {
  int batch, kv_head, key;
  Sequence sequence;
};

// One block of one head's queries, met by a tile of keys. The producer works it out, and the consumers follow.
struct Visit {
  int batch, head, kv_head, query, key;
  Sequence sequence;
  uint32_t block;  // in the scratch memory
  uint32_t turn;   // how many tiles must be past that block first, if the order is fixed
  struct alignas(2) Flags {
    uint8_t last, partial;
  } flags;
  bool first;      // the first visit of its tile; `flags.last` marks the last
  bool ends_work;  // a marker that stops the consumers, not a real visit
};

template <class Config>
struct BackwardTraits : Config {
  static constexpr int kDim = Config::kDim, kQueries = Config::kBlockQueries;  // kDim covers both head dims

  // Each consumer has 64 keys. But where dK and dV would not fit its registers, both have the same keys, repeat each
  // other's scores, and divide the channels.
  static constexpr bool kSharesKeys = kDim > 128;
  static constexpr int kKeys = kSharesKeys ? 64 : 128, kOwnChannels = kSharesKeys ? kDim / 2 : kDim;

  // With keys of their own, dQ needs the score gradients of both. It trails by one visit, so that neither waits for the
  // other. At head dim 64 each has half its rows, and at 128 they take turns at all of it.
  static constexpr bool kAlternates = kDim == 128;
  static constexpr int kLag = kSharesKeys ? 0 : 1;

  static constexpr bool kFp8 = false, kHasScoreMod = !is_same_v<typename Config::ScoreMod, void>;
  static constexpr bool kTransforms = Config::kSoftcap || kHasScoreMod;

  // The producer spills, which costs less than a consumer that does.
  static constexpr int kConsumerRegisters = 240;
  static constexpr int kProducerRegisters = 504 - 2 * kConsumerRegisters;

  // How many steps of 16 channels of K stay in registers for a whole tile.
  static constexpr int kHeldSteps =
      cute::min(kAlternates && !kTransforms && !Config::kMasked ? 2 : 0, Config::kHeadDim / 16);

  // Whether the registers have room for a visit's LSEs, and then its deltas, before they are needed.
  static constexpr bool kHoldsStats = kQueries == 64 || (!kTransforms && !Config::kMasked);

  using QueryMask = Mask<Config, false, true, kQueries>;  // used transposed

  using KeyTile = SharedTile<kKeys, 2 * kDim>;
  using QueryTile = SharedTile<kQueries, 2 * kDim>;
  using GradientTile = SharedTile<kKeys, 2 * kQueries>;
  using StageRing = Ring<Config::kStages>;
  using LaggedRing = Ring<1 + kLag>;

  struct Shared {
    KeyTile k[1 + kLag], v;
    QueryTile q[Config::kStages], dout[Config::kStages];
    GradientTile ds[2];  // taken in turn; or with kSharesKeys, one for each consumer
    conditional_t<kSharesKeys, char[16], DqSlice[8]> dq;
    alignas(16) QueryStats<kQueries> stats[Config::kStages];
    Visit visits[8];  // they outlive their stages
    KeyPlace place;
    StageRing stage_ring;
    LaggedRing k_ring, ds_ring[2 - kLag];
    Ring<1> v_ring;
    Ring<2> dq_ring;
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);
};

}  // namespace fa3
