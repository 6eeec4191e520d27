// Where a sequence's rows lie in a tensor: in a dense or a ragged batch, and with heads packed into rows or not.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// The first byte of a token's row in a (batch, seq, head, dim) tensor. A ragged one has batch stride 0.
template <class Source>
CUTE_DEVICE char* row_address(Source const& source, int batch, int token, int head) {
  return static_cast<char*>(source.data) + batch * source.batch_stride + token * source.token_stride +
         head * source.head_stride;
}

template <class PerHead>
CUTE_DEVICE float const* for_head(PerHead const& source, int batch, int head) {
  return static_cast<float const*>(source.data) + batch * source.batch_stride + head * source.head_stride;
}

struct Span {
  int start, length;
};

// The only reader of ragged offsets. Whatever they hold, the span lies inside the tensor.
template <bool Ragged, class Lengths>
CUTE_DEVICE Span span_of(Lengths const& lengths, int batch) {
  if (!Ragged) return {0, lengths.tokens};
  int const* offsets = static_cast<int const*>(lengths.offsets) + batch;
  int const start = ::min(::max(offsets[0], 0), lengths.tokens);
  return {start, ::min(::max(offsets[1], start), lengths.tokens) - start};
}

// Gives each sequence whole units of its own, without a prefix sum: at most items / unit + sequences in all.
CUTE_DEVICE int first_unit(uint32_t first_item, int batch, uint32_t unit) { return first_item / unit + batch; }

// The last index under `count` at which a rising sequence is at most `value`, or else 0. The whole warp takes part.
template <class Rising>
CUTE_DEVICE int last_at_most(uint32_t value, int count, Rising rising) {
  int found = 0;
  CUTE_NO_UNROLL
  for (int shift = (31 - __clz(count - 1 | 1)) / 5 * 5; shift >= 0; shift -= 5) {
    int const index = found + (lane_index() << shift);
    found += ::max(__popc(__ballot_sync(kAllLanes, index < count && rising(index) <= value)) - 1, 0) << shift;
  }
  return found;
}

struct TokenPlace {
  int batch, token;
  Span span;  // which a ragged batch's token may lie outside
};

// For a grid of one block to each token of a batch, which is ragged if it has offsets. The whole warp takes part.
template <class Lengths>
CUTE_DEVICE TokenPlace token_of_block(Lengths const& lengths) {
  int const token = blockIdx.x % lengths.tokens;
  if (lengths.offsets == nullptr) return {int(blockIdx.x / lengths.tokens), token, {0, lengths.tokens}};
  int const batch =
      last_at_most(token, lengths.sequences, [&](int each) { return span_of<true>(lengths, each).start; });
  return {batch, token, span_of<true>(lengths, batch)};
}

struct SequenceTile {
  int batch, tile;
  Span span;
  bool exists;
};

// Numbers the tiles of a batch: `tiles` to a dense sequence, and by first_unit in a ragged one, which leaves gaps.
// The whole warp takes part.
template <bool Ragged, int TileRows, class Lengths>
CUTE_DEVICE SequenceTile find_tile(Lengths const& lengths, uint32_t index, uint32_t tiles, uint32_t token_rows = 1) {
  if (!Ragged) return {int(index / tiles), int(index % tiles), {0, lengths.tokens}, true};
  auto first_tile = [&](int batch) {
    return first_unit(span_of<true>(lengths, batch).start * token_rows, batch, TileRows);
  };
  int const batch = last_at_most(index, lengths.sequences, first_tile);
  uint32_t const tile = index - first_tile(batch);
  Span const span = span_of<true>(lengths, batch);
  return {batch, int(tile), span, tile < ceil_div(span.length * token_rows, uint32_t(TileRows))};
}

// For a value under 2^31. `reciprocal` in python/fa3/_base/rows.py gives the multiplier and the shift.
template <class Divisor>
CUTE_DEVICE uint32_t quotient(uint32_t value, Divisor const& divisor) {
  return uint64_t(value) * divisor.multiplier >> divisor.shift;
}

struct RowPlace {
  int token, head;
};

// With packed heads, rows run through `packing.heads` neighbouring heads of one token, and then those of the next.
template <bool Packed, class Packing>
CUTE_DEVICE RowPlace place_of(Packing const& packing, int first_head, uint32_t row) {
  if (!Packed) return {int(row), first_head};
  uint32_t const token = quotient(row, packing);
  return {int(token), int(first_head + row - token * packing.heads)};
}

template <bool Packed, class Packing>
CUTE_DEVICE uint32_t rows_per_token(Packing const& packing) {
  return Packed ? packing.heads : 1;
}

}  // namespace fa3
