// Everything that follows from a backward variant: how the two consumers divide a tile, and shared memory.
#pragma once

#include "hopper/backward/scratch.cuh"
#include "hopper/mask.cuh"
#include "hopper/score.cuh"

namespace fa3 {

CUTE_DEVICE void arrive_as_warp(EmptyBarrier& barrier) {
  if (elect_one_sync()) barrier.arrive();
}

// Loads a sequence's tokens of one head, from `first` on.
template <class Element, int Rows, bool Ragged, class Tile>
CUTE_DEVICE void load_tokens(TensorMap const& map, int batch, RowPlace first, Span sequence, Tile& to,
                             FullBarrier& full, CacheHint hint) {
  if constexpr (Ragged) {
    RaggedOrigin const from{sequence.start + sequence.length, first.head,
                            kRaggedExtent - sequence.length + first.token};
    load_tile<Element, Rows>(map, from, to, full, hint);
  } else {
    load_tile<Element, Rows>(map, TileOrigin{batch, first.head, first.token}, to, full, hint);
  }
}

// A stream's blocks of queries are numbered by position and then by head. A part visits every `count`-th of them.
struct Part {
  uint16_t index, count;
  uint32_t slot;  // of its sums. A tile's parts share one, unless the order of additions is fixed.

  CUTE_DEVICE bool divided() const { return count > 1; }
};

struct KeyPlace {
  int batch, kv_head, key;
  Sequence sequence;
  Part part;
};

// One block of one head's queries, met by a tile of keys. The producer works it out, and the others follow.
struct Visit : KeyPlace {
  int head, query;
  uint32_t block;  // in the scratch memory
  struct alignas(2) Flags {
    uint8_t last, partial;
  } flags;
  bool first;      // the first visit of its tile; `flags.last` marks the last
  bool ends_work;  // a marker that stops the consumers and the senders, not a real visit
};

// Up to head dim 128 the kernel is narrow: each consumer has 64 of a tile's keys, with their dK and dV. Above that
// those would not fit its registers, so in the wide kernel one consumer has all of dV and the other all of dK.
template <class Config>
struct BackwardTraits : ScoreTraits<Config> {
  static constexpr int kQueries = Config::kBlockQueries, kKeys = Config::kTileKeys;
  static constexpr int kPanels = Scratch<Config, int>::kPanels;

  // In the narrow kernel dQ trails by one visit, so that neither consumer waits for the other's score gradients. In a
  // block of 128 queries each has half its rows, and at 64 they take turns at all of it.
  static constexpr bool kAlternates = !Config::kWide && kQueries == 64;

  static constexpr bool kFp8 = false;

  // The producer spills, which costs less than a consumer that does.
  static constexpr int kConsumerRegisters = 240;
  static constexpr int kProducerRegisters = 504 - 2 * kConsumerRegisters;
  // In the wide kernel, what the consumer with dK takes from the other if V has fewer channels.
  static constexpr int kLentRegisters = Config::kPaddedValueDim < Config::kPaddedHeadDim ? 16 : 0;

  using QueryMask = Mask<Config, false, true, kQueries>;  // used transposed

  using KTile = SharedTile<kKeys, 2 * Config::kPaddedHeadDim>;
  using VTile = SharedTile<kKeys, 2 * Config::kPaddedValueDim>;
  using QTile = SharedTile<kQueries, 2 * Config::kPaddedHeadDim>;
  using DoutTile = SharedTile<kQueries, 2 * Config::kPaddedValueDim>;
  using ScoreTile = SharedTile<kKeys, 2 * kQueries>;  // of weights or of score gradients

  using StageRing = Ring<Config::kQStages>;  // of Q and the stats, and in the narrow kernel of dO
  using DoutRing = Ring<Config::kDoutStages>;
  using KeyRing = Ring<Config::kWide ? 1 : 2>;  // of K, and of the score gradients: what dQ reads

  static constexpr int kVisits = 8;  // they outlive their stages

  struct Shared {
    KTile k[Config::kWide ? 1 : 2];
    VTile v;
    QTile q[Config::kQStages];
    DoutTile dout[Config::kDoutStages];
    // In the wide kernel the second holds the weights. Without it they share a buffer with dQ.
    ScoreTile ds[1 + Config::kDqTrails];
    alignas(1024) float dq[Config::kWide ? 2 : 1][kQueries * Scratch<Config, int>::kPanelChannels];
    QueryStats<kQueries> stats[Config::kQStages];
    Visit visits[kVisits];
    KeyPlace place;
    uint32_t own_claims;  // stands in for the counter of claimed tiles if there is one wave
    EmptyBarrier published[kVisits];
    StageRing stage_ring;
    DoutRing dout_ring;
    KeyRing k_ring, ds_ring;
    Ring<1> v_ring;
    FullBarrier has_weights;
    Ring<2 * kPanels> dq_ring;
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);
};

}  // namespace fa3
