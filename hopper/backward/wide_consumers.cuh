// The consumers above head dim 128. One makes a visit's weights and keeps dV; the other makes the score gradients from
// them and keeps dK. They share out the panels of dQ.
//
// Queries are the rows of the scores. dK and dV are transposed, so a tile may have any multiple of 16 keys.
#pragma once

#include "hopper/backward/dq_sums.cuh"
#include "hopper/backward/gemms.cuh"
#include "hopper/backward/tile_end.cuh"
#include "hopper/score.cuh"

namespace fa3 {

template <class Traits, class Params, int Channels>
class WideConsumer {
 public:
  CUTE_DEVICE WideConsumer(Params const& params, typename Traits::Shared& shared, int warp)
      : params(params), shared(shared), warp(warp) {}

 protected:
  using Element = typename Traits::Element;
  using Block = Accumulator<Traits::kKeys>;
  using ScoreTile = typename Traits::ScoreTile;
  static constexpr int kBands = ceil_div(Channels, 64), kSteps = Traits::kKeys / 16;

  CUTE_DEVICE bool open_visit() {
    shared.stage_ring.wait(stage());
    first = last;
    if (first && any_lane(visit().ends_work)) return false;
    last = any_lane(visit().flags.last);
    return true;
  }

  // A value for each of this thread's two queries.
  CUTE_DEVICE float2 own_of(float const* stats) const {
    auto own = [&](int r) { return stats[QueryStats<Traits::kQueries>::place(16 * warp + fragment_row(r))]; };
    return {own(0), own(1)};
  }

  // Where this lane points stmatrix and ldmatrix, to transpose the warp's queries of the first 16 keys.
  CUTE_DEVICE uint128_t& matrix_row(ScoreTile& tile) const {
    int const lane = lane_index();
    return tile.at(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
  }

  CUTE_DEVICE void write(ScoreTile& tile, Block const& values) const {
    uint128_t* const row = &matrix_row(tile);
    CUTE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      auto word = [&](int i) {
        return pack_pair<Element>(values.data()[8 * step + 2 * i], values.data()[8 * step + 2 * i + 1]);
      };
      SM90_U16x8_STSM_T::copy(word(0), word(1), word(2), word(3), row[16 * step * ScoreTile::kPanelUnits]);
    }
  }

  // dV^T += dO^T P, or dK^T += Q^T dS.
  template <class Queries>
  CUTE_DEVICE void issue_sums(Queries const& queries, ScoreTile const& factors) {
    uint64_t const a = fresh_descriptor(queries), b = fresh_descriptor(factors);
    fence_sums();
    warpgroup_arrive();
    CUTE_UNROLL
    for (int at = 0; at < 4 * kBands; ++at) {
      int const band = at / 4, step = at % 4;
      Wgmma<Element, Traits::kKeys, false, true>::add(sums[band].data(), moved(a, queries, 16 * step, 8 * band),
                                                      moved(b, factors, 0, 2 * step), !first || step > 0);
    }
    warpgroup_commit_batch();
  }

  CUTE_DEVICE void fence_sums() {
    CUTE_UNROLL
    for (Block& band : sums) fence_registers(band);
  }

  CUTE_DEVICE void issue_panel(Accumulator<64>& dq, int panel) const {
    issue_dq<Traits>(dq, shared.ds[0], shared.k[0], 0, 64 * panel);
  }

  CUTE_DEVICE void release_dq_inputs() const {
    arrive_as_warp(shared.ds_ring.empty[0]);
    if (last) arrive_as_warp(shared.k_ring.empty[0]);
  }

  CUTE_DEVICE Visit const& visit() const { return shared.visits[count % Traits::kVisits]; }
  CUTE_DEVICE auto stage() const { return Traits::StageRing::Position::after(count); }
  CUTE_DEVICE auto dout_at() const { return Traits::DoutRing::Position::after(count); }
  CUTE_DEVICE StagedDq<Traits, Params> staged_dq() const { return {shared}; }
  CUTE_DEVICE ScoreTile& weights() const { return *reinterpret_cast<ScoreTile*>(panel_buffer<Traits>(shared, 0)); }

