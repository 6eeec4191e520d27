// Everything that follows from a variant of the forward kernel for large heads. A tile is 64 rows.
#pragma once

#include "hopper/forward/traits.cuh"
#include "hopper/panels/stream.cuh"

namespace fa3 {

template <class Config>
struct PanelTraits : ScoreTraits<Config> {
  using Element = typename Config::Element;
  using KvStorage = typename Config::Storage;
  static constexpr bool kWidens = sizeof(KvStorage) == 1;

  // A block is K's panels and then V's, unless V is the first of K's.
  static constexpr int kKeyPanels = Config::kHeadDim / 64, kValuePanels = Config::kValueDim / 64;
  static constexpr int kBlockPanels = kKeyPanels + (Config::kSharesV ? 0 : kValuePanels);
  static_assert(kValuePanels % 2 == 0 && kValuePanels <= kBlockPanels);
  // Q's first panels go through the ring to registers, and the others are resident.
  static constexpr int kHeldPanels = Config::kHeldPanels, kResidentPanels = kKeyPanels - kHeldPanels;
  static constexpr int kLoaders = 3, kSlots = (kAllPanels - kResidentPanels) / kLoaders * kLoaders;

  // What the pieces that are shared with the forward kernel ask.
  static constexpr int kRows = 64, kGroupRows = 64, kKeys = 64, kKeyAlignment = 64, kValueSteps = 4;
  static constexpr int kEarlyKeys = 0, kDeferredKeys = 0, kEmulatedEighths = 0;
  static constexpr bool kFp8 = false, kQuantized = false, kMmaSum = false, kFastSoftmax = false, kDescaled = true;
  static constexpr bool kListed = Config::kRagged || Config::kPaged, kHasFirstKey = true;
  using Weight = Element;
  using KeyMask = Mask<Config, Config::kCausal, Config::kWindowed, kKeys>;
  using RowSoftmax = Softmax<Element>;
  using WorkRing = Ring<4>;
  using RunRing = Ring<8>;

  using Memory = PanelMemory<kSlots>;
  struct Shared : Memory {
    WorkTile work[4];
    WorkRing work_ring;
    uint32_t volatile blocks_loaded;
    BlockRun runs[8];
    RunRing run_ring;
    BlockVisit visits[kSlots];  // by the slot of a block's first panel
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);
};

// In a sparse call each query has a list of the cache's slots. Returns an entry, or -1 for padding.
template <class Params>
CUTE_DEVICE int listed_slot(Params const& params, WorkTile const& tile, int key) {
  int const* list = static_cast<int const*>(params.pages.table) + tile.batch * params.pages.row_stride;
  int const slot = key < tile.sequence.keys ? list[key] : -1;
  return slot >= 0 && quotient(slot, params.pages) < params.pages.count ? slot : -1;
}

}  // namespace fa3
