// A consumer warpgroup: one stream of visits that runs on across tiles.
//
// While it turns one visit's scores into gradients, the other consumer has the tensor cores.
#pragma once

#include "hopper/backward/dq_sums.cuh"
#include "hopper/backward/gemms.cuh"
#include "hopper/backward/gradients.cuh"

namespace fa3 {

template <class Traits, class Params>
class BackwardConsumer {
 public:
  CUTE_DEVICE BackwardConsumer(Params const& params, typename Traits::Shared& shared, int group, int warp)
      : params(params),
        shared(shared),
        group(group),
        warp(warp),
        gemms{group},
        staged_dq{params, shared},
        direct_dq{params} {}

  CUTE_DEVICE void run() {
    while (open_visit()) {
      ScoreGradients<Traits, Params> block;
      compute_gradients(block);
      if constexpr (Traits::kSharesKeys) {
        multiply_shared(block);
      } else if constexpr (Traits::kAlternates) {
        multiply_alternating(block);
      } else {
        multiply_halves(block);
      }
      close_visit();
    }
    finish_work();
  }

 private:
  using Gemms = BackwardGemms<Traits>;
  using LaggedPosition = typename Traits::LaggedRing::Position;

  CUTE_DEVICE void finish_work() {
    if constexpr (Traits::kSharesKeys) {
      direct_dq.pass_turn();
    } else {
      if (count > 0) trailing_dq();
      if (!Traits::kAlternates || count % 2 == group) staged_dq.stop(count);
    }
  }

  CUTE_DEVICE bool open_visit() {
    shared.stage_ring.wait(stage);
    if (any_lane(visit().ends_work)) return false;
    if (any_lane(visit().first)) {
      shared.k_ring.wait(LaggedPosition::after(tiles));
      gemms.hold_keys(shared.k[LaggedPosition::after(tiles).stage], own_key());
      shared.v_ring.wait(Cursor<1>::after(tiles));
    }
    return true;
  }

  CUTE_DEVICE void compute_gradients(ScoreGradients<Traits, Params>& block) {
    typename Gemms::Block scores, dweights;
    gemms.issue_scores(scores, shared.k[LaggedPosition::after(tiles).stage], shared.q[stage.stage]);
    gemms.issue_dweights(dweights, shared.v, shared.dout[stage.stage]);
    block.compute(params, visit(), own_key(), shared.stats[stage.stage], scores, dweights);
    release(shared.v_ring.empty[0], visit().last);

    int const lane = lane_index();
    auto& tile = ds_tile(count);
    FullBarrier& full = ds_ring().acquire(ds_at(count));
    CUTE_UNROLL
    for (int step = 0; step < Traits::kQueries / 16; ++step) {
      auto& words = block.gradients;
      uint32_t const address = tile.address(own_key() + lane % 16, lane / 16, 0, 2 * step);
      SM90_U32x4_STSM_N::copy(words(0, step), words(1, step), words(2, step), words(3, step),
                              *static_cast<uint128_t*>(__cvta_shared_to_generic(address)));
    }
    tma_store_fence();
    __syncwarp();
    release(full);
  }

  CUTE_DEVICE void multiply_alternating(ScoreGradients<Traits, Params>& block) {
    issue_dv(block);
    issue_dk(block);
    finish_sums();
    if (count > 0) trailing_dq();
  }

  // This group's share of the dQ of the visit before.
  CUTE_DEVICE void trailing_dq() {
    if (Traits::kAlternates && count % 2 == group) return release_keys();
    int const first_chunk = Traits::kAlternates ? 0 : group;
    Accumulator<Traits::kAlternates ? 128 : 64> dq;
    ds_ring().wait(ds_at(count - 1));
    issue_dq(dq, first_chunk);
    finish_dq<0>(dq);
    release_dq_inputs();
    staged_dq.stage(count - 1, dq, first_chunk, warp);
  }

  // The very first visit has none before it. Its dQ is of whatever the buffers hold, and goes nowhere.
  CUTE_DEVICE void multiply_halves(ScoreGradients<Traits, Params>& block) {
    Accumulator<64> dq;
    if (count > 0) ds_ring().wait(ds_at(count - 1));
    issue_dq(dq, group);
    issue_dv(block);
    issue_dk(block);
    finish_dq<2>(dq);
    if (count > 0) {
      release_dq_inputs();
      staged_dq.stage(count - 1, dq, group, warp);
    }
    finish_sums();
  }

