// Writes FP8 V as (batch, head, dim, key), which is how wgmma must read it.
#pragma once

#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

// The columns of a ragged sequence. They are padded with zeros to a run of 16.
CUTE_DEVICE Span transposed_span(Span keys, int batch, int alignment) {
  return {first_unit(keys.start, batch, alignment) * alignment, round_up(keys.length, 16)};
}

// One block of threads turns 128 keys. Each thread brings four channels of 16 consecutive keys. The first Rows
// channels are stored.
template <int Dim, int Rows = Dim>
struct Transposer {
  static constexpr int kKeys = 128;
  static constexpr int kRuns = kKeys / 16;
  static constexpr int kThreads = Dim / 4 * kRuns;

  uint4 runs[Dim][kRuns];

  static CUTE_DEVICE int channel() { return threadIdx.x % (Dim / 4) * 4; }
  static CUTE_DEVICE int first_key() { return threadIdx.x / (Dim / 4) * 16; }

  template <bool Ragged, class Target>
  CUTE_DEVICE void write(uint32_t const (&keys)[16], Target const& target, SequenceTile const& place, int head) {
    // Each 16 keys go in the order 0 1 8 9, 2 3 10 11, ...: that in which four lanes hold a row of scores, so the
    // probabilities feed the next multiply without a shuffle.
    uint32_t words[4][4];
    CUTE_UNROLL
    for (int word = 0; word < 4; ++word) {
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        uint32_t const interleave = half ? 0x7362 : 0x5140;
        uint32_t const near = __byte_perm(keys[2 * word], keys[2 * word + 1], interleave);
        uint32_t const far = __byte_perm(keys[2 * word + 8], keys[2 * word + 9], interleave);
        words[2 * half][word] = __byte_perm(near, far, 0x5410);
        words[2 * half + 1][word] = __byte_perm(near, far, 0x7632);
      }
    }
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      at(channel() + i, first_key() / 16) = {words[i][0], words[i][1], words[i][2], words[i][3]};
    }
    __syncthreads();
    Span const columns = Ragged ? transposed_span(place.span, place.batch, target.alignment) : Span{0, target.columns};
    int64_t const row_stride = target.columns, plane = (Ragged ? 0 : int64_t(place.batch) * target.heads) + head;
    char* const to = static_cast<char*>(target.data) + plane * Rows * row_stride + columns.start + place.tile * kKeys;
    int const keys_left = columns.length - place.tile * kKeys;
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      int const row = i * (Dim / 4) + threadIdx.x / kRuns, run = threadIdx.x % kRuns;
      if (16 * run < keys_left && (Rows == Dim || row < Rows))
        *reinterpret_cast<uint4*>(to + row * row_stride + 16 * run) = at(row, run);
    }
  }

 private:
  CUTE_DEVICE uint4& at(int row, int run) { return runs[row][run ^ (row / 4 % kRuns)]; }
};

template <class Config, class Params>
CUTE_DEVICE void transpose_v(Params const& params) {
  using Tile = Transposer<Config::kHeadDim>;
  static_assert(Config::kThreads == Tile::kThreads);
  __shared__ Tile tile;
  uint32_t const block = gridDim.x - 1 - blockIdx.x;  // so that L2 still has what attention reads first
  int const head = block % params.out.heads;
  wait_for_previous_kernel();
  SequenceTile const place =
      find_tile<Config::kRagged, Tile::kKeys>(params.lengths, block / params.out.heads, params.tiles);
  if (!place.exists) return;

  int const first = place.tile * Tile::kKeys + Tile::first_key();
  char const* from = row_address(params.v, place.batch, place.span.start + first, head) + Tile::channel();
  uint32_t keys[16];
  CUTE_UNROLL
  for (int i = 0; i < 16; ++i) {
    keys[i] = first + i < place.span.length ? *reinterpret_cast<uint32_t const*>(from + i * params.v.token_stride) : 0;
  }
  tile.template write<Config::kRagged>(keys, params.out, place, head);
}

}  // namespace fa3
