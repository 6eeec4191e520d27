// Everything that follows from a variant: types, the register split and shared memory.
#pragma once

#include "csrc/cutlass_kernels/pipeline.cuh"
#include "csrc/cutlass_kernels/tile.cuh"
#include "hopper/mask.cuh"
#include "hopper/scheduler.cuh"
#include "hopper/softmax.cuh"

namespace fa3 {

template <class Config>
struct ForwardTraits : Config {
  using Element = typename Config::Element;  // what the tensor cores multiply
  using KvStorage = Element;                 // what global memory holds
  using Output = typename Config::Output;

  static constexpr bool kFp8 = sizeof(Element) == 1;
  static constexpr int kDim = Config::kHeadDim;
  static constexpr int kKeys = Config::kBlockKeys;

  static constexpr int kGroups = 2;  // consumer warpgroups
  static constexpr int kGroupRows = 64;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kConsumerWarps = 4 * kGroups;
  static constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;
  static_assert(Config::kThreads == 128 * (kGroups + 1));

  // A wgmma instruction covers 32 bytes of the inner dimension.
  static constexpr int kScoreSteps = kDim * sizeof(Element) / 32;
  static constexpr int kValueSteps = kKeys * sizeof(Element) / 32;
  static constexpr bool kAllQInRegisters = Config::kQRegisterSteps == kScoreSteps;
  static_assert(Config::kQRegisterSteps <= kScoreSteps);

  // With kMmaSum, eight channels of ones after V's make the tensor cores sum the weights as they were rounded.
  static constexpr int kValueColumns = kDim + (Config::kMmaSum ? 8 : 0);
  static_assert(kFp8 || !Config::kMmaSum);

  using KeyMask = Mask<Config::kCausal, kKeys>;
  using RowSoftmax = Softmax<Element>;
  using Values = Accumulator<kValueColumns>;

  using QTile = SharedTile<kGroupRows, kDim * sizeof(Element)>;
  using KTile = SharedTile<kKeys, kDim * sizeof(Element)>;
  using VTile = conditional_t<kFp8, SharedTile<kValueColumns, kFp8 ? kKeys : 64>, KTile>;
  using OutTile = SharedTile<16, Config::kStagedColumns * sizeof(Output)>;

  using WorkRing = Ring<4>;
  using QRing = Ring<1>;
  using BlockRing = Ring<Config::kStages>;

  struct Shared {
    QTile q[kGroups];
    KTile k[Config::kStages];
    VTile v[Config::kStages];
    OutTile out[kConsumerWarps];  // until its tile ends, an FP8 warp parks its running output here
    WorkTile work[4];
    WorkRing work_ring;
    QRing q_ring[kGroups];
    BlockRing k_ring, v_ring;
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes);

  // Output columns that `out` has no room for leave through the part of Q's buffer that went to registers.
  static constexpr bool kStagesOutputInQ = Config::kStagedColumns < kDim;
  static_assert(!kStagesOutputInQ ||
                (!kAllQInRegisters && Config::kParkBlocks == 0 &&
                 (kDim - Config::kStagedColumns) * sizeof(Output) <= 32 * Config::kQRegisterSteps));
};

// Where a consumer thread stands.
struct Seat {
  int group, warp;  // warp counts within the group
  bool releases;    // a wgmma ends for its whole group at once, so lane 0 of warp n tells block n of the cluster

  CUTE_DEVICE int row() const { return 64 * group + 16 * warp; }
  CUTE_DEVICE void release_in_cluster(EmptyBarrier& empty) const { empty.arrive(warp, releases); }
};

}  // namespace fa3
