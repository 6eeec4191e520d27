// A warp copies panels whose rows lie anywhere, and widens those of FP8 in place once they have landed.
#pragma once

#include "csrc/cutlass_kernels/gather.cuh"
#include "csrc/cutlass_kernels/scaled_rows.cuh"
#include "hopper/forward/converter.cuh"
#include "hopper/panels/traits.cuh"

namespace fa3 {

// Lane n has rows n and n + 32. A null one becomes zeros.
struct GatheredRows {
  char const* own[2];
  uint32_t present;  // of the rows that this lane copies: bit n for row 8 n + lane / 4

  CUTE_DEVICE GatheredRows(char const* first, char const* second) : own{first, second} {
    auto every_eighth = [](char const* row) {
      return (__ballot_sync(kAllLanes, row != nullptr) >> lane_index() / 4 & 0x01010101) * 0x01020408 >> 24;
    };
    present = every_eighth(first) | every_eighth(second) << 4;
  }
};

template <class Traits>
class Gatherer {
 public:
  CUTE_DEVICE Gatherer(typename Traits::Shared& shared) : shared(shared) {}

  // Publishes earlier panels while it waits, since the slot may be free only after them.
  CUTE_DEVICE FullBarrier& acquire(Slot slot) {
    while (count == kMostPending || (count > 0 && any_lane(!shared.is_free(slot)))) finish_oldest();
    return shared.acquire(slot);
  }

  CUTE_DEVICE void finish_all() {
    while (count > 0) finish_oldest();
  }

  // Of 16 bits. The rows have `units` of 16 bytes from `offset` on.
  CUTE_DEVICE void copy(GatheredRows const& rows, int offset, int units, Slot slot) {
    int const unit = lane_index() % 4;
    uint32_t const lower = unit < units ? rows.present : 0, upper = unit + 4 < units ? rows.present : 0;
    uint32_t const to = address(slot, unit);
    for_each_row(rows, [&](int pass, char const* row) {
      char const* from = row + uint32_t(offset + 16 * unit);
      copy_unit_async(to + 1024 * pass, from, lower >> pass & 1);
      copy_unit_async((to ^ 64) + 1024 * pass, from + 64, upper >> pass & 1);
    });
    push(slot.index);
  }

  // Of FP8. Each unit lands where its first half will lie, and its scale where the second will. So a lane widens what
  // it has copied itself.
  CUTE_DEVICE void copy_narrow(GatheredRows const& rows, int panel, int row_units, Slot slot) {
    uint32_t const unit = 4 * panel + lane_index() % 4, present = unit < row_units ? rows.present : 0;
    uint32_t const to = address(slot, unit % 4 * 2);
    for_each_row(rows, [&](int pass, char const* row) {
      copy_unit_async(to + 1024 * pass, row + 16 * unit, present >> pass & 1);
      if (Traits::kScaledRows)
        copy_word_async((to ^ 16) + 1024 * pass, row + uint32_t(ScaledRow::scale_offset(64 * panel)),
                        present >> pass & 1);
    });
    push(slot.index | kNarrow);
  }

 private:
  static constexpr uint32_t kMostPending = 3, kNarrow = 0x80;

  // Four lanes share a row, so a pass has eight rows, which are 1024 bytes.
  CUTE_DEVICE uint32_t address(Slot slot, int unit) const {
    return shared.panels[slot.index].address(lane_index() / 4, unit, 0, 0);
  }

  template <class Copy>
  static CUTE_DEVICE void for_each_row(GatheredRows const& rows, Copy copy) {
    int const row = lane_index() / 4;
    CUTE_UNROLL
    for (int pass = 0; pass < 8; ++pass) {
      uint64_t const from = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(rows.own[pass / 4]), pass % 4 * 8 + row);
      copy(pass, reinterpret_cast<char const*>(from));
    }
  }

  CUTE_DEVICE void push(uint32_t entry) {
    commit_copies();
    pending = pending << 8 | entry, ++count;
  }

  CUTE_DEVICE void finish_oldest() {
    --count;
    count == 2 ? wait_for_copies<2>() : count == 1 ? wait_for_copies<1>() : wait_for_copies<0>();
    uint32_t const entry = pending >> 8 * count, index = entry % kNarrow;
    if constexpr (Traits::kWidens) {
      if (entry & kNarrow) widen(shared.panels[index]);
    }
    publish_as_warp(shared.full[index]);
    __syncwarp();
  }

  static CUTE_DEVICE void widen(Panel& panel) {
    using Element = typename Traits::Element;
    int const lane = lane_index();
    uint32_t const low = panel.address(lane / 4, lane % 4 * 2, 0, 0), high = low ^ 16;
    uint4 next = in_shared<uint4>(low);
    float next_scale = Traits::kScaledRows ? in_shared<float>(high) : 0.f;
    CUTE_UNROLL
    for (int at = 0; at < sizeof(Panel); at += 1024) {
      uint4 const narrow = next;
      uint32_t const scales = pack_pair<Element>(next_scale, next_scale);
      if (at + 1024 < sizeof(Panel)) {
        next = in_shared<uint4>(low + at + 1024);
        if (Traits::kScaledRows) next_scale = in_shared<float>(high + at + 1024);
      }
      auto wide = [&](uint32_t first, uint32_t second) {
        auto scaled = [&](uint32_t pair) { return Traits::kScaledRows ? fma_pairs<Element>(pair, scales, 0) : pair; };
        uint2 const a = widen_word<Element, typename Traits::KvStorage>(first);
        uint2 const b = widen_word<Element, typename Traits::KvStorage>(second);
        return uint4{scaled(a.x), scaled(a.y), scaled(b.x), scaled(b.y)};
      };
      in_shared<uint4>(low + at) = wide(narrow.x, narrow.y);
      in_shared<uint4>(high + at) = wide(narrow.z, narrow.w);
    }
  }

  typename Traits::Shared& shared;
  uint32_t pending = 0, count = 0;  // a byte for each panel that is on its way
};

}  // namespace fa3
