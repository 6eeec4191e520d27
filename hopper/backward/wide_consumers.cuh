// The consumers above head dim 128. One makes a visit's weights and keeps dV; the other makes the score gradients from
// them and keeps dK. They share out the panels of dQ. Where there is room, the first one's panels trail by a visit, so
// that it makes the next weights in place of waiting for the score gradients.
//
// Queries are the rows of the scores. dK and dV are transposed, so a tile may have any multiple of 16 keys.
#pragma once

#include "hopper/backward/dq_sums.cuh"
#include "hopper/backward/gemms.cuh"
#include "hopper/backward/tile_end.cuh"
#include "hopper/dropout.cuh"
#include "hopper/score.cuh"

namespace fa3 {

template <class Traits, class Params, bool KeepsDk>
class WideConsumer {
 public:
  CUTE_DEVICE WideConsumer(Params const& params, typename Traits::Shared& shared, int warp)
      : params(params), shared(shared), warp(warp) {}

 protected:
  using Element = typename Traits::Element;
  using Block = Accumulator<Traits::kKeys>;
  using ScoreTile = typename Traits::ScoreTile;
  static constexpr int kBands = ceil_div(KeepsDk ? Traits::kHeadDim : Traits::kValueDim, 64),
                       kSteps = Traits::kKeys / 16;

  // Whether the score gradients take other factors than the weights that multiply dO.
  static constexpr bool kHasOwnFactors = Traits::kHasSlope || Traits::kDropout;

  // Each consumer draws them for itself.
  CUTE_DEVICE KeptWeights<Traits::kKeys> kept_weights() const {
    KeptWeights<Traits::kKeys> kept;
    Visit const& at = visit();
    if constexpr (Traits::kDropout) kept.draw(params, at.batch, {at.query + 16 * warp, at.head}, at.key);
    return kept;
  }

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

  CUTE_DEVICE void stage_panel(Accumulator<64> const& dq, uint32_t nth, int panel) const {
    staged_dq().acquire(nth, panel);
    staged_dq().stage(nth, panel, dq, 16 * warp);
  }

  CUTE_DEVICE void release_gradients() const { arrive_as_warp(shared.ds_ring.empty[0]); }

  // Adds to the sums, and makes every other panel of a visit's dQ from `First` on. The first of them leaves while the
  // sums are multiplied. `done` is the barrier that frees their block of queries.
  template <int First, class Queries>
  CUTE_DEVICE void multiply(Queries const& queries, ScoreTile const& factors, uint32_t nth, EmptyBarrier& done) {
    constexpr bool has_first = First < Traits::kPanels, has_second = First + 2 < Traits::kPanels;
    constexpr bool frees_early = !KeepsDk && !has_second;  // dK reads the score gradients too
    Accumulator<64> dq;
    if (has_first) issue_panel(dq, First);
    issue_sums(queries, factors);
    if (has_first) wait_for_product<1>(dq);
    if (frees_early) release_gradients();
    if (has_first) stage_panel(dq, nth, First);
    if (has_second) issue_panel(dq, First + 2);
    finish_sums(done);
    if (!frees_early) release_gradients();
    if (has_second) fence_registers(dq), stage_panel(dq, nth, First + 2);
  }

  CUTE_DEVICE void finish_sums(EmptyBarrier& done) {
    warpgroup_wait<0>();
    fence_sums();
    arrive_as_warp(done);
  }

  CUTE_DEVICE Visit const& visit() const { return shared.visits[count % Traits::kVisits]; }
  CUTE_DEVICE auto stage() const { return Traits::StageRing::Position::after(count); }
  CUTE_DEVICE auto dout_at() const { return Traits::DoutRing::Position::after(count); }
  CUTE_DEVICE StagedDq<Traits, Params> staged_dq() const { return {shared}; }
  CUTE_DEVICE ScoreTile& weights() const {
    return Traits::kDqTrails ? shared.ds[Traits::kDqTrails] : *reinterpret_cast<ScoreTile*>(shared.dq[0]);
  }

