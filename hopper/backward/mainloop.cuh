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
      : params(params), shared(shared), group(group), warp(warp), gemms{group}, dq_sums{params, shared, group, warp} {}

  CUTE_DEVICE void run() {
    Turns const turns{group};
    if (Traits::kTurns) turns.start();
    while (open_visit()) {
      ScoreGradients<Traits, Params> block;
      compute_gradients(block);
      dq_sums.pass_turn();
      // The very first visit has none before it. Its dQ is of whatever the buffers hold, and goes nowhere.
      bool const has_dq = count >= Traits::kLag, keep = !any_lane(visit().first);
      if (has_dq) ds_ring().wait(ds_at(count - Traits::kLag));
      if (Traits::kTurns) turns.take();
      Accumulator<64> dq;
      issue_dq(dq, 0);
      gemms.issue_sums(dv, block.weights, shared.dout[stage.stage], keep);
      if constexpr (Traits::kOwnChunks == 2) {
        if (Traits::kTurns) turns.pass();
        finish_dq<1>(dq, 0, has_dq);
        warpgroup_wait<0>();  // frees the weights' registers
        issue_dq(dq, 1);
      }
      gemms.issue_sums(dk, block.gradients, shared.q[stage.stage], keep);
      if (Traits::kTurns && Traits::kOwnChunks == 1) turns.pass();
      finish_dq<3 - Traits::kOwnChunks>(dq, Traits::kOwnChunks - 1, has_dq);
      close_visit();
    }
    if (Traits::kLag && count > 0) last_dq();
    dq_sums.drain();
  }

 private:
  using Gemms = BackwardGemms<Traits>;
  using LaggedPosition = typename Traits::LaggedRing::Position;

  CUTE_DEVICE bool open_visit() {
    shared.stage_ring.wait(stage);
    if (any_lane(visit().ends_work)) return false;
    if (any_lane(visit().first)) {
      shared.k_ring.wait(LaggedPosition::after(tiles));
      shared.v_ring.wait(Cursor<1>::after(tiles));
    }
    return true;
  }

  CUTE_DEVICE void compute_gradients(ScoreGradients<Traits, Params>& block) {
    typename Gemms::Block scores, dweights;
    gemms.template issue_block<Traits::kHeadDim>(scores, shared.k[LaggedPosition::after(tiles).stage],
                                                 shared.q[stage.stage]);
    gemms.template issue_block<Traits::kValueDim>(dweights, shared.v, shared.dout[stage.stage]);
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
    reinterpret_cast<EmptyBarrier&>(full).arrive(0, lane == 0);
  }

  CUTE_DEVICE void issue_dq(Accumulator<64>& dq, int own_chunk) const {
    using Layout = Scratch<Traits, Params>;
    int const chunk = group * Traits::kOwnChunks + own_chunk;
    gemms.issue_dq(dq, ds_tile(count - Traits::kLag), shared.k[LaggedPosition::after(dq_tiles).stage],
                   Layout::chunk_row(chunk), Layout::chunk_channel(chunk));
  }

  template <int IssuedSince>
  CUTE_DEVICE void finish_dq(Accumulator<64>& dq, int own_chunk, bool has_dq) {
    warpgroup_wait<IssuedSince>();
    fence_registers(dq);
    if (!has_dq) return;
    Visit const& source = shared.visits[(count - Traits::kLag) % 8];
    if (own_chunk == Traits::kOwnChunks - 1) {
      bool const last = any_lane(source.last);
      release(ds_ring().empty[ds_at(count - Traits::kLag).stage]);
      release(shared.k_ring.empty[LaggedPosition::after(dq_tiles).stage], last);
      dq_tiles += last;
    }
    dq_sums.add(dq, source, own_chunk);
  }

  CUTE_DEVICE void close_visit() {
    warpgroup_wait<0>();
    fence_registers(dk);
    fence_registers(dv);
    release(shared.stage_ring.empty[stage.stage]);
    if (any_lane(visit().last)) {
      store(dv, 1.f, params.dv);
      store(dk, params.score_scale, params.dk);
      ++tiles;
    }
    stage.advance();
    ++count;
  }

  CUTE_DEVICE void last_dq() {
    Accumulator<64> dq;
    dq_sums.pass_turn();
    ds_ring().wait(ds_at(count - 1));
    issue_dq(dq, 0);
    finish_dq<0>(dq, 0, true);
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
  DqSums<Traits, Params> dq_sums;
  typename Gemms::Sums dk, dv;
  typename Traits::StageRing::Position stage;
  uint32_t count = 0, tiles = 0, dq_tiles = 0;  // the visits and the tiles that are done, and those whose dQ is too
};

}  // namespace fa3
