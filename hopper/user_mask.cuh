// Reads a user's mask: its summary, and either the bits that csrc/cutlass_kernels/pack_mask.cuh packed or its function.
//
// Every index is clamped to the mask's size. That broadcasts the dimensions of size 1, and keeps a sequence that is
// longer than its mask in bounds.
#pragma once

#include "csrc/cutlass_kernels/rows.cuh"
#include "hopper/score_ops.cuh"

namespace fa3 {

constexpr int kGroupKeys = 128, kBandRows = 64;                  // of a cell of the summary
constexpr uint32_t kSomeVisible = 0b0101, kSomeHidden = 0b1010;  // its bits, for each half of its keys

// What the function says.
template <class Traits, class Params>
CUTE_DEVICE bool is_visible(Params const& params, int batch, RowPlace row, int key) {
  return Traits::MaskMod::apply(params, 0.f, batch, row.head, row.token, key, 0) != 0.f;
}

template <class Traits, int BlockKeys, class Params>
struct UserMask {
  static_assert(BlockKeys == kGroupKeys || 2 * BlockKeys == kGroupKeys);
  static constexpr bool kHasFunction = !is_same_v<typename Traits::MaskMod, void>;

  Params const& params;
  decltype(Params::mask) const& mask = params.mask;

  // Bit c tells whether this thread's column c of the block at `key` is visible. The whole warp takes part.
  CUTE_DEVICE uint32_t visible(int batch, RowPlace row, int key) const {
    if constexpr (kHasFunction) {
      uint32_t found = 0;
      CUTE_NO_UNROLL
      for (int nth = 0; nth < BlockKeys / 64; ++nth) {
        int const first = (key & -BlockKeys) + 64 * nth;
        auto sees = [&](int offset) { return is_visible<Traits>(params, batch, row, first + offset); };
        found |= ask(state(batch, row, first), sees) << 16 * nth;
      }
      return found;
    }
    uint32_t const* own = words(batch, row, key);
    if (BlockKeys == kGroupKeys) return own[lane_index() % 4];
    return reinterpret_cast<uint16_t const*>(own)[lane_index() % 4 * 2 + half(key)];
  }

  // The same where the columns are queries from `first` on. The thread's two rows are `key` and the eighth after it.
  template <int Queries>
  CUTE_DEVICE void visible_from(uint32_t (&found)[2], int batch, RowPlace first, uint32_t key) const {
    found[0] = found[1] = 0;
    if constexpr (kHasFunction) {
      CUTE_UNROLL
      for (int at = 0; at < Queries / 32; ++at) {
        int const r = at % 2, band = at / 2, token = first.token + kBandRows * band;
        auto sees = [&](int offset) {
          return is_visible<Traits>(params, batch, {token + offset, first.head}, key + 8 * r);
        };
        found[r] |= ask(state(batch, {token, first.head}, key), sees) << 16 * band;
      }
    } else {
      CUTE_UNROLL
      for (int c = 0; c < Queries / 4; ++c) {
        RowPlace const row{int(first.token + threadIdx.x % 4 * 2 + c / 2 * 8 + c % 2), first.head};
        uint32_t const bits = bits_from(batch, row, key);
        found[0] |= (bits & 1) << c, found[1] |= (bits >> 2 & 1) << c;
      }
    }
  }

  // For one score, where the summary leaves it open.
  CUTE_DEVICE bool shows(int batch, RowPlace row, int key) const {
    if constexpr (kHasFunction) return is_visible<Traits>(params, batch, row, key);
    return bits_from(batch, row, key) & 1;
  }

  // The two bits of the summary that cover a score.
  CUTE_DEVICE uint32_t state(int batch, RowPlace row, uint32_t key) const {
    int const bands = kHasFunction ? mask.rows / kBandRows : ceil_div(mask.rows, kBandRows);
    int const band = ::min(row.token / kBandRows, bands - 1);
    auto const* cells = static_cast<uint8_t const*>(mask.cells);
    return cells[(plane(batch, row.head) * bands + band) * mask.groups + group(key)] >> key / 64 % 2 * 2 & 0b11;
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
  // A row's four words for the group of a key.
  CUTE_DEVICE uint32_t const* words(int batch, RowPlace row, int key) const {
    int64_t const line = int64_t(plane(batch, row.head)) * mask.rows + ::min(row.token, mask.rows - 1);
    return static_cast<uint32_t const*>(mask.bits) + (line * mask.groups + group(key)) * 4;
  }

  // The lowest bit is the key's, and the third is that of the eighth key after it.
  CUTE_DEVICE uint32_t bits_from(int batch, RowPlace row, uint32_t key) const {
    return words(batch, row, key)[key % 8 / 2] >> (key % 128 / 8 * 2 + key % 2);
  }

  // The bits of this thread's 16 columns out of 64. The function counts only where the summary leaves them open.
  template <class Sees>
  static CUTE_DEVICE uint32_t ask(uint32_t state, Sees sees) {
    uint32_t bits = 0;
    if (any_lane(state == 0b11)) {
#pragma unroll 4
      for (int c = 0; c < 16; c += 2) {
        int const offset = 4 * c + lane_index() % 4 * 2;
        bits |= (sees(offset) + 2 * sees(offset + 1)) << c;
      }
    }
    return state == 0b11 ? bits : state & kSomeVisible ? 0xffff : 0;
  }

  CUTE_DEVICE int plane(int batch, int head) const {
    return ::min(batch, mask.batch - 1) * mask.heads + ::min(head, mask.heads - 1);
  }
  CUTE_DEVICE int group(uint32_t key) const { return ::min(int(key / kGroupKeys), mask.groups - 1); }
  static CUTE_DEVICE int half(uint32_t key) { return key / BlockKeys % 2; }
};

}  // namespace fa3
