// Normalises and stores a warp's 16 rows. Warps do not wait for each other.
#pragma once

#include "hopper/forward/rows_io.cuh"
#include "hopper/forward/traits.cuh"

namespace fa3 {

template <class Traits, class Params>
struct Epilogue {
  using OutTile = typename Traits::OutTile;
  using RowSoftmax = typename Traits::RowSoftmax;
  using Io = RowsIo<Traits, Params>;
  using Panel = typename Io::Panel;
  static constexpr int kPanelColumns = Io::kPanelColumns;

  Params const& params;
  typename Traits::Shared& shared;
  Seat seat;

  CUTE_DEVICE void store(WorkTile const& tile, typename Traits::Values const& values, RowSoftmax const& softmax) const {
    float total[2], scale[2], lse[2];
    float share[2];  // of the denominator that is the keys'
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      total[r] = Traits::kMmaSum ? softmax.sum[r] : reduce_row(softmax.sum[r], [](float a, float b) { return a + b; });
      scale[r] = softmax.normalizer(total[r]) * tile.out_scale;
      share[r] = total[r] != 0.f;
      if constexpr (Traits::kSinks) {
        lse[r] = keys_lse(tile, softmax, r, total[r]);
        share[r] = add_sink(lse[r], sinks()[place(tile, fragment_row(r)).head]);
        scale[r] *= share[r];
      }
    }
    // What the quantiser took out of V.
    auto const* means = reinterpret_cast<float2 const*>(for_head(params.v_means, tile.batch, tile.kv_head));
    if (Traits::kQuantized) means += lane_index() % 4;
    stage_rows([&](int r, int c) {
      float2 pair{values(r, c) * scale[r], values(r, c + 1) * scale[r]};
      if constexpr (Traits::kQuantized) {
        float2 const mean = means[2 * c];
        pair = {fmaf(mean.x, share[r], pair.x), fmaf(mean.y, share[r], pair.y)};
      }
      return pack_pair<typename Traits::Output>(pair.x, pair.y);
    });
    Io{params}.store_output(tile, seat.row(), [&](int panel) -> Panel& { return staging(panel); });
    if (params.lse == nullptr) return;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      RowPlace const row = place(tile, fragment_row(r));
      if (lane_index() % 4 != 0 || row.token >= tile.sequence.queries) continue;
      stored_lse(tile, row) = Traits::kSinks ? lse[r] : keys_lse(tile, softmax, r, total[r]);
    }
  }

  // Called a step ahead of store(), which would otherwise wait for V's means and the sinks.
  CUTE_DEVICE void prefetch(WorkTile const& tile) const {
    auto fetch = [](float const* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); };
    if (Traits::kQuantized)
      fetch(for_head(params.v_means, tile.batch, tile.kv_head) + lane_index() * 8 % Traits::kValueDim);
    if (Traits::kSinks) fetch(sinks() + tile.head);
  }

  // Waits until the copy engine has read this warp's staging buffers.
  CUTE_DEVICE void drain() const { tma_store_wait<0>(); }

 private:
  CUTE_DEVICE RowPlace place(WorkTile const& tile, int row) const {
    return place_in<Traits>(tile, params, seat.row() + row);
  }

  CUTE_DEVICE float const* sinks() const { return static_cast<float const*>(params.sinks); }

  CUTE_DEVICE float& stored_lse(WorkTile const& tile, RowPlace row) const {
    int64_t const line = (Traits::kRagged ? 0 : int64_t(tile.batch) * params.heads) + row.head;
    return static_cast<float*>(
        params.lse)[line * params.q_lengths.tokens + (Traits::kRagged ? tile.sequence.q_start : 0) + row.token];
  }

  // The quantiser left the share of K's mean where the LSE goes.
  CUTE_DEVICE float keys_lse(WorkTile const& tile, RowSoftmax const& softmax, int r, float total) const {
    RowPlace const row = place(tile, fragment_row(r));
    bool const shifted = Traits::kQuantized && row.token < tile.sequence.queries;
    return softmax.log_sum_exp(r, total) + (shifted ? stored_lse(tile, row) : 0.f);
  }

  CUTE_DEVICE Panel& staging(int panel) const {
    void* const start = panel < OutTile::kPanels ? shared.out[4 * seat.group + seat.warp].panel(panel)
                                                 : shared.q[seat.group].panel(panel - OutTile::kPanels, 16 * seat.warp);
    return *static_cast<Panel*>(start);
  }

  template <class Word>
  CUTE_DEVICE void stage_rows(Word word) const {
    int const lane = lane_index();
    drain();
    __syncwarp();
    CUTE_UNROLL
    for (int column = 0; column < Traits::kValueDim; column += 16) {
      if (Traits::kQuantized && Traits::kValueDim > 128 && column > 0 && column % 64 == 0)
        __syncwarp();  // or all the means load at once, and spill
      int const c = column / 4;
      SM90_U32x4_STSM_N::copy(word(0, c), word(1, c), word(0, c + 2), word(1, c + 2),
                              staging(column / kPanelColumns).at(lane % 16, column % kPanelColumns / 8 + lane / 16));
    }
  }
};

}  // namespace fa3
