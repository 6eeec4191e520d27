// Which weights dropout keeps. python/fa3/_attention/policies/dropout.py draws the same bits on the CPU.
//
// A call of Philox gives 15 bits to each of eight scores in a square of 16 queries and 16 keys: those that a thread
// holds in an accumulator. Its counter is made of the seed and the scores' place alone, so every tiling draws the same.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

// Philox4x32-7 of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", with key zero. Then the round keys are
// constants.
CUTE_DEVICE uint4 philox(uint4 counter) {
  CUTE_UNROLL
  for (uint32_t round = 0; round < 7; ++round) {
    uint64_t const first = uint64_t(0xd2511f53u) * counter.x, second = uint64_t(0xcd9e8d57u) * counter.z;
    counter = {uint32_t(second >> 32) ^ counter.y ^ round * 0x9e3779b9u, uint32_t(second),
               uint32_t(first >> 32) ^ counter.w ^ round * 0xbb67ae85u, uint32_t(first)};
  }
  return counter;
}

// A bit for each element of an Accumulator<Columns>, whose rows are queries, or keys if Transposed. They are drawn
// while the scores are multiplied.
template <int Columns, bool Transposed = false>
class KeptWeights {
 public:
  // `first` and `key` are those of the warp's row 0 and column 0, and multiples of 16. Only `Count` columns from
  // `First` on are drawn.
  template <int First = 0, int Count = Columns, class Params>
  CUTE_DEVICE void draw(Params const& params, int batch, RowPlace first, int key) {
    uint2 const seed = *static_cast<uint2 const*>(params.dropout_seed);
    uint32_t const own_keys = key / 4 + lane_index() % 4, own_queries = first.token / 2 + lane_index() / 4;
    CUTE_UNROLL
    for (uint32_t& word : words) word = 0;
    CUTE_UNROLL
    for (int square = First / 16; square < (First + Count) / 16; ++square) {
      uint4 const drawn = philox({seed.x + first.head, own_keys + (Transposed ? 0 : 4 * square), seed.y + batch,
                                  own_queries + (Transposed ? 8 * square : 0)});
      CUTE_UNROLL
      for (int quarter = 0; quarter < 4; ++quarter) {
        // Each half carries into its top bit if it reaches the threshold.
        uint32_t const carries = ((&drawn.x)[quarter] & 0x7fff7fff) + params.dropout_complements;
        int const bit = square % 4 * 4 + quarter;
        words[square / 4] |= carries >> (15 - bit) & 0x10001 << bit;
      }
    }
    // A half word holds one element of sixteen 8 x 8 matrices, so one instruction turns them all.
    CUTE_UNROLL
    for (uint32_t& word : words) word = Transposed ? transposed(word) : opaque(word);
  }

  CUTE_DEVICE bool has(int r, int c) const {
    int const quarter = Transposed ? c / 2 % 2 + 2 * r : r + c / 2 % 2 * 2;
    return words[c / 16] >> (c % 2 * 16 + c / 4 % 4 * 4 + quarter) & 1;
  }

  // What a weight's gradient is before dropout. In the backward pass the output's scale is dropout's alone.
  template <class Params>
  CUTE_DEVICE float undo(Params const& params, float dweight, int r, int c) const {
    return has(r, c) ? dweight * params.out_scale : 0.f;
  }

  // For a second use, or ptxas would keep each bit in a register of its own. It cannot see that `never` is false.
  CUTE_DEVICE KeptWeights copy(bool never) const {
    KeptWeights same = *this;
    CUTE_UNROLL
    for (uint32_t& word : same.words) word += never;
    return same;
  }

  // With zeros for the dropped ones, and no scale.
  CUTE_DEVICE Accumulator<Columns> of(Accumulator<Columns> const& weights) const {
    Accumulator<Columns> left;
    CUTE_UNROLL
    for (int i = 0; i < size(weights); ++i) left(i) = has(i % 2, i / 2) ? weights(i) : 0.f;
    return left;
  }

 private:
  uint32_t words[ceil_div(Columns, 64)];
};

}  // namespace fa3
