// Normalises and stores a warp's 16 rows. Warps do not wait for each other.
#pragma once

#include "hopper/forward/rows_io.cuh"
#include "hopper/forward/traits.cuh"
#include "hopper/split/parts.cuh"

namespace fa3 {

template <class Traits, class Params>
struct Epilogue {
  using OutTile = typename Traits::OutTile;
  using RowSoftmax = typename Traits::RowSoftmax;
  using Io = RowsIo<Traits, Params>;
  using Panel = typename Io::Panel;
  static constexpr int kPanelColumns = Io::kPanelColumns;
  static constexpr bool kAddsMeans = Traits::kQuantized && Traits::kFp8;  // of V

  Params const& params;
  typename Traits::Shared& shared;
  Seat seat;

  CUTE_DEVICE void store(WorkTile const& tile, typename Traits::Values const& values, RowSoftmax const& softmax) const {
    if constexpr (Traits::kInvariant) {
      if (any_lane(tile.split.is_folded())) return fold_part(tile, values, softmax);
    }
    if constexpr (Traits::kSplit) {
      if (any_lane(tile.split.parts > 1)) return store_part(tile, values, softmax);
    }
    if constexpr (Traits::kTracksMaxima) store_maxima(tile, softmax);
    float total[2], scale[2], lse[2] = {};
    float share[2];  // of the denominator that is the keys'
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      total[r] = row_total(softmax, r);
      scale[r] = normalizer(total[r]) * tile.out_scale;
      share[r] = total[r] != 0.f;
      if constexpr (Traits::kSinks) {
        lse[r] = keys_lse(tile, softmax, r, total[r]);
        share[r] = add_sink(lse[r], sink_of(params, place(tile, fragment_row(r)).head));
        scale[r] *= share[r];
      }
    }
    float2 const* means = own_means(tile);
    stage_rows([&](int r, int c) {
      float2 pair{values(r, c) * scale[r], values(r, c + 1) * scale[r]};
      if constexpr (kAddsMeans) {
        float2 const mean = means[2 * c];
        pair = {fmaf(mean.x, share[r], pair.x), fmaf(mean.y, share[r], pair.y)};
      }
      return pack_pair<typename Traits::Output>(pair.x, pair.y);
    });
    finish_rows(tile, [&](int r) { return Traits::kSinks ? lse[r] : keys_lse(tile, softmax, r, total[r]); });
  }

  // Called a step ahead of store(), which would otherwise wait for V's means, the sinks or the parts before.
  CUTE_DEVICE void prefetch(WorkTile const& tile) const {
    if (kAddsMeans)
      prefetch_to_l1(for_head(params.v_means, tile.batch, tile.kv_head) + lane_index() * 8 % Traits::kValueDim);
    if (Traits::kSinks) prefetch_to_l1(sink_address(params, tile.head));
    if constexpr (Traits::kInvariant) {
      if (!tile.split.is_folded() || tile.split.part == 0 || seat.row() >= rows_in<Traits>(tile, params)) return;
      CUTE_UNROLL
      for (int quad = 0; quad < kFoldedQuads; quad += 8) {
        prefetch_to_l2(folded(::min(quad + lane_index() % 8, kFoldedQuads - 1)));
      }
    }
  }

  // Waits until the copy engine has read this warp's staging buffers.
  CUTE_DEVICE void drain() const { tma_store_wait<0>(); }

 private:
  CUTE_DEVICE RowPlace place(WorkTile const& tile, int row) const { return seat.place<Traits>(tile, params, row); }

  static CUTE_DEVICE float row_total(RowSoftmax const& softmax, int r) {
    return Traits::kMmaSum ? softmax.sum[r] : softmax.row_total(r);
  }

  // What the quantiser took out of V.
  CUTE_DEVICE float2 const* own_means(WorkTile const& tile) const {
    if (!kAddsMeans) return nullptr;
    return reinterpret_cast<float2 const*>(for_head(params.v_means, tile.batch, tile.kv_head)) + lane_index() % 4;
  }

