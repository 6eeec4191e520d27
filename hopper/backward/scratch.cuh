// The scratch memory that the backward kernel shares with the passes before and after it.
// python/fa3/_attention/kernels/backward_variant.py sizes it.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/tma.cuh"
#include "hopper/sequence.cuh"

namespace fa3 {

constexpr float kCoarseLse = 65536.f;  // its last bit is then worth about 1% of a weight

// Of a block's queries, in the order in which lanes hold the columns of transposed scores.
template <int Queries>
struct alignas(16) QueryStats {
  float lse[Queries];    // in base 2; infinite where there is no query or no key, which makes the weights zero
  float delta[Queries];  // the sum of the weights times their gradients, less the LSE's gradient
  uint32_t is_coarse;    // whether an LSE is so large that its rounding could make a weight overflow
  uint32_t tiles_past;   // the number after that of the last tile known to have added to the block's dQ

  static CUTE_DEVICE int place(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
  }

  // Columns 4 nth to 4 nth + 3.
  static CUTE_DEVICE float4 own(float const* values, int nth) {
    return reinterpret_cast<float4 const*>(values)[4 * nth + threadIdx.x % 4];
  }
};

struct BackwardCounters {
  uint32_t claimed, offsets_fall;
};

// The float32 sums of dK and dV of a tile that is divided into parts. They lie as the lanes hold them, in pieces of
// 64 rows and 16 columns. Rows are keys, or in the wide kernel channels.
template <class Config>
struct TileSums {
  using Piece = float4[2][128];

  template <int Channels>
  struct Gradient {
    static constexpr int kBands = ceil_div(Config::kWide ? Channels : Config::kTileKeys, 64);
    static constexpr int kSteps = (Config::kWide ? Config::kTileKeys : Channels) / 16, kPieces = kBands * kSteps;
    Piece pieces[kBands][kSteps];
  };

  Gradient<Config::kHeadDim> dk;
  Gradient<Config::kValueDim> dv;
};

template <class Config, class Params>
struct Scratch {
  static constexpr int kQueries = Config::kBlockQueries;

  // The sums of dQ are (batch, head, panel, token, channel). So a block's panel is one run of memory, with no padding.
  static constexpr int kPanelChannels = Config::kWide ? 64 : Config::kHeadDim, kRowBytes = 4 * kPanelChannels;
  static constexpr int kPanels = ceil_div(Config::kHeadDim, kPanelChannels);

  // A row's units of 8 channels have their numbers XORed with this, so that no two lanes write to one bank.
  static constexpr int kSwizzleMask = kPanelChannels % 32 == 0 ? 3 : 1;
  static CUTE_DEVICE int swizzle(uint32_t token) { return (kSwizzleMask == 3 ? token : token / 2) & kSwizzleMask; }

  Params const& params;

  // `nth` is as find_tile numbers blocks of queries.
  CUTE_DEVICE uint32_t block(int head, uint32_t nth) const { return head * params.query_blocks + nth; }

  CUTE_DEVICE BackwardCounters& counters() const { return *static_cast<BackwardCounters*>(params.counters); }
  CUTE_DEVICE auto& stats(uint32_t block) const { return static_cast<QueryStats<kQueries>*>(params.stats)[block]; }
  CUTE_DEVICE auto& tile_sums(uint32_t slot) const { return static_cast<TileSums<Config>*>(params.tile_sums)[slot]; }

  // In a ragged batch, `token` counts from the tensor's first.
  CUTE_DEVICE char* dq(int batch, int head, int panel, int token) const {
    uint64_t const line = uint64_t((Config::kRagged ? 0 : batch * params.heads) + head) * kPanels + panel;
    return static_cast<char*>(params.dq_sums) + (line * params.q_lengths.tokens + token) * kRowBytes;
  }
};

// `thread` of `threads` does its share.
CUTE_DEVICE void clear_memory(void* memory, uint64_t bytes, uint64_t thread, uint64_t threads) {
  CUTE_NO_UNROLL
  for (uint64_t at = thread; at < bytes / 16; at += threads) static_cast<uint4*>(memory)[at] = {};
}

}  // namespace fa3