  Params const& params;
  typename Traits::Shared& shared;
  int warp;
  Block sums[kBands];
  uint32_t count = 0, tiles = 0;  // the visits and the tiles that are done
  bool first, last = true;        // whether this visit is its tile's first, and its last
};

template <class Traits, class Params>
class ValueConsumer : public WideConsumer<Traits, Params, Traits::kValueDim> {
  using Base = WideConsumer<Traits, Params, Traits::kValueDim>;
  using Base::count, Base::dout_at, Base::params, Base::shared, Base::stage, Base::staged_dq, Base::visit;
  using Block = typename Base::Block;

 public:
  using Base::Base;

  CUTE_DEVICE void run() {
    for (; this->open_visit(); ++count) {
      if (this->first) shared.k_ring.wait(Cursor<1>::after(this->tiles++));
      make_weights();
      shared.dout_ring.wait(dout_at());
      shared.has_weights.wait(count % 2);
      this->issue_sums(shared.dout[dout_at().stage], this->weights());
      warpgroup_wait<0>();
      this->fence_sums();
      arrive_as_warp(shared.dout_ring.empty[dout_at().stage]);
      asm volatile("bar.sync 1, 128;");  // dQ will overwrite the weights, which all four warps were reading
      make_dq();
      if (this->last) end_tile();
    }
  }

 private:
  // With a transform, the other consumer needs the weights times their slopes. They go where it puts its results.
  CUTE_DEVICE void make_weights() {
    auto const& stats = shared.stats[stage().stage];
    float2 const lse = this->own_of(stats.lse);
    bool const partial = visit().flags.partial, is_coarse = stats.is_coarse;
    Block scores, slopes;
    issue_dots<typename Traits::Element, Traits::kHeadDim>(scores, shared.q[stage().stage], 0, shared.k[0]);
    wait_for_product<0>(scores);
    to_exponents(scores, slopes, lse);
    arrive_as_warp(shared.stage_ring.empty[stage().stage]);
    if (any_lane(partial || is_coarse)) {
      mask(scores);
      limit_to_zero(scores);
    }
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) scores.data()[i] = exp2_approx(scores.data()[i]);
    staged_dq().acquire(count, 0);
    this->write(this->weights(), scores);
    if constexpr (Traits::kTransforms) {
      // A hook's slope may be anything where its score is hidden.
      CUTE_UNROLL
      for (int i = 0; i < size(scores); ++i) slopes(i) = scores(i) == 0.f ? 0.f : slopes(i) * scores(i);
      shared.ds_ring.acquire(Cursor<1>::after(count));
      this->write(shared.ds[0], slopes);
    }
    publish_as_warp(shared.has_weights);
  }

  CUTE_DEVICE RowPlace row(int r) const { return {visit().query + 16 * this->warp + fragment_row(r), visit().head}; }

  CUTE_DEVICE void to_exponents(Block& scores, Block& slopes, float2 lse) const {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      RowPlace const place = row(r);
      int const batch = visit().batch, key = visit().key + lane_index() % 4 * 2;
      CUTE_UNROLL
      for (int c = 0; c < kColumnsPerThread<Block>; ++c) {
        if constexpr (Traits::kTransforms) {
          ScoreScale const scale = ScoreScale::of<Traits>(params.score_scale, params);
          Sloped const logit =
              transform_score<Traits, true>(params, scores(r, c) * scale.factor, batch, place, key, c / 2 * 8 + c % 2);
          scores(r, c) = fmaf(logit.value, scale.gain, -(&lse.x)[r]);
          slopes(r, c) = logit.slope;
        } else {
          scores(r, c) = fmaf(scores(r, c), params.score_gain, -(&lse.x)[r]);
        }
      }
    }
  }

  CUTE_DEVICE void mask(Block& scores) const {
    Visit const& at = visit();
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      uint32_t hidden = row(r).token < at.sequence.queries ? 0 : ~0u;
      if constexpr (Traits::kMasked) {
        hidden |= ~UserMask<Traits::kKeys, decltype(params.mask)>{params.mask}.visible(at.batch, row(r), at.key);
      }
      Mask<Traits, false, true, Traits::kKeys>::of(at.sequence, params).apply(scores, r, row(r).token, at.key, hidden);
    }
  }

  CUTE_DEVICE void make_dq() {
    shared.ds_ring.wait(Cursor<1>::after(count));
    CUTE_UNROLL
    for (int panel = 0; panel < Traits::kPanels; panel += 2) {
      Accumulator<64> dq;
      this->issue_panel(dq, panel);
      wait_for_product<0>(dq);
      if (panel + 2 >= Traits::kPanels) this->release_dq_inputs();
      if (panel > 0) staged_dq().acquire(count, panel);
      staged_dq().stage(count, panel, dq, 16 * this->warp);
    }
  }

  CUTE_DEVICE void end_tile() {
    TileEnd<Traits, Params> const end(params, visit());
    CUTE_UNROLL
    for (int band = 0; band < Base::kBands; ++band) end.put_dv(this->sums[band], band);
    end.finish();
  }
};

