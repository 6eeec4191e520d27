// Everything that follows from a variant: types, the register split and shared memory.
#pragma once

#include "csrc/cutlass_kernels/pipeline.cuh"
#include "csrc/cutlass_kernels/quantize/rotated.cuh"
#include "csrc/cutlass_kernels/tile.cuh"
#include "hopper/mask.cuh"
#include "hopper/schedule/scheduler.cuh"
#include "hopper/softmax.cuh"

namespace fa3 {

// Up to 32 neighbouring blocks under a user's mask. Bit i stands for the block at first_key + i * kKeys.
struct BlockRun {
  int first_key;
  uint32_t visited, partial;
};

// A block's first key, with the lowest bit set if it is partly hidden.
struct BlockVisit {
  int word;

  CUTE_DEVICE int key() const { return word & ~1; }
  CUTE_DEVICE bool partial() const { return word & 1; }
};

template <class Config>
struct ForwardTraits : ScoreTraits<Config> {
  using Element = typename Config::Element;    // what the tensor cores multiply
  using KvStorage = typename Config::Storage;  // what global memory holds
  using Output = typename Config::Output;
  // The quantiser has rounded K to INT8, and the consumers round Q. Element is then the type of V and the weights
  // alone.
  using Key = conditional_t<Config::kQuantized, int8_t, Element>;
  using Query = conditional_t<Config::kQuantized, Output, Element>;

  static constexpr bool kFp8 = sizeof(Element) == 1;
  static constexpr bool kWidens = sizeof(KvStorage) < sizeof(Element);
  static constexpr bool kDescaled = kFp8 || Config::kPaged;           // a cache may have been widened before
  using Weight = conditional_t<kWidens, half_t, Element>;             // and V; FP8 becomes half precision in one step
  static constexpr bool kListed = Config::kRagged || Config::kPaged;  // only the device knows the lengths
  static constexpr bool kHasFirstKey = Config::kWindowed || Config::kSplit;
  static constexpr int kKeys = Config::kBlockKeys;
  // Where a window's blocks may start: FP8 V and pages come in runs of 16 keys, a mask and INT8 K in whole blocks.
  static constexpr int kKeyAlignment = Config::kMasked || Config::kQuantized                          ? kKeys
                                       : kFp8                                                         ? 32
                                       : Config::kPaged || Config::kDropout || Config::kBiasInSquares ? 16
                                                                                                      : 2;
  // At a window's two edges, a warpgroup multiplies only the half of the block that it sees.
  static constexpr bool kHalvesEdges = Config::kWindowed && !Config::kMasked && !kFp8 && kKeys == 128;
  static_assert(Config::kQueued == (kListed || Config::kWindowed || Config::kMasked));
  static_assert(Config::kPacked || !kListed);
  static_assert(Config::kPaged || !kWidens);
  // Whether blocks of V are converted after they have landed; with kWidens those of K are too.
  static constexpr bool kConverts = kWidens || Config::kTransposesV;
  static_assert(!Config::kTransposesV || (kFp8 && kKeys == 128 && Config::kValueDim % 128 == 0));
  // Serving has many tiles of few rows, so there a consumer multiplies nothing during a tile where it has none.
  static constexpr bool kRests = Config::kPaged;

  static constexpr int kGroups = 2;  // consumer warpgroups
  static constexpr int kGroupRows = 64;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kConsumerWarps = 4 * kGroups;
  // Beside a wgmma a warp issues about every seventh cycle, so gathering or converting takes more producers.
  static constexpr int kProducerGroups = Config::kThreads / 128 - kGroups;
  static constexpr int kConverterWarps = kConverts && kProducerGroups == 2 ? 4 : 0;
  static constexpr bool kLoadersConvert = kConverts && kProducerGroups == 1;
  static constexpr bool kIdleConsumerWidens = kLoadersConvert && kWidens;
  static constexpr bool kLoadersTranspose = kLoadersConvert && !kWidens;
  static constexpr bool kFollowsPages = Config::kPaged && !Config::kUnpaged;
  static constexpr bool kWarpsLoad = kFollowsPages || kLoadersConvert;  // K and V; or else single threads do
  static constexpr bool kManyLoaders = kProducerGroups == 2 && !kConverts;
  static constexpr int kKeyWarps = kManyLoaders ? 4 : 1, kValueWarps = kManyLoaders ? 2 : 1;
  static constexpr bool kBusyProducer = (Config::kPaged && Config::kMasked) || (Config::kQuantized && Config::kRagged);
  static constexpr int kConsumerRegisters =
      kProducerGroups == 2 || (kBusyProducer && Config::kValueDim <= 128) ? 232 : 240;
  static constexpr int kProducerRegisters = kConsumerRegisters == 232 && kProducerGroups == 1 ? 40 : 24;

