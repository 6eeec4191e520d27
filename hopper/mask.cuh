// Which keys a row sees. Every trip count comes from here.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "hopper/sequence.cuh"

namespace fa3 {

template <bool Causal, int BlockKeys>
struct Mask {
  Sequence sequence;

  // A row sees the keys before this one. Causal masks align to the bottom right, so it may be negative.
  CUTE_DEVICE int key_end(int row) const {
    return Causal ? sequence.keys - ::max(sequence.queries - 1 - row, 0) : sequence.keys;
  }

  // How many blocks rows up to `last_row` visit. Never zero: rows that see no key get one fully masked block, which
  // spares every pipeline a special case.
  CUTE_DEVICE int blocks(int last_row) const { return ::max(ceil_div(key_end(last_row), BlockKeys), 1); }

  // How many leading blocks all rows from `first_row` on see whole.
  CUTE_DEVICE int whole_blocks(int first_row) const { return key_end(first_row) / BlockKeys; }

  template <class Scores>
  CUTE_DEVICE void apply(Scores& scores, int warp_row, int block) const {
    constexpr int columns = kColumnsPerThread<Scores>;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      int const end = key_end(warp_row + fragment_row(r)) - block * BlockKeys - lane_index() % 4 * 2;
      int const visible = (end >> 3) * 2 + ::min(end & 7, 2);
      CUTE_UNROLL
      for (int base = 0; base < columns; base += 32) {
        // Bits become predicates several at a time, where comparisons would take one instruction each.
        uint32_t const hidden = __funnelshift_lc(0, ~0u, ::max(visible - base, 0));
        CUTE_UNROLL
        for (int c = base; c < ::min(base + 32, columns); ++c) {
          if (hidden & 1u << (c - base)) scores(r, c) = minus_infinity();
        }
      }
    }
  }
};

}  // namespace fa3
