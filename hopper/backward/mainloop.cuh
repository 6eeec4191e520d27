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
      Gradients block;
      compute_weights(block);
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
  using Gradients = ScoreGradients<Traits, Params>;

  CUTE_DEVICE void finish_work() {
    if constexpr (Traits::kSharesKeys) {
      direct_dq.pass_turn();
    } else {
      if (has_trailing_dq()) {
        ds_ring().wait(ds_at(count - 1));
        trailing_dq();
      }
      if (!Traits::kAlternates || count % 2 == group) staged_dq.stop(count);
    }
  }

  CUTE_DEVICE bool open_visit() {
    shared.stage_ring.wait(stage);
    first = last;
    if (!first) return true;
    if (any_lane(visit().ends_work)) return false;
    shared.k_ring.wait(LaggedPosition::after(tiles));
    gemms.hold_keys(shared.k[LaggedPosition::after(tiles).stage], own_key());
    shared.v_ring.wait(Cursor<1>::after(tiles));
    return true;
  }

  // A read of shared memory would queue behind the multiplies, so the reads go first.
  CUTE_DEVICE void compute_weights(Gradients& block) {
    uchar2 const flags = reinterpret_cast<uchar2 const&>(visit().flags);
    block.lse.load(shared.stats[stage.stage].lse);
    gemms.issue_scores(block.scores, shared.k[LaggedPosition::after(tiles).stage], shared.q[stage.stage]);
    gemms.issue_dweights(block.dweights, shared.v, shared.dout[stage.stage]);
    block.weigh(params, visit(), flags.y, own_key(), shared.stats[stage.stage]);
    last = any_lane(flags.x);
  }

  // The score gradients also go to shared memory, where dQ's multiply reads them.
  template <int IssuedSince>
  CUTE_DEVICE void compute_gradients(Gradients& block) {
    int const lane = lane_index();
    if (!Traits::kLag) ds_ring().acquire(ds_at(count));
    block.template differentiate<IssuedSince>(shared.stats[stage.stage]);
    if (last) arrive_as_warp(shared.v_ring.empty[0]);
    if (Traits::kLag) ds_ring().acquire(ds_at(count));  // as late as can be: the other consumer may be behind
    uint32_t const first_address = ds_tile(count).address(own_key() + lane % 16, lane / 16, 0, 0);
    CUTE_UNROLL
    for (int step = 0; step < Traits::kQueries / 16; ++step) {
      auto& words = block.gradients;
      uint32_t const swizzled = (first_address ^ step % 4 * 32) + step / 4 * Traits::kKeys * 128;
      SM90_U32x4_STSM_N::copy(words(0, step), words(1, step), words(2, step), words(3, step),
                              *static_cast<uint128_t*>(__cvta_shared_to_generic(swizzled)));
    }
  }

  CUTE_DEVICE void publish_gradients() {
    tma_store_fence();
    __syncwarp();
    arrive_as_warp(ds_ring().full[ds_at(count).stage]);
  }

  // The score gradients are worked out while dV is multiplied.
  CUTE_DEVICE void multiply_alternating(Gradients& block) {
    block.pack_weights();
    issue_dv(block);
    compute_gradients<1>(block);
    issue_dk(block);
    publish_gradients();
    if (has_trailing_dq()) {
      ds_ring().wait(ds_at(count - 1));
      finish_sums();
      trailing_dq();
    } else {
      if (count > 0) release_keys();
      finish_sums();
    }
  }

  CUTE_DEVICE bool has_trailing_dq() const { return count > 0 && (!Traits::kAlternates || count % 2 != group); }

  // This group's share of the dQ of the visit before.
  CUTE_DEVICE void trailing_dq() {
    int const first_chunk = Traits::kAlternates ? 0 : group;
    Accumulator<Traits::kAlternates ? 128 : 64> dq;
    issue_dq(dq, first_chunk);
    staged_dq.acquire(count - 1);
    finish_dq<0>(dq);
    release_dq_inputs();
    staged_dq.stage(count - 1, dq, first_chunk, warp);
  }

  // The very first visit has none before it. Its dQ is of whatever the buffers hold, and goes nowhere.
  CUTE_DEVICE void multiply_halves(Gradients& block) {
    compute_gradients<0>(block);
    block.pack_weights();
    publish_gradients();
    Accumulator<64> dq;
    if (has_trailing_dq()) ds_ring().wait(ds_at(count - 1));
    issue_dq(dq, group);
    issue_dv(block);
    issue_dk(block);
    if (has_trailing_dq()) staged_dq.acquire(count - 1);
    finish_dq<2>(dq);
    if (has_trailing_dq()) {
      release_dq_inputs();
      staged_dq.stage(count - 1, dq, group, warp);
    }
    finish_sums();
  }

  // The first chunk of dQ leaves while dV is multiplied.
  CUTE_DEVICE void multiply_shared(Gradients& block) {
    compute_gradients<0>(block);
    block.pack_weights();
    publish_gradients();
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

  CUTE_DEVICE void issue_dv(Gradients& block) { gemms.issue_sums(dv, block.weights, shared.dout[stage.stage], !first); }

  CUTE_DEVICE void issue_dk(Gradients& block) { gemms.issue_sums(dk, block.gradients, shared.q[stage.stage], !first); }

  CUTE_DEVICE void finish_sums() {
    warpgroup_wait<0>();
    fence_registers(dk);
    fence_registers(dv);
    arrive_as_warp(shared.stage_ring.empty[stage.stage]);
  }

  template <class Values>
  CUTE_DEVICE void issue_dq(Values& dq, int first_chunk) const {
    using Layout = Scratch<Traits, Params>;
    gemms.issue_dq(dq, ds_tile(count - Traits::kLag), shared.k[LaggedPosition::after(dq_tiles()).stage],
                   Layout::chunk_row(first_chunk), Layout::chunk_channel(first_chunk));
  }

  template <int IssuedSince, class Values>
  static CUTE_DEVICE void finish_dq(Values& dq) {
    warpgroup_wait<IssuedSince>();
    fence_registers(dq);
  }

  CUTE_DEVICE void release_dq_inputs() {
    arrive_as_warp(ds_ring().empty[ds_at(count - Traits::kLag).stage]);
    release_keys();
  }

  CUTE_DEVICE void release_keys() {
    if (Traits::kLag ? first : last) arrive_as_warp(shared.k_ring.empty[LaggedPosition::after(dq_tiles()).stage]);
  }

  // How many finished tiles have their dQ done too. It may trail by one visit.
  CUTE_DEVICE uint32_t dq_tiles() const { return tiles - (Traits::kLag && first); }

  CUTE_DEVICE void close_visit() {
    if (last) {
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
  uint32_t count = 0, tiles = 0;  // the visits and the tiles that are done
  bool first, last = true;        // whether this visit is its tile's first, and its last
};

}  // namespace fa3
