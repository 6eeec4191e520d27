// Normalises and stores a warp's 16 rows. Warps do not wait for each other.
#pragma once

#include "csrc/cutlass_kernels/tma.cuh"
#include "hopper/forward/traits.cuh"

namespace fa3 {

template <class Traits, class Params>
struct Epilogue {
  using OutTile = typename Traits::OutTile;
  static constexpr int kPanelColumns = 64;

  Params const& params;
  typename Traits::Shared& shared;
  Seat seat;

  CUTE_DEVICE void store(WorkTile const& tile, typename Traits::Values const& values,
                         typename Traits::RowSoftmax const& softmax) const {
    float total[2], scale[2];
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      total[r] = Traits::kMmaSum ? softmax.sum[r] : reduce_row(softmax.sum[r], [](float a, float b) { return a + b; });
      scale[r] = softmax.normalizer(total[r]) * tile.out_scale;
    }
    // What the quantiser took out of V.
    auto const* means = reinterpret_cast<float2 const*>(for_head(params.v_means, tile.batch, tile.kv_head));
    if (Traits::kQuantized) means += lane_index() % 4;
    store_rows({tile.batch, tile.head, tile.row + seat.row(), 0}, [&](int r, int c) {
      float2 pair{values(r, c) * scale[r], values(r, c + 1) * scale[r]};
      if constexpr (Traits::kQuantized) {
        float2 const mean = means[2 * c];
        float const seen = total[r] != 0.f;
        pair = {fmaf(mean.x, seen, pair.x), fmaf(mean.y, seen, pair.y)};
      }
      return pack_pair<typename Traits::Output>(pair.x, pair.y);
    });
    if (params.lse != nullptr) store_lse(tile, softmax, total);
  }

  // Called a step ahead of store(), which would otherwise wait for V's means.
  CUTE_DEVICE void prefetch(WorkTile const& tile) const {
    if constexpr (Traits::kQuantized) {
      float const* part = for_head(params.v_means, tile.batch, tile.kv_head) + lane_index() * 8 % Traits::kDim;
      asm volatile("prefetch.global.L1 [%0];" ::"l"(part));
    }
  }

  // Waits until the copy engine has read this warp's staging buffers.
  CUTE_DEVICE void drain() const { tma_store_wait<0>(); }

 private:
  using Panel = SharedTile<16, 128>;

  CUTE_DEVICE Panel& staging(int panel) const {
    void* const start = panel < OutTile::kPanels ? shared.out[4 * seat.group + seat.warp].panel(panel)
                                                 : shared.q[seat.group].panel(panel - OutTile::kPanels, 16 * seat.warp);
    return *static_cast<Panel*>(start);
  }

  template <class Word>
  CUTE_DEVICE void store_rows(TileOrigin to, Word word) const {
    int const lane = lane_index();
    drain();
    __syncwarp();
    CUTE_UNROLL
    for (int column = 0; column < Traits::kDim; column += 16) {
      if (Traits::kQuantized && Traits::kDim > 128 && column > 0 && column % 64 == 0)
        __syncwarp();  // or all the means load at once, and spill
      int const c = column / 4;
      SM90_U32x4_STSM_N::copy(word(0, c), word(1, c), word(0, c + 2), word(1, c + 2),
                              staging(column / kPanelColumns).at(lane % 16, column % kPanelColumns / 8 + lane / 16));
    }
    tma_store_fence();
    __syncwarp();
    if (elect_one_sync()) {
      CUTE_UNROLL
      for (to.column = 0; to.column < Traits::kDim; to.column += kPanelColumns) {
        store_panel(params.out, &staging(to.column / kPanelColumns), to, CacheHint::EVICT_FIRST);
      }
      tma_store_arrive();
    }
  }

  CUTE_DEVICE void store_lse(WorkTile const& tile, typename Traits::RowSoftmax const& softmax,
                             float const (&total)[2]) const {
    float* rows = static_cast<float*>(params.lse) + (int64_t(tile.batch) * params.heads + tile.head) * params.queries;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      int const row = tile.row + seat.row() + fragment_row(r);
      if (lane_index() % 4 != 0 || row >= tile.sequence.queries) continue;
      // The quantiser left the share of K's mean there.
      rows[row] = softmax.log_sum_exp(r, total[r]) + (Traits::kQuantized ? rows[row] : 0.f);
    }
  }
};

}  // namespace fa3
