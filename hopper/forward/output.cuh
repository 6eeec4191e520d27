// A warp's running output, before it is normalised.
#pragma once

#include "hopper/forward/traits.cuh"

namespace fa3 {

// FP8 wgmma truncates each product to the 14 or so leading bits of the accumulator, so a large accumulator swallows
// what is added to it. Every kParkBlocks the output therefore moves to shared memory as BF16, and only the rounding
// residue stays in the accumulator: nothing is lost, and the accumulator stays small at any length.
template <class Traits>
struct RunningOutput {
  static constexpr int kColumns = Traits::kValueDim / 4;
  static constexpr bool kParks = Traits::kParkBlocks > 0;

  typename Traits::OutTile& parking;
  typename Traits::Values values;
  float parked_scale[2];
  int next_park;
  bool parked;

  CUTE_DEVICE void start(int blocks) {
    plan_park(blocks - 1);
    parked = false;
  }

  CUTE_DEVICE bool parks_at(int block) const { return kParks && block == next_park; }

  // Adds the row sums of the block just multiplied to `sum`. They are taken out at once, for the same reason.
  CUTE_DEVICE void collect_sums(float (&sum)[2], Rescale const& rescale) {
    if constexpr (Traits::kMmaSum) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        sum[r] = fmaf(values(r, kColumns), rescale.factor[r], sum[r]);
        values(r, kColumns) *= 0.f;  // storing a constant here makes ptxas serialise every wgmma
      }
    }
  }

  CUTE_DEVICE void rescale(Rescale const& rescale) {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      CUTE_UNROLL
      for (int c = 0; c < kColumns; ++c) values(r, c) *= rescale.factor[r];
      if (kParks) parked_scale[r] *= rescale.factor[r];
    }
  }

  CUTE_DEVICE void park(int block) {
    if (parked) {
      exchange<true, true>();
    } else {
      tma_store_wait<0>();  // the previous tile's output leaves through the same buffer
      __syncwarp();
      exchange<false, true>();
    }
    parked_scale[0] = parked_scale[1] = 1.f;
    plan_park(block);
    parked = true;
  }

  // Brings the whole output back into `values`.
  CUTE_DEVICE void gather() {
    if (kParks && parked) exchange<true, false>();
  }

 private:
  // Chooses the block at which the output is next parked. Blocks count down; if few would follow, it is not parked.
  CUTE_DEVICE void plan_park(int block) {
    constexpr int few = Traits::kParkBlocks / (Traits::kQuantized ? 2 : 4);  // a V without its mean adds up more slowly
    next_park = block >= Traits::kParkBlocks + few ? block - Traits::kParkBlocks : -1;
  }

  template <bool Fetch, bool Put>
  CUTE_DEVICE void exchange() {
    uint4* slots = reinterpret_cast<uint4*>(parking.units) + lane_index();
    CUTE_UNROLL
    for (int slot = 0; slot < kColumns / 4; ++slot) {
      uint4 four = Fetch ? slots[32 * slot] : uint4{};
      uint32_t* words = &four.x;
      CUTE_UNROLL
      for (int w = 0; w < 4; ++w) {
        int const r = w % 2, c = 4 * slot + w / 2 * 2;
        if constexpr (Fetch) {
          float2 const earlier = unpack_pair<bfloat16_t>(words[w]);
          values(r, c) = fmaf(earlier.x, parked_scale[r], values(r, c));
          values(r, c + 1) = fmaf(earlier.y, parked_scale[r], values(r, c + 1));
        }
        if constexpr (Put) {
          words[w] = pack_pair<bfloat16_t>(values(r, c), values(r, c + 1));
          float2 const moved = unpack_pair<bfloat16_t>(words[w]);
          values(r, c) -= moved.x;
          values(r, c + 1) -= moved.y;
        }
      }
      if constexpr (Put) slots[32 * slot] = four;
    }
  }
};

}  // namespace fa3
