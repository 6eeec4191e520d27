// A warp's two multiplies. FP8 is widened on its way from shared memory to the tensor cores.
#pragma once

#include "csrc/cutlass_kernels/mma.cuh"
#include "csrc/cutlass_kernels/widen.cuh"

namespace fa3 {

// A tile's 16 rows of 16-bit channels.
template <int Channels, class Tile>
CUTE_DEVICE Operand<Channels / 16> load_operand(Tile& tile) {
  int const lane = threadIdx.x % 32;
  Operand<Channels / 16> words;
  CUTE_UNROLL
  for (int step = 0; step < Channels / 16; ++step) {
    SM75_U32x4_LDSM_N::copy(tile.at(lane % 16, 2 * step + lane / 16), words(0, step), words(1, step), words(2, step),
                            words(3, step));
  }
  return words;
}

// With several Slices, as many warps share the channels of a row: each has every Slices-th step of 16 channels.
template <class Traits, int Slices = 1>
struct WarpGemms {
  using Element = typename Traits::Element;
  using Storage = typename Traits::KvStorage;
  using Scores = Accumulator<Traits::kKeys>;
  using Values = Accumulator<Traits::kValueDim / Slices>;

  struct Nothing {
    CUTE_DEVICE void operator()(int, int) const {}
  };

  static CUTE_DEVICE int slice() { return threadIdx.x / 32 % Slices; }

  // Calls between(nth, count) after each of its loads.
  template <class Queries, class Tile, class Between = Nothing>
  static CUTE_DEVICE void scores_of(Scores& scores, Queries& q, Tile& k, Between between = {}) {
    constexpr int units = kColumnsPerThread<Queries> * sizeof(Storage), key_steps = Traits::kKeys / 16;
    int const lane = threadIdx.x % 32;
    set_to_zero(scores);
    CUTE_UNROLL
    for (int unit = 0; unit < units; unit += 2) {
      CUTE_UNROLL
      for (int key = 0; key < Traits::kKeys; key += 16) {
        uint32_t words[2][2];  // by unit, and by eight keys
        SM75_U32x4_LDSM_N::copy(source(k, lane % 16, key, unit, units), words[0][0], words[0][1], words[1][0],
                                words[1][1]);
        between(unit / 2 * key_steps + key / 16, ceil_div(units, 2) * key_steps);
        CUTE_UNROLL
        for (int half = 0; half < 2; ++half) {
          float* const sums = &scores(0, key / 4 + 2 * half);
          if constexpr (Traits::kWidens) {
            CUTE_UNROLL
            for (int next = 0; next < 2 && unit + next < units; ++next) {
              uint2 const pairs = widen_word<Element, Storage>(words[next][half]);
              warp_mma<Element>(sums, &q(0, unit + next), pairs.x, pairs.y);
            }
          } else {
            warp_mma<Element>(sums, &q(0, unit / 2), words[0][half], words[1][half]);
          }
        }
      }
    }
  }

  // FP8 V is transposed in pairs of channels, so the even ones of a unit make one multiply, and the odd ones another.
  template <class Sums, class Tile>
  static CUTE_DEVICE void add_values(Sums& values, Operand<Traits::kKeys / 16>& weights, Tile& v) {
    constexpr int units = kColumnsPerThread<Sums> / 4 * sizeof(Storage);
    int const lane = threadIdx.x % 32;
    CUTE_UNROLL
    for (int step = 0; step < Traits::kKeys / 16; ++step) {
      CUTE_UNROLL
      for (int unit = 0; unit < units; unit += 2) {
        uint32_t words[2][2];
        SM75_U16x8_LDSM_T::copy(source(v, lane % 16, 16 * step, unit, units), words[0][0], words[0][1], words[1][0],
                                words[1][1]);
        CUTE_UNROLL
        for (int next = 0; next < 2 && unit + next < units; ++next) {
          uint32_t const low = words[next][0], high = words[next][1];
          if constexpr (Traits::kWidens) {
            warp_mma<Element>(&values(0, 4 * (unit + next)), &weights(0, step), widen_pair<Element, Storage, 0, 2>(low),
                              widen_pair<Element, Storage, 0, 2>(high));
            warp_mma<Element>(&values(0, 4 * (unit + next) + 2), &weights(0, step),
                              widen_pair<Element, Storage, 1, 3>(low), widen_pair<Element, Storage, 1, 3>(high));
          } else {
            warp_mma<Element>(&values(0, 2 * (unit + next)), &weights(0, step), low, high);
          }
        }
      }
    }
  }

  // Calls visit(index, run) for this lane's runs of neighbouring channels in row r, times `scale`.
  template <class Visit>
  static CUTE_DEVICE void for_each_run(Values const& values, int r, float scale, Visit visit) {
    auto at = [&](int c) { return values(r, c) * scale; };
    int const lane = lane_index() % 4;
    CUTE_UNROLL
    for (int c = 0; c < kColumnsPerThread<Values>; c += Traits::kWidens ? 4 : 2) {
      int const others = c / 4 * (Slices - 1) + slice();  // the steps of other warps before this one
      if constexpr (Traits::kWidens) {
        visit(c + 4 * others + lane, float4{at(c), at(c + 2), at(c + 1), at(c + 3)});
      } else {
        visit(2 * c + 8 * others + lane, float2{at(c), at(c + 1)});
      }
    }
  }

 private:
  // Large heads have too many addresses to keep in registers, so there they differ by immediate offsets.
  template <class Tile>
  static CUTE_DEVICE uint128_t& source(Tile& tile, int row, int key, int first, int units) {
    return Slices == 1 ? tile.at(key + row, unit_in_row(first, units))
                       : tile.at(row, unit_in_row(0, units - first), key, Slices * first);
  }

  // What a lane addresses to load two of the warp's `units`, from `first` on. A step is one unit of FP8, or else two.
  static CUTE_DEVICE int unit_in_row(int first, int units) {
    int const second = first + 1 < units ? int(threadIdx.x % 32) / 16 : 0;
    return Traits::kWidens ? Slices * (first + second) + slice() : Slices * first + 2 * slice() + second;
  }
};

}  // namespace fa3