  Params const& params;
  typename Traits::Shared& shared;
  int warp;
  Block sums[kBands];
  uint32_t count = 0, tiles = 0;  // the visits and the tiles that are done
  bool first, last = true;        // whether this visit is its tile's first, and its last
};

template <class Traits, class Params>
class ValueConsumer : public WideConsumer<Traits, Params, false> {
  using Base = WideConsumer<Traits, Params, false>;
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
      auto& dout = shared.dout[dout_at().stage];
      EmptyBarrier& done = shared.dout_ring.empty[dout_at().stage];
      if (Traits::kDqTrails && !this->first) {
        this->template multiply<kFirstPanel>(dout, this->weights(), count - 1, done);
      } else {
        this->issue_sums(dout, this->weights());
        this->finish_sums(done);
      }
      NamedBarriers<1, 128>::wait();  // all four warps were reading the weights, which will now be overwritten
      if (!Traits::kDqTrails || this->last) make_dq();
      if (this->last) end_tile();
    }
  }

 private:
  using Bias = BiasBlock<Traits, Traits::kKeys>;
  static constexpr int kFirstPanel = Traits::kDqTrails ? 1 : 0;  // of an odd number, the one that trails has the fewer

  // The other consumer needs all the weights, times any slopes. If those differ, they go where it puts its results.
  CUTE_DEVICE void make_weights() {
    auto const& stats = shared.stats[stage().stage];
    float2 const lse = this->own_of(stats.lse);
    bool const partial = visit().flags.partial, is_coarse = stats.is_coarse;
    Block scores, slopes;
    Bias bias;
    if constexpr (Traits::kHasBias) {
      Visit const& at = visit();
      bias.load(params, at.batch, [&](int row) { return RowPlace{at.query + 16 * this->warp + row, at.head}; }, at.key);
    }
    issue_dots<typename Traits::Element, Traits::kHeadDim>(scores, shared.q[stage().stage], 0, shared.k[0]);
    auto const kept = this->kept_weights();
    wait_for_product<0>(scores);
    to_exponents(scores, slopes, bias, lse);
    arrive_as_warp(shared.stage_ring.empty[stage().stage]);
    if (any_lane(partial || is_coarse)) {
      mask(scores);
      limit_to_zero(scores);
    }
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) scores.data()[i] = exp2_approx(scores.data()[i]);
    if constexpr (!Traits::kDqTrails) {
      staged_dq().acquire(count, 0);
    } else if (!this->first) {  // the other consumer has then read the last weights
      shared.ds_ring.wait(Cursor<1>::after(count - 1));
    }
    if constexpr (Traits::kDropout) {
      this->write(this->weights(), kept.of(scores));
    } else {
      this->write(this->weights(), scores);
    }
    if constexpr (Base::kHasOwnFactors) {
      // A hook's slope may be anything where its score is hidden.
      CUTE_UNROLL
      for (int i = 0; Traits::kHasSlope && i < size(scores); ++i)
        slopes(i) = scores(i) == 0.f ? 0.f : slopes(i) * scores(i);
      shared.ds_ring.acquire(Cursor<1>::after(count));
      this->write(shared.ds[0], Traits::kHasSlope ? slopes : scores);
    }
    publish_as_warp(shared.has_weights);
  }

  CUTE_DEVICE RowPlace row(int r) const { return {visit().query + 16 * this->warp + fragment_row(r), visit().head}; }

  CUTE_DEVICE void to_exponents(Block& scores, Block& slopes, Bias const& bias, float2 lse) const {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      RowPlace const place = row(r);
      int const batch = visit().batch, key = visit().key + lane_index() % 4 * 2;
      CUTE_UNROLL
      for (int c = 0; c < kColumnsPerThread<Block>; ++c) {
        if constexpr (Traits::kHasSlope) {
          ScoreScale const scale = ScoreScale::of<Traits>(params.score_scale, params);
          Sloped const logit = transform_score<Traits, true>(params, scores(r, c) * scale.factor, bias(r, c), batch,
                                                             place, key, c / 2 * 8 + c % 2);
          scores(r, c) = fmaf(logit.value, scale.gain, -(&lse.x)[r]);
          slopes(r, c) = logit.slope;
        } else {
          scores(r, c) = plain_exponent<Traits>(params, scores(r, c), bias(r, c), (&lse.x)[r]);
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
        hidden |= ~UserMask<Traits, Traits::kKeys, Params>{params}.visible(at.batch, row(r), at.key);
      }
      Mask<Traits, false, true, Traits::kKeys>::of(at.sequence, params).apply(scores, r, row(r).token, at.key, hidden);
    }
  }

  CUTE_DEVICE void make_dq() {
    shared.ds_ring.wait(Cursor<1>::after(count));
    CUTE_UNROLL
    for (int panel = kFirstPanel; panel < Traits::kPanels; panel += 2) {
      Accumulator<64> dq;
      this->issue_panel(dq, panel);
      wait_for_product<0>(dq);
      if (panel + 2 >= Traits::kPanels) release_dq_inputs();
      this->stage_panel(dq, count, panel);
    }
    if (kFirstPanel >= Traits::kPanels) release_dq_inputs();
  }

  CUTE_DEVICE void release_dq_inputs() const {
    this->release_gradients();
    if (this->last) arrive_as_warp(shared.k_ring.empty[0]);
  }

  CUTE_DEVICE void end_tile() {
    TileEnd<Traits, Params> const end{params, visit()};
    CUTE_UNROLL
    for (int band = 0; band < Base::kBands; ++band) end.put_dv(this->sums[band], band);
  }
};

template <class Traits, class Params>
class KeyConsumer : public WideConsumer<Traits, Params, true> {
  using Base = WideConsumer<Traits, Params, true>;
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
      this->template multiply<!Traits::kDqTrails>(shared.q[stage().stage], shared.ds[0], count,
                                                  shared.stage_ring.empty[stage().stage]);
      if (this->last) arrive_as_warp(shared.k_ring.empty[0]), end_tile();
    }
  }

 private:
  // They lack the softmax scale, which dQ and dK get at the end.
  CUTE_DEVICE void make_gradients() {
    float2 const delta = this->own_of(shared.stats[stage().stage].delta);
    Block dweights;
    shared.dout_ring.wait(dout_at());
    issue_dots<Element, Traits::kValueDim>(dweights, shared.dout[dout_at().stage], 0, shared.v);
    auto const kept = this->kept_weights();
    wait_for_product<0>(dweights);
    CUTE_UNROLL
    for (int i = 0; Traits::kDropout && i < size(dweights); ++i) {
      dweights(i) = kept.undo(params, dweights(i), i % 2, i / 2);
    }
    arrive_as_warp(shared.dout_ring.empty[dout_at().stage]);
    if (this->last) arrive_as_warp(shared.v_ring.empty[0]);
    shared.has_weights.wait(count % 2);
    uint128_t const* const factors = &this->matrix_row(Base::kHasOwnFactors ? shared.ds[0] : this->weights());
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

  CUTE_DEVICE void end_tile() {
    TileEnd<Traits, Params> const end{params, visit()};
    CUTE_UNROLL
    for (int band = 0; band < Base::kBands; ++band) end.put_dk(this->sums[band], band);
  }
};

}  // namespace fa3
