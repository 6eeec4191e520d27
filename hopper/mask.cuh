// Which keys a query sees by its position: causal masks and windows. Every range of blocks comes from here, and no
// other header reads the window. python/fa3/_attention/policies/visibility.py is the host's side.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "hopper/sequence.cuh"

namespace fa3 {

// Blocks of keys, counted from the one that starts at `first_key`.
struct BlockRange {
  int first_key, blocks;
};

// For schedulers: at most how many of `keys` are seen by `queries` neighbouring queries.
template <class Params>
CUTE_DEVICE uint32_t most_keys_seen(Params const& params, uint32_t keys, uint32_t queries) {
  return ::min(keys, uint32_t(params.window_left) + params.window_right + queries);
}

// For schedulers: about how many keys lie beyond the average query's diagonal, and so are not visited.
template <class Params>
CUTE_DEVICE float mean_keys_ahead(Params const& params, Sequence sequence) {
  return params.window_right == 0 ? ::min(sequence.queries, sequence.keys) / 2.f : 0.f;
}

// Windowed reads both bounds at run time, so it can stand for causal and full attention too: a kernel may ask for it
// whatever its variant. Any other switch of a mask is read from Config, which every kernel passes.
template <class Config, bool Causal, bool Windowed, int BlockKeys>
struct Mask {
  Sequence sequence;
  int left, right;  // of the window; at most 2^30

  template <class Params>
  static CUTE_DEVICE Mask of(Sequence sequence, Params const& params) {
    return {sequence, params.window_left, Config::kCausalByRequest && sequence.is_causal ? 0 : params.window_right};
  }

  // For the backward pass: with queries and keys swapped, and so left and right, it tells which queries see a key.
  template <class Params>
  static CUTE_DEVICE Mask transposed(Sequence sequence, Params const& params) {
    static_assert(Windowed);
    return {{sequence.keys, sequence.queries}, params.window_right, params.window_left};
  }

  // A query sees the keys from key_begin up to key_end. Masks align to the bottom right, so the end may be negative.
  CUTE_DEVICE int key_begin(int query) const {
    return Windowed ? ::max(sequence.keys - sequence.queries + query - left, 0) : 0;
  }

  CUTE_DEVICE int key_end(int query) const {
    if (!Causal && !Windowed) return sequence.keys;
    return sequence.keys - ::max(sequence.queries - 1 - query - (Windowed ? right : 0), 0);
  }

  // What these queries visit. Never nothing: those that see no key get one fully masked block, which spares every
  // pipeline a special case.
  template <int Alignment>
  CUTE_DEVICE BlockRange blocks(int first_query, int last_query) const {
    int const first_key = key_begin(first_query) / Alignment * Alignment;
    return {first_key, ::max(ceil_div(key_end(last_query) - first_key, BlockKeys), 1)};
  }

  // Of the blocks from `first_key` on, a range of queries sees every key of those from whole_begin up to whole_end.
  CUTE_DEVICE int whole_begin(int first_key, int last_query) const {
    return ceil_div(key_begin(last_query) - first_key, BlockKeys);
  }
  CUTE_DEVICE int whole_end(int first_key, int first_query) const {
    return (key_end(first_query) - first_key) / BlockKeys;
  }

  // Masks row r of the block at `key`. Bit c of `also_hidden` hides a thread's column c.
  template <class Scores>
  CUTE_DEVICE void apply(Scores& scores, int r, int query, int key, uint32_t also_hidden) const {
    constexpr int columns = kColumnsPerThread<Scores>;
    int const begin = columns_before(key_begin(query) - key), end = columns_before(key_end(query) - key);
    CUTE_UNROLL
    for (int base = 0; base < columns; base += 32) {
      // Bits become predicates several at a time, where comparisons would take one instruction each.
      uint32_t const hidden = bits_from(end - base) | (Windowed ? ~bits_from(begin - base) : 0) | also_hidden;
      CUTE_UNROLL
      for (int c = base; c < ::min(base + 32, columns); ++c) {
        if (hidden & 1u << (c - base)) scores(r, c) = minus_infinity();
      }
    }
  }

 private:
  // How many of this thread's columns lie before a key of the block.
  static CUTE_DEVICE int columns_before(int key) {
    int const ahead = key - lane_index() % 4 * 2;
    return (ahead >> 3) * 2 + ::min(ahead & 7, 2);
  }

  static CUTE_DEVICE uint32_t bits_from(int first) { return __funnelshift_lc(0, ~0u, ::max(first, 0)); }
};

}  // namespace fa3
