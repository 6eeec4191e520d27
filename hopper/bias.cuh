// A warp's part of the bias, in registers and laid out as its scores are. python/fa3/_attention/policies/bias.py is
// the host's side.
//
// Read in place, each load touches eight rows. So a bias that many scores share is first copied into squares of
// 16 x 16, which lie as the lanes hold them. Indices are clamped: what lies outside the bias is masked anyway.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

// For an Accumulator<Columns>, whose rows are queries, or keys if Transposed. With no bias it does nothing.
template <class Traits, int Columns, bool Transposed = false>
class BiasBlock {
  static constexpr bool kPresent = !is_same_v<typename Traits::Bias, void>;
  static constexpr bool kFloat = is_same_v<typename Traits::Bias, float>;
  using Pair = conditional_t<kFloat, uint2, uint32_t>;

 public:
  static constexpr int kSquareUnits = sizeof(Pair) / 4;  // of 16 bytes, in each lane

  // `place(n)` is the n-th of the block's queries, and `key` its first key. Only the first `Count` columns are loaded.
  template <int Count = Columns, class Params, class Place>
  CUTE_DEVICE void load(Params const& params, int batch, Place place, int key) {
    if constexpr (kPresent && Traits::kBiasInSquares) {
      load_squares<Count>(params.bias, batch, place(0), key);
    } else if constexpr (kPresent) {
      CUTE_UNROLL
      for (int eight = 0; eight < (Transposed ? Count / 8 : 2); ++eight) {
        RowPlace const row = place(fragment_row(eight));
        load_row<Count>(params.bias,
                        row_address(params.bias.rows, batch, ::min(row.token, params.bias.last_row), row.head), eight,
                        key + threadIdx.x % 4 * 2);
      }
    }
  }

  // Needed once before a transposed block is read. It waits for the loads.
  CUTE_DEVICE void turn() {
    if constexpr (kPresent && Transposed && !Traits::kBiasInSquares) {
      CUTE_UNROLL
      for (Pair& pair : pairs) {
        if constexpr (kFloat) {
          uint32_t const low = transposed(__byte_perm(pair.x, pair.y, 0x5410));
          uint32_t const high = transposed(__byte_perm(pair.x, pair.y, 0x7632));
          pair = {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
        } else {
          pair = transposed(pair);
        }
      }
    }
  }

  CUTE_DEVICE float operator()(int r, int c) const {
    float2 values{};
    if constexpr (kFloat) {
      values = reinterpret_cast<float2 const&>(pairs[c / 2 * 2 + r]);
    } else if constexpr (kPresent) {
      values = unpack_pair<typename Traits::Bias>(pairs[c / 2 * 2 + r]);
    }
    return c % 2 ? values.y : values.x;
  }

  CUTE_DEVICE uint4& unit(int nth) { return reinterpret_cast<uint4*>(pairs)[nth]; }

 private:
  // Here the rows are bands of 16, and the columns squares. A block may run on into the next band.
  template <int Count, class Source>
  CUTE_DEVICE void load_squares(Source const& source, int batch, RowPlace first, int key) {
    int const band = ::min(uint32_t(Transposed ? key : first.token) / 16, source.last_row);
    int const square = ::min(uint32_t(Transposed ? first.token : key) / 16, source.last_column);
    auto const* from = reinterpret_cast<uint4 const*>(row_address(source.rows, batch, band, first.head)) +
                       (square * kSquareUnits * 32u + lane_index());
    CUTE_UNROLL
    for (int nth = 0; nth < Count / 16 * kSquareUnits; ++nth) unit(nth) = __ldcg(from + 32 * nth);
  }

  // Here the columns are pairs of keys.
  template <int Count, class Source>
  CUTE_DEVICE void load_row(Source const& source, char const* row, int eight, uint32_t key) {
    CUTE_UNROLL
    for (int nth = 0; nth < (Transposed ? 2 : Count / 8); ++nth) {
      pairs[Transposed ? 2 * eight + nth : 2 * nth + eight] =
          __ldca(reinterpret_cast<Pair const*>(row) + ::min(key / 2 + 4 * nth, source.last_column));
    }
  }

  alignas(16) Pair pairs[Columns / 4];
};

// Copies a bias into squares. A warp has four of them side by side, and a block eight such warps.
template <class Config, class Params>
CUTE_DEVICE void bias_to_squares(Params const& params) {
  uint32_t const index = blockIdx.x * (Config::kThreads / 32) + threadIdx.x / 32;
  uint32_t const column = index % params.columns * 64, line = index / params.columns;
  uint32_t const row = line % params.bands * 16, plane = line / params.bands, head = plane % params.heads;
  wait_for_previous_kernel();
  if (plane >= params.planes) return;
  BiasBlock<Config, 64, Config::kTransposed> block;
  auto place = [&](int query) { return RowPlace{int(Config::kTransposed ? column : row) + query, int(head)}; };
  block.load(params, plane / params.heads, place, Config::kTransposed ? row : column);
  block.turn();
  constexpr int units = 4 * block.kSquareUnits;
  CUTE_UNROLL
  for (int nth = 0; nth < units; ++nth) {
    static_cast<uint4*>(params.squares)[(uint64_t(index) * units + nth) * 32 + lane_index()] = block.unit(nth);
  }
}

}  // namespace fa3
