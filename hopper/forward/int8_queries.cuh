// A consumer warp rounds its 16 rows of Q to INT8, each with a unit of its own.
#pragma once

#include "csrc/cutlass_kernels/quantize/rotated.cuh"
#include "hopper/forward/traits.cuh"

namespace fa3 {

template <class Traits, class Params>
struct Int8Queries {
  Params const& params;
  typename Traits::Shared& shared;
  Seat seat;
  float row_units[2], row_lengths[2];  // both times the gain

  // Whether BF16 weights and their sums hold any score of a key of that length, even if the softmax's top stays.
  CUTE_DEVICE bool fits_up_to(float key_length, typename Traits::RowSoftmax const& softmax) const {
    constexpr float slack = 48.f;  // powers of two beyond the softmax's own. The rest of the range is left to V.
    return softmax.holds({row_lengths[0] * key_length - slack, row_lengths[1] * key_length - slack});
  }

  // Leaves them in `held`, or where the registers have no room, in Q's buffer. They then come straight from L2.
  template <class Held>
  CUTE_DEVICE void round(WorkTile const& tile, Held& held) {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      int const row = 16 * seat.warp + fragment_row(r);
      uint4 units[2 * kPanels];
      load(units, tile, row);
      Rotated<Query> panels[kPanels];
      float peak = 0.f;
      CUTE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        panels[panel] = Rotated<Query>(units + 2 * panel);
        peak = panel == 0 ? panels[0].peak() : larger_magnitude(peak, panels[panel].peak());
      }
      float const unit = unit_for(reduce_row(peak, larger_magnitude), kLargestInt8);
      float const scale = (Traits::kTransforms ? 1.f : tile.scale.factor) / unit;
      row_units[r] = Traits::kTransforms ? unit : unit * tile.scale.gain;
      int squares = 0;
      CUTE_UNROLL
      for (int nth = 0; nth < 4 * kPanels; ++nth) {
        uint32_t const word = panels[nth / 4].to_int8(nth % 4, scale);
        squares = add_squares(word, squares);
        if constexpr (Traits::kAllQInRegisters) {
          held(r + nth % 2 * 2, nth / 2) = word;
        } else {
          reinterpret_cast<uint32_t*>(&shared.q[seat.group].at(row, nth))[lane_index() % 4] = word;
        }
      }
      if (Traits::kSkipsPeaks) row_lengths[r] = row_length(squares) * row_units[r];
      if (!Traits::kAllQInRegisters) __syncwarp();  // or both rows load at once, and spill
    }
    if (params.lse != nullptr || Traits::kSinks || Traits::kSplit) find_shifts(tile);
    if constexpr (!Traits::kAllQInRegisters) {
      tma_store_fence();
      NamedBarriers<3, 128>::wait(seat.group);
    }
  }

 private:
  using Query = typename Traits::Query;
  static constexpr int kPanels = ceil_div(Traits::kHeadDim, 64);

  CUTE_DEVICE void load(uint4 (&units)[2 * kPanels], WorkTile const& tile, int row) const {
    RowPlace const place = place_in<Traits>(tile, params, Traits::kGroupRows * seat.group + row);
    auto const* from = reinterpret_cast<uint4 const*>(
        row_address(params.q_rows, tile.batch, tile.sequence.q_start + place.token, place.head));
    int const present = place.token < tile.sequence.queries ? params.q_units : 0;
    CUTE_UNROLL
    for (int nth = 0; nth < 2 * kPanels; ++nth) {
      int const unit = 4 * nth + lane_index() % 4;
      if constexpr (Traits::kAllQInRegisters) {
        units[nth] = reinterpret_cast<uint4 const&>(shared.q[seat.group].at(row, unit));
      } else {
        units[nth] = unit < present ? __ldcs(from + unit) : uint4{};
      }
    }
  }

  // Taking K's mean out has lowered all of a row's scores alike. Only its LSE shows that.
  CUTE_DEVICE void find_shifts(WorkTile const& tile) const {
    auto const* mean = reinterpret_cast<uint4 const*>(for_head(params.k_means, tile.batch, tile.kv_head));
    bool const odd = lane_index() / 4 % 2;  // to the tensor cores a unit is two rows, so its mean is two columns
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      uint4 units[2 * kPanels];
      load(units, tile, 16 * seat.warp + fragment_row(r));
      float dots[4] = {};
      CUTE_UNROLL
      for (int nth = 0; nth < 2 * kPanels; ++nth) {
        uint4 const own = mean[own_unit(nth)];
        warp_mma<Query>(dots, &units[nth].x, odd ? own.y : own.x, odd ? own.w : own.z);
      }
      shared.shift_of(tile, seat.row() + fragment_row(r)) = (dots[0] + dots[3]) * params.score_scale;
    }
  }
};

}  // namespace fa3
