// A warp copies panels whose rows lie anywhere.
#pragma once

#include "csrc/cutlass_kernels/gather.cuh"
#include "csrc/cutlass_kernels/scaled_rows.cuh"
#include "hopper/panels/stream.cuh"

namespace fa3 {

class GatheredRows {
 public:
  // Lane n has rows n and n + 32. A null one becomes zeros.
  CUTE_DEVICE GatheredRows(char const* first, char const* second) : own{first, second} {
    auto every_eighth = [](char const* row) {
      return (__ballot_sync(kAllLanes, row != nullptr) >> lane_index() / 4 & 0x01010101) * 0x01020408 >> 24;
    };
    present = every_eighth(first) | every_eighth(second) << 4;
  }

  // Of 16 bits. The rows have `units` of 16 bytes from `offset` on.
  CUTE_DEVICE void copy(int offset, int units, Panel& panel) const {
    int const unit = lane_index() % 4;
    uint32_t const lower = unit < units ? present : 0, upper = unit + 4 < units ? present : 0;
    uint32_t const to = panel.address(lane_index() / 4, unit, 0, 0);
    for_each_row([&](int pass, char const* row) {
      char const* from = row + uint32_t(offset + 16 * unit);
      copy_unit_async(to + 1024 * pass, from, lower >> pass & 1);
      copy_unit_async((to ^ 64) + 1024 * pass, from + 64, upper >> pass & 1);
    });
  }

  // The n-th panel of FP8 rows. Each unit lands where its first half will lie, once widener.cuh is done with it.
  CUTE_DEVICE void copy_narrow(int nth, int row_units, Panel& panel) const {
    uint32_t const unit = 4 * nth + lane_index() % 4, wanted = unit < row_units ? present : 0;
    uint32_t const to = panel.address(lane_index() / 4, unit % 4 * 2, 0, 0);
    for_each_row(
        [&](int pass, char const* row) { copy_unit_async(to + 1024 * pass, row + 16 * unit, wanted >> pass & 1); });
  }

  // A row's scale lands in the gap after its first unit.
  CUTE_DEVICE void copy_scales(int nth, Panel& panel) const {
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      copy_word_async(panel.address(lane_index(), 1, 32 * half, 0),
                      own[half] + uint32_t(ScaledRow::scale_offset(64 * nth)), own[half] != nullptr);
    }
  }

 private:
  // Four lanes share a row, so a pass has eight rows, which are 1024 bytes.
  template <class Copy>
  CUTE_DEVICE void for_each_row(Copy copy) const {
    int const row = lane_index() / 4;
    CUTE_UNROLL
    for (int pass = 0; pass < 8; ++pass) {
      uint64_t const from = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own[pass / 4]), pass % 4 * 8 + row);
      copy(pass, reinterpret_cast<char const*>(from));
    }
  }

  char const* own[2];
  uint32_t present;  // of the rows that this lane copies: bit n for row 8 n + lane / 4
};

// Arrives once the warp's copies so far have landed. Whoever passes them to wgmma must fence first.
CUTE_DEVICE void arrive_after_copies(FullBarrier& barrier) {
  cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<uint64_t*>(&barrier));
  __syncwarp();
  if (elect_one_sync()) barrier.arrive();
}

}  // namespace fa3