  // The first chunk of dQ leaves while dV is multiplied.
  CUTE_DEVICE void multiply_shared(ScoreGradients<Traits, Params>& block) {
    Accumulator<64> dq;
    direct_dq.pass_turn();
    ds_ring().wait(ds_at(count));
    issue_dq(dq, 2 * group);
    issue_dv(block);
    finish_dq<1>(dq);
    // Always true. But without a branch ptxas moves this past the next multiply, and spills.
    if (params.heads != 0) direct_dq.add(dq, visit(), 2 * group, warp);
    warpgroup_wait<0>();  // frees the weights' registers
    issue_dq(dq, 2 * group + 1);
    issue_dk(block);
    finish_dq<1>(dq);
    release_dq_inputs();
    finish_sums();
    direct_dq.add(dq, visit(), 2 * group + 1, warp);
  }

  CUTE_DEVICE void issue_dv(ScoreGradients<Traits, Params>& block) {
    gemms.issue_sums(dv, block.weights, shared.dout[stage.stage], !any_lane(visit().first));
  }

  CUTE_DEVICE void issue_dk(ScoreGradients<Traits, Params>& block) {
    gemms.issue_sums(dk, block.gradients, shared.q[stage.stage], !any_lane(visit().first));
  }

  CUTE_DEVICE void finish_sums() {
    warpgroup_wait<0>();
    fence_registers(dk);
    fence_registers(dv);
    release(shared.stage_ring.empty[stage.stage]);
  }

  template <class Values>
  CUTE_DEVICE void issue_dq(Values& dq, int first_chunk) const {
    using Layout = Scratch<Traits, Params>;
    gemms.issue_dq(dq, ds_tile(count - Traits::kLag), shared.k[LaggedPosition::after(dq_tiles).stage],
                   Layout::chunk_row(first_chunk), Layout::chunk_channel(first_chunk));
  }

  template <int IssuedSince, class Values>
  static CUTE_DEVICE void finish_dq(Values& dq) {
    warpgroup_wait<IssuedSince>();
    fence_registers(dq);
  }

  CUTE_DEVICE void release_dq_inputs() {
    release(ds_ring().empty[ds_at(count - Traits::kLag).stage]);
    release_keys();
  }

  CUTE_DEVICE void release_keys() {
    bool const last = any_lane(shared.visits[(count - Traits::kLag) % 8].last);
    release(shared.k_ring.empty[LaggedPosition::after(dq_tiles).stage], last);
    dq_tiles += last;
  }

  CUTE_DEVICE void close_visit() {
    if (any_lane(visit().last)) {
      store(dv, 1.f, params.dv);
      store(dk, params.score_scale, params.dk);
      ++tiles;
    }
    stage.advance();
    ++count;
  }

  template <class Gradient>
  CUTE_DEVICE void store(typename Gemms::Sums const& sums, float scale, Gradient const& to) const {
    Visit const& at = visit();
    store_gradient<typename Traits::Element>(sums, scale, to, at.batch, at.kv_head,
                                             {at.sequence.k_start, at.sequence.keys}, at.key + own_key(),
                                             gemms.first_channel());
  }

  // Each warp does so for itself.
  static CUTE_DEVICE void release(EmptyBarrier& empty, bool condition = true) {
    empty.arrive(0, condition && lane_index() == 0);
  }

  CUTE_DEVICE Visit const& visit() const { return shared.visits[count % 8]; }
  CUTE_DEVICE int own_key() const { return gemms.first_key() + 16 * warp; }
  CUTE_DEVICE auto& ds_ring() const { return shared.ds_ring[Traits::kSharesKeys ? group : 0]; }
  CUTE_DEVICE auto& ds_tile(uint32_t nth) const { return shared.ds[Traits::kSharesKeys ? group : nth % 2]; }
  static CUTE_DEVICE LaggedPosition ds_at(uint32_t nth) { return LaggedPosition::after(nth); }

  Params const& params;
  typename Traits::Shared& shared;
  int group, warp;
  Gemms gemms;
  StagedDq<Traits, Params> staged_dq;
  DirectDq<Traits, Params> direct_dq;
  typename Gemms::Sums dk, dv;
  typename Traits::StageRing::Position stage;
  uint32_t count = 0, tiles = 0, dq_tiles = 0;  // the visits and the tiles that are done, and those whose dQ is too
};

}  // namespace fa3