  // A wgmma instruction covers 32 bytes of the inner dimension.
  static constexpr int kScoreSteps = Config::kHeadDim * sizeof(Key) / 32;
  static constexpr int kValueSteps = kKeys * sizeof(Element) / 32;
  static constexpr bool kAllQInRegisters = Config::kQRegisterSteps == kScoreSteps;
  static_assert(Config::kQRegisterSteps <= kScoreSteps);
  // Q's buffer then holds the rounded rows, and has no room for 16-bit ones.
  static constexpr bool kConsumersLoadQ = Config::kQuantized && !kAllQInRegisters;
  static_assert(!kConsumersLoadQ || Config::kQRegisterSteps == 0);
  // Whether the loader may go on to the next tile's Q after the first multiply, and not only after the last.
  static constexpr bool kFreesQEarly = kAllQInRegisters || kConsumersLoadQ;
  // A transform takes the unit in with its factor, and so the softmax then sees floats.
  static constexpr Integers kIntegers = !Config::kQuantized || ScoreTraits<Config>::kTransforms ? Integers::kNone
                                        : Config::kSeeds                                        ? Integers::kSeeded
                                                                                                : Integers::kPlain;
  static constexpr bool kSeeded = kIntegers == Integers::kSeeded;
  // BF16 weights have such a range that the lengths of Q and K mostly show them to fit, with no look at the scores.
  static constexpr bool kSkipsPeaks = kSeeded && is_same_v<Element, bfloat16_t> && !Config::kTracksMaxima;

  // With kMmaSum, eight channels of ones after V's make the tensor cores sum the weights as they were rounded.
  static constexpr int kValueColumns = Config::kValueDim + (Config::kMmaSum ? 8 : 0);
  static_assert(kFp8 || !Config::kMmaSum);

  using KeyMask = Mask<Config, Config::kCausal, Config::kWindowed, kKeys>;
  using RowSoftmax = Softmax<Element, kIntegers>;
  using Values = Accumulator<kValueColumns>;

  // Tiles are whole panels of 64 channels wide, but only the head dim is multiplied.
  using QTile = SharedTile<kGroupRows, round_up(Config::kHeadDim, 64) * (kConsumersLoadQ ? 1 : sizeof(Query))>;
  using KTile = SharedTile<kKeys, round_up(Config::kHeadDim, 64) * sizeof(Key)>;
  using VTile =
      SharedTile<kFp8 ? kValueColumns : kKeys, kFp8 ? kKeys : round_up(Config::kValueDim, 64) * sizeof(Element)>;
  // As blocks land, at the start of their stage.
  template <int Channels>
  using NarrowTile = SharedTile<kKeys, round_up(Channels, 128)>;
  using LandedK = conditional_t<kWidens, NarrowTile<Config::kHeadDim>, KTile>;
  using LandedV = conditional_t<kConverts, NarrowTile<Config::kValueDim>, VTile>;
  using OutTile = SharedTile<16, Config::kStagedColumns * sizeof(Output)>;

  using WorkRing = Ring<4>;
  using RunRing = Ring<8>;
  using QRing = Ring<1>;
  using BlockRing = Ring<Config::kStages>;

  // Eight e5m2 rows, any two of which have kSeed as their product. They come first, since compute-sanitizer takes a
  // multiply to read whole operands from there on.
  struct SeedRows {
    uint4 seed[8];
  };
  struct NoSeedRows {};

  struct Shared : conditional_t<Config::kSeeds, SeedRows, NoSeedRows> {
    QTile q[kGroups];
    KTile k[Config::kStages];
    VTile v[Config::kStages];
    OutTile out[kConsumerWarps];  // until its tile ends, an FP8 warp parks its running output here
    WorkTile work[4];
    WorkRing work_ring;
    QRing q_ring[kGroups];
    BlockRing k_ring, v_ring;
    uint32_t volatile blocks_loaded;  // of K; it paces the claims on the tile queue
    // Under a user's mask, runs go from the publisher to the loaders, and visits with each block of K.
    BlockRun runs[8];
    RunRing run_ring;
    BlockVisit visits[Config::kStages];
    FullBarrier k_landed[Config::kStages], v_landed[Config::kStages];  // from the loaders to the converters
    KeySizes key_sizes[Config::kStages];
    float shifts[2][Config::kQuantized ? kRows : 1];

    // What a row's scores lost with K's mean. A tile ends only after the next has begun.
    CUTE_DEVICE float& shift_of(WorkTile const& tile, int row) { return shifts[(&tile - work) % 2][row]; }
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);

  // Output columns that `out` has no room for leave through the part of Q's buffer that went to registers.
  static constexpr bool kStagesOutputInQ = Config::kStagedColumns < Config::kValueDim;
  static_assert(!kStagesOutputInQ || (!kAllQInRegisters && Config::kParkBlocks == 0 &&
                                      (round_up(Config::kValueDim, 64) - Config::kStagedColumns) * sizeof(Output) <=
                                          32 * Config::kQRegisterSteps));
};

// Where a consumer thread stands.
struct Seat {
  int group, warp;  // warp counts within the group
  bool releases;    // a wgmma ends for its whole group at once, so lane 0 of warp n tells block n of the cluster

  CUTE_DEVICE int row() const { return 64 * group + 16 * warp; }

  template <class Traits, class Params>
  CUTE_DEVICE RowPlace place(WorkTile const& tile, Params const& params, int warp_row) const {
    return place_in<Traits>(tile, params, row() + warp_row);
  }

  CUTE_DEVICE void release_in_cluster(EmptyBarrier& empty) const { empty.arrive(warp, releases); }
};

}  // namespace fa3
