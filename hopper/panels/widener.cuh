// A warpgroup of the back widens FP8 panels in place, between its own multiplies. It has every second slot of the ring,
// and so sees all of that one's phases.
#pragma once

#include "csrc/cutlass_kernels/scaled_rows.cuh"
#include "hopper/forward/converter.cuh"
#include "hopper/panels/traits.cuh"

namespace fa3 {

template <class Traits>
class Widener {
 public:
  CUTE_DEVICE Widener(typename Traits::Shared& shared, int group)
      : shared(shared), group(group), at{uint32_t(group)}, next(group) {}

  // Of a tile, up to its first block's kAhead-th panel.
  CUTE_DEVICE void open_tile() { widen(-Traits::kHeldPanels, kAhead); }

  // The rest of a block. A few panels of the next one fill the time that the front's softmax takes.
  CUTE_DEVICE void finish_block(bool has_next) {
    widen(kAhead, has_next ? Traits::kBlockPanels + kAhead : Traits::kBlockPanels);
  }

 private:
  using Element = typename Traits::Element;
  // The panels of the next block that are widened before this one is multiplied.
  static constexpr int kAhead = Traits::kSharesV ? cute::min(6, Traits::kBlockPanels - 1) : 0;

  // Panels are counted from a block's first. Those of Q come before it, and have 16 bits already.
  CUTE_DEVICE void widen(int begin, int end) {
    CUTE_NO_UNROLL
    for (next += begin; next < end;) {
      shared.landed[at.index].wait(at.phase);
      bool const is_rotary = Traits::kScaledRows && 64 * next == ScaledRow::kLatent;
      if (next >= 0 && !is_rotary) widen(shared.panels[at.index]);
      publish_as_warp(shared.full[at.index]);
      __syncwarp();
      bool const wraps = at.index + 2 >= Traits::kSlots;
      next += wraps ? Traits::kSlots - at.index + group : 2;
      at = {wraps ? group : at.index + 2, at.phase ^ wraps};
    }
    next -= end;
  }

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

  typename Traits::Shared& shared;
  uint32_t group;
  Slot at;
  int next;  // how many panels ahead that slot lies
};

}  // namespace fa3
