// Where a consumer warp leaves its dK and dV at the end of a tile: in the tensors, or in the sums of a divided tile.
#pragma once

#include "hopper/backward/stores.cuh"
#include "hopper/backward/traits.cuh"

namespace fa3 {

template <class Traits, class Params>
struct TileEnd {
  Params const& params;
  Visit const& visit;

  template <class Values>
  CUTE_DEVICE void put_dk(Values const& values, int band) const {
    put(values, band, params.score_scale, params.dk, sums().dk);
  }

  template <class Values>
  CUTE_DEVICE void put_dv(Values const& values, int band) const {
    put(values, band, Traits::kDropout ? params.out_scale : 1.f, params.dv, sums().dv);
  }

 private:
  template <class Values, class Gradient, class Sums>
  CUTE_DEVICE void put(Values const& values, int band, float scale, Gradient const& tensor, Sums& sums) const {
    if (!any_lane(visit.part.divided())) {
      Span const keys{visit.sequence.k_start, visit.sequence.keys};
      return store_band<Traits>(values, scale, tensor, visit.batch, visit.kv_head, keys, visit.key, band, 0);
    }
    float4* const to = &sums.pieces[band][0][0][threadIdx.x % 128];
    CUTE_UNROLL
    for (int i = 0; i < size(values) / 4; ++i) {
      float const* own = values.data() + 4 * i;
      if constexpr (Traits::kDeterministic) {
        to[128 * i] = {own[0], own[1], own[2], own[3]};
      } else {
        asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + 128 * i), "f"(own[0]),
                     "f"(own[1]), "f"(own[2]), "f"(own[3]));
      }
    }
  }

  CUTE_DEVICE auto& sums() const { return Scratch<Traits, Params>{params}.tile_sums(visit.part.slot); }
};

}  // namespace fa3