template <class Traits, class Params>
class KeyConsumer : public WideConsumer<Traits, Params, Traits::kHeadDim> {
  using Base = WideConsumer<Traits, Params, Traits::kHeadDim>;
  using Base::count, Base::dout_at, Base::params, Base::shared, Base::stage, Base::staged_dq, Base::visit;
  using Block = typename Base::Block;
  using Element = typename Traits::Element;

 public:
  using Base::Base;

  CUTE_DEVICE void run() {
    for (; this->open_visit(); ++count) {
      if (this->first) shared.v_ring.wait(Cursor<1>::after(this->tiles));
      make_gradients();
      if (this->first) shared.k_ring.wait(Cursor<1>::after(this->tiles++));
      shared.ds_ring.wait(Cursor<1>::after(count));
      make_dk_and_dq();
      if (this->last) end_tile();
    }
  }

 private:
  // They lack the softmax scale, which dQ and dK get at the end.
  CUTE_DEVICE void make_gradients() {
    float2 const delta = this->own_of(shared.stats[stage().stage].delta);
    Block dweights;
    shared.dout_ring.wait(dout_at());
    issue_dots<Element, Traits::kValueDim>(dweights, shared.dout[dout_at().stage], 0, shared.v);
    wait_for_product<0>(dweights);
    arrive_as_warp(shared.dout_ring.empty[dout_at().stage]);
    if (this->last) arrive_as_warp(shared.v_ring.empty[0]);
    shared.has_weights.wait(count % 2);
    uint128_t const* const factors = &this->matrix_row(Traits::kTransforms ? shared.ds[0] : this->weights());
    CUTE_UNROLL
    for (int step = 0; step < Base::kSteps; ++step) {
      uint32_t words[4];
      SM75_U16x8_LDSM_T::copy(factors[16 * step * Base::ScoreTile::kPanelUnits], words[0], words[1], words[2],
                              words[3]);
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        float2 const factor = unpack_pair<Element>(words[i]);
        float* const pair = dweights.data() + 8 * step + 2 * i;
        pair[0] = factor.x * (pair[0] - (&delta.x)[i % 2]), pair[1] = factor.y * (pair[1] - (&delta.x)[i % 2]);
      }
    }
    FullBarrier& full = shared.ds_ring.acquire(Cursor<1>::after(count));
    this->write(shared.ds[0], dweights);
    publish_as_warp(full);
  }

  // The first panel of dQ leaves while dK is multiplied.
  CUTE_DEVICE void make_dk_and_dq() {
    Accumulator<64> dq;
    auto stage_panel = [&](int panel) {
      staged_dq().acquire(count, panel);
      staged_dq().stage(count, panel, dq, 16 * this->warp);
    };
    if (Traits::kPanels > 1) this->issue_panel(dq, 1);
    this->issue_sums(shared.q[stage().stage], shared.ds[0]);
    if constexpr (Traits::kPanels > 1) {
      wait_for_product<1>(dq);
      stage_panel(1);
    }
    if (Traits::kPanels > 3) this->issue_panel(dq, 3);
    warpgroup_wait<0>();
    this->fence_sums();
    arrive_as_warp(shared.stage_ring.empty[stage().stage]);
    this->release_dq_inputs();
    if constexpr (Traits::kPanels > 3) {
      fence_registers(dq);
      stage_panel(3);
    }
  }

  CUTE_DEVICE void end_tile() {
    TileEnd<Traits, Params> const end(params, visit());
    CUTE_UNROLL
    for (int band = 0; band < Base::kBands; ++band) end.put_dk(this->sums[band], band);
    end.finish();
  }
};

}  // namespace fa3