  CUTE_DEVICE void store_part(WorkTile const& tile, typename Traits::Values const& values,
                              RowSoftmax const& softmax) const {
    auto const workspace = workspace_of(params);
    int const rows = rows_in<Traits>(tile, params), slot = tile.split.slot();
    float const scale = tile.out_scale * softmax.kUnit;
    if (seat.row() + lane_index() == 0) workspace.describe(tile, rows);
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      int const row = seat.row() + fragment_row(r);
      RowWeight weight = softmax.weight(r, row_total(softmax, r));
      if (row >= rows) continue;
      if (Traits::kQuantized) weight.peak += shift(tile, r) / kLn2;
      workspace.weight(slot, row) = weight;
      auto* const to = reinterpret_cast<float2*>(workspace.sums(slot, row)) + lane_index() % 4;
      float2 const* means = own_means(tile);
      CUTE_UNROLL
      for (int c = 0; c < Traits::kValueDim / 4; c += 2) {
        float2 const mean = kAddsMeans ? means[2 * c] : float2{};
        auto sum = [&](float value, float mean) { return kAddsMeans ? fmaf(mean, weight.total, value) : value; };
        to[2 * c] = {sum(values(r, c) * scale, mean.x), sum(values(r, c + 1) * scale, mean.y)};
      }
    }
  }

  // A thread folds its own values in memory of its own: its two rows' weights, and then their sums.
  static constexpr int kFoldedQuads = 1 + Traits::kValueDim / 8;
  CUTE_DEVICE float4* folded(int quad) const {
    uint32_t const warp = blockIdx.x * Traits::kConsumerWarps + seat.row() / 16;
    return static_cast<float4*>(params.folded) + (warp * kFoldedQuads + quad) * 32 + lane_index();
  }

  CUTE_DEVICE void fold_part(WorkTile const& tile, typename Traits::Values const& values,
                             RowSoftmax const& softmax) const {
    if (any_lane(seat.row() >= rows_in<Traits>(tile, params))) return;
    float4* const kept = folded(0);
    float const scale = tile.out_scale * softmax.kUnit;
    RowWeight const own[2] = {softmax.weight(0, row_total(softmax, 0)), softmax.weight(1, row_total(softmax, 1))};
    auto own_quad = [&](int c) -> float4 {
      return {values(0, c) * scale, values(0, c + 1) * scale, values(1, c) * scale, values(1, c + 1) * scale};
    };
    auto keep = [&](RowWeight first, RowWeight second, auto quad) {
      kept[0] = {first.peak, first.total, second.peak, second.total};
      CUTE_UNROLL
      for (int c = 0; c < Traits::kValueDim / 4; c += 2) kept[(1 + c / 2) * 32] = quad(c);
    };
    if (any_lane(tile.split.part == 0)) return keep(own[0], own[1], own_quad);

    float4 const before = kept[0];
    Fold const folds[2] = {{{before.x, before.y}, own[0]}, {{before.z, before.w}, own[1]}};
    auto folded_quad = [&](int c) -> float4 {
      float4 const old = kept[(1 + c / 2) * 32], add = own_quad(c);
      return {folds[0](old.x, add.x), folds[0](old.y, add.y), folds[1](old.z, add.z), folds[1](old.w, add.w)};
    };
    if (any_lane(tile.split.part + 1 < tile.split.parts)) return keep(folds[0].weight, folds[1].weight, folded_quad);

    RowFinish const ends[2] = {{params, folds[0].weight, place(tile, fragment_row(0)).head},
                               {params, folds[1].weight, place(tile, fragment_row(1)).head}};
    stage_rows([&](int r, int c) {
      float4 const quad = folded_quad(c);
      return pack_pair<typename Traits::Output>((&quad.x)[2 * r] * ends[r].scale, (&quad.x)[2 * r + 1] * ends[r].scale);
    });
    finish_rows(tile, [&](int r) { return ends[r].lse; });
  }

  CUTE_DEVICE void store_maxima(WorkTile const& tile, RowSoftmax const& softmax) const {
    static_assert(!Traits::kSplit);
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      RowPlace const row = place(tile, fragment_row(r));
      float const largest = softmax.largest_score(r);
      if (lane_index() % 4 != 0 || row.token >= tile.sequence.queries) continue;
      maximum_beside(params, stored_lse(tile, row)) = largest + shift(tile, r);
    }
  }

  // Sends the staged rows on their way, and stores their LSE.
  template <class Lse>
  CUTE_DEVICE void finish_rows(WorkTile const& tile, Lse lse) const {
    Io{params}.store_output(tile, seat.row(), [&](int panel) -> Panel& { return staging(panel); });
    if (params.lse == nullptr) return;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      RowPlace const row = place(tile, fragment_row(r));
      if (lane_index() % 4 != 0 || row.token >= tile.sequence.queries) continue;
      stored_lse(tile, row) = lse(r);
    }
  }

  CUTE_DEVICE float& stored_lse(WorkTile const& tile, RowPlace row) const {
    return fa3::stored_lse(params, Traits::kRagged, tile.batch, tile.sequence.q_start, row);
  }

  CUTE_DEVICE float shift(WorkTile const& tile, int r) const {
    return Traits::kQuantized ? shared.shift_of(tile, seat.row() + fragment_row(r)) : 0.f;
  }

  CUTE_DEVICE float keys_lse(WorkTile const& tile, RowSoftmax const& softmax, int r, float total) const {
    return softmax.log_sum_exp(r, total) + shift(tile, r);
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
      if (kAddsMeans && Traits::kValueDim > 128 && column > 0 && column % 64 == 0)
        __syncwarp();  // or all the means load at once, and spill
      int const c = column / 4;
      SM90_U32x4_STSM_N::copy(word(0, c), word(1, c), word(0, c + 2), word(1, c + 2),
                              staging(column / kPanelColumns).at(lane % 16, column % kPanelColumns / 8 + lane / 16));
    }
  }
};

}  // namespace fa3
