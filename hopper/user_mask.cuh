// Reads a mask that csrc/cutlass_kernels/pack_mask.cuh packed.
//
// Every index is clamped to the mask's size. That broadcasts the dimensions of size 1, and keeps a sequence that is
// longer than its mask in bounds.
#pragma once

#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

constexpr uint32_t kSomeVisible = 0b0101, kSomeHidden = 0b1010;  // the bits of a summary

template <int BlockKeys, class Packed>
struct UserMask {
  static constexpr int kGroupKeys = 128, kBandRows = 64;
  static_assert(BlockKeys == kGroupKeys || 2 * BlockKeys == kGroupKeys);

  Packed const& mask;

  // A row's four words for the group of a key.
  CUTE_DEVICE uint32_t const* words(int batch, RowPlace row, int key) const {
    int64_t const line = int64_t(plane(batch, row.head)) * mask.rows + ::min(row.token, mask.rows - 1);
    return static_cast<uint32_t const*>(mask.bits) + (line * mask.groups + group(key)) * 4;
  }

  // Bit c tells whether this thread's column c of the block at `key` is visible.
  CUTE_DEVICE uint32_t visible(int batch, RowPlace row, int key) const {
    uint32_t const* own = words(batch, row, key);
    if (BlockKeys == kGroupKeys) return own[lane_index() % 4];
    return reinterpret_cast<uint16_t const*>(own)[lane_index() % 4 * 2 + half(key)];
  }

  // Whether the block at `key` has kSomeVisible or kSomeHidden for these tokens and heads. It may claim too much.
  CUTE_DEVICE uint32_t summary(int batch, RowPlace first, RowPlace last, int key) const {
    int const bands = ceil_div(mask.rows, kBandRows);
    int const first_band = ::min(first.token / kBandRows, bands - 1);
    // A tile has at most 128 tokens, and if it has more than 64 they begin with a band.
    int const next_band = ::min(last.token / kBandRows, bands - 1) > first_band ? mask.groups : 0;
    uint32_t found = 0;
    CUTE_NO_UNROLL
    for (int at = plane(batch, first.head); at <= plane(batch, last.head); ++at) {
      auto const* cell =
          static_cast<uint8_t const*>(mask.cells) + ((at * bands + first_band) * mask.groups + group(key));
      found |= cell[0] | cell[next_band];
    }
    return BlockKeys == kGroupKeys ? found : found >> 2 * half(key) & 0b11;
  }

 private:
  CUTE_DEVICE int plane(int batch, int head) const {
    return ::min(batch, mask.batch - 1) * mask.heads + ::min(head, mask.heads - 1);
  }
  CUTE_DEVICE int group(uint32_t key) const { return ::min(int(key / kGroupKeys), mask.groups - 1); }
  static CUTE_DEVICE int half(uint32_t key) { return key / BlockKeys % 2; }
};

}  // namespace fa3
