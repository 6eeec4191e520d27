// Writes FP8 V as (batch, head, dim, key), which is how wgmma must read it.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// The first byte of a token's row in a (batch, seq, head, dim) tensor.
template <class Source>
CUTE_DEVICE char const* row_address(Source const& source, int batch, int token, int head) {
  return static_cast<char const*>(source.data) + batch * source.batch_stride + token * source.token_stride +
         head * source.head_stride;
}

// One block of threads turns 128 keys. Each thread brings four channels of 16 consecutive keys.
template <int Dim>
struct Transposer {
  static constexpr int kKeys = 128;
  static constexpr int kRuns = kKeys / 16;
  static constexpr int kThreads = Dim / 4 * kRuns;

  uint4 runs[Dim][kRuns];

  static CUTE_DEVICE int channel() { return threadIdx.x % (Dim / 4) * 4; }
  static CUTE_DEVICE int first_key() { return threadIdx.x / (Dim / 4) * 16; }

  // `to` is the tile's corner, and `keys_left` a multiple of 16.
  CUTE_DEVICE void write(uint32_t const (&keys)[16], char* to, int64_t row_stride, int keys_left) {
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
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      int const row = i * (Dim / 4) + threadIdx.x / kRuns, run = threadIdx.x % kRuns;
      if (16 * run < keys_left) *reinterpret_cast<uint4*>(to + row * row_stride + 16 * run) = at(row, run);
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
  int const tiles = ceil_div(params.padded_keys, Tile::kKeys);
  int const head = blockIdx.x % params.heads;
  int const start = blockIdx.x / params.heads % tiles * Tile::kKeys;
  int const batch = blockIdx.x / params.heads / tiles;
  wait_for_previous_kernel();

  int const first = start + Tile::first_key();
  char const* from = row_address(params.v, batch, first, head) + Tile::channel();
  uint32_t keys[16];
  CUTE_UNROLL
  for (int i = 0; i < 16; ++i) {
    keys[i] = first + i < params.keys ? *reinterpret_cast<uint32_t const*>(from + i * params.v.token_stride) : 0;
  }
  int64_t const first_row = (int64_t(batch) * params.heads + head) * Config::kHeadDim;
  tile.write(keys, static_cast<char*>(params.out) + first_row * params.padded_keys + start, params.padded_keys,
             params.padded_keys - start);
}

}  // namespace fa3
