// A warp's share of Q, in registers: 16 rows, and its slice of their channels.
#pragma once

#include "csrc/cutlass_kernels/widen.cuh"
#include "hopper/decode/traits.cuh"
#include "hopper/warp/gemms.cuh"

namespace fa3 {

template <class Traits>
struct DecodeQueries {
  static constexpr int kSteps = Traits::kHeadDim / 16 / Traits::kSlices;

  Operand<kSteps> operand;
  float descale[2];  // of each row's scores, with kScalesQueries

  // Rows past the end are zeros. A lane's share of FP8 K is four channels in a row, so there Q's is too.
  template <class Params>
  CUTE_DEVICE void load(Params const& params, WorkTile const& tile) {
    using Query = typename Traits::Query;
    constexpr int size = sizeof(Query);
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      RowPlace const row = place_in<Traits>(tile, params, fragment_row(r));
      auto address = [&](auto rows) -> char const* {
        return row_address(rows, tile.batch, tile.sequence.q_start + row.token, row.head);
      };
      char const* from = address(params.q_rows);
      int const row_bytes = row.token < tile.sequence.queries ? 16 * params.q_units : 0;
      auto word = [&](int channel) {
        return size * channel < row_bytes ? *reinterpret_cast<uint32_t const*>(from + size * channel) : 0;
      };
      CUTE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if constexpr (Traits::kSharesV) {
          if (16 * Traits::kSlices * step == Traits::kValueDim)
            from = address(params.q_tail_rows) - size * Traits::kValueDim;
        }
        int const step_in_row = Traits::kSlices * step + WarpGemms<Traits, Traits::kSlices>::slice();
        int const channel = 16 * step_in_row + lane_index() % 4 * (Traits::kWidens ? 4 : 2);
        operand(r, step) = word(channel);
        if (size == 2) operand(r + 2, step) = word(channel + (Traits::kWidens ? 2 : 8));
      }
    }
  }

  // Converts Q to the type that is multiplied. It waits for the loads, so call it after all others are issued.
  CUTE_DEVICE void convert() {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      if constexpr (Traits::kScalesQueries) {
        scale_to_half(r);
      } else if constexpr (sizeof(typename Traits::Query) == 1) {
        CUTE_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          uint2 const pairs = widen_word<half_t, typename Traits::Query>(operand(r, step));
          operand(r, step) = pairs.x, operand(r + 2, step) = pairs.y;
        }
      }
    }
  }

  template <class Scores>
  CUTE_DEVICE void descale_scores(Scores& scores) const {
    CUTE_UNROLL
    for (int i = 0; Traits::kScalesQueries && i < size(scores); ++i) scores(i) *= descale[i % 2];
  }

 private:
  // A power of two brings the row's largest value to 2^14 or so. BF16 values down to 2^-31 of it are then exact halves.
  CUTE_DEVICE void scale_to_half(int r) {
    uint32_t bits = 0;
    CUTE_UNROLL
    for (int word = r; word < size(operand); word += 2) bits = __vmaxu2(bits, operand(word) & 0x7fff7fff);
    bits = reduce_row(::max(bits >> 16, bits & 0xffff), [](uint32_t a, uint32_t b) { return ::max(a, b); });
    uint32_t const exponent = ::max(bits >> 7, 15u) - 14;
    descale[r] = __uint_as_float(exponent << 23);
    float const scale = __uint_as_float(254 - exponent << 23);
    CUTE_UNROLL
    for (int word = r; word < size(operand); word += 2) {
      float2 const pair = unpack_pair<bfloat16_t>(operand(word));
      operand(word) = pack_pair<half_t>(pair.x * scale, pair.y * scale);
    }
  }
};

}  // namespace fa3
