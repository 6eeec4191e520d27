// FP8 panels are widened in place, by the front and the back between their multiplies.
#pragma once

#include "csrc/cutlass_kernels/scaled_rows.cuh"
#include "hopper/forward/converter.cuh"
#include "hopper/panels/traits.cuh"

namespace fa3 {

template <class Traits>
struct Widener {
  typename Traits::Shared& shared;
  uint32_t parity = 0;

  // The halves of the back take turns at a block's panels. At a tile's first they wait for the front. That keeps them
  // within a ring's length of it, as a barrier's phase requires.
  CUTE_DEVICE void begin_keys(Slot first, int group, bool opens_tile = false) {
    CUTE_NO_UNROLL
    for (int nth = group; nth < kBackPanels; nth += 2) widen(Memory::ahead(first, nth));
    tma_store_fence();
    opens_tile ? KeysWidened::wait(parity) : KeysWidened::arrive(parity);
    parity ^= 1;
  }

  // The front has the odd one out.
  CUTE_DEVICE void finish_keys(Slot first) {
    if constexpr (kBackPanels < Traits::kKeyPanels) {
      Slot const last = Memory::ahead(first, kBackPanels);
      Traits::kScaledRows ? shared.wait(last) : widen(last);  // a scaled row's rotary channels have 16 bits already
    }
    tma_store_fence();
    KeysWidened::wait(parity);
    parity ^= 1;
  }

  // Each half of the back widens what it multiplies. Its warps meet when they wait for the factors.
  CUTE_DEVICE void widen_values(Slot first, int panels) const {
    CUTE_NO_UNROLL
    for (int nth = 0; nth < panels; ++nth) widen(Memory::ahead(first, nth));
    tma_store_fence();
  }

 private:
  using Element = typename Traits::Element;
  using Memory = typename Traits::Memory;
  static constexpr int kBackPanels = Traits::kKeyPanels / 2 * 2;
  static_assert(!Traits::kScaledRows || 64 * kBackPanels == ScaledRow::kLatent);
  static_assert(!Traits::kSharesV || 2 * Traits::kBlockPanels <= Traits::kSlots);

  CUTE_DEVICE void widen(Slot slot) const { shared.wait(slot), widen(shared.panels[slot.index]); }

  // A thread has one unit in each half of the rows.
  static CUTE_DEVICE void widen(Panel& panel) {
    constexpr int half_bytes = sizeof(Panel) / 2;
    int const row = threadIdx.x % 128 / 4;
    uint32_t const low = panel.address(row, threadIdx.x % 4 * 2, 0, 0), high = low ^ 16;
    uint4 narrow[2];
    float scales[2] = {};
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      narrow[half] = in_shared<uint4>(low + half * half_bytes);
      if (Traits::kScaledRows) scales[half] = in_shared<float>(panel.address(row, 1, 32 * half, 0));
    }
    if (Traits::kScaledRows) __syncwarp();
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t const scale = pack_pair<Element>(scales[half], scales[half]);
      auto wide = [&](uint32_t first, uint32_t second) {
        auto scaled = [&](uint32_t pair) { return Traits::kScaledRows ? fma_pairs<Element>(pair, scale, 0) : pair; };
        uint2 const a = widen_word<Element, typename Traits::KvStorage>(first);
        uint2 const b = widen_word<Element, typename Traits::KvStorage>(second);
        return uint4{scaled(a.x), scaled(a.y), scaled(b.x), scaled(b.y)};
      };
      in_shared<uint4>(low + half * half_bytes) = wide(narrow[half].x, narrow[half].y);
      in_shared<uint4>(high + half * half_bytes) = wide(narrow[half].z, narrow[half].w);
    }
  }
};

}  // namespace fa3
