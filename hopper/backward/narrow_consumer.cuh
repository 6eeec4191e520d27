// A consumer up to head dim 128: one stream of visits that runs on across tiles.
//
// Keys are the rows of every product but dQ, so the weights feed dV from registers. While one consumer turns a visit's
// scores into gradients, the other has the tensor cores.
#pragma once

#include "hopper/backward/dq_sums.cuh"
#include "hopper/backward/gemms.cuh"
#include "hopper/backward/narrow_scores.cuh"
#include "hopper/backward/tile_end.cuh"

namespace fa3 {

template <class Traits, class Params>
class NarrowConsumer {
 public:
  CUTE_DEVICE NarrowConsumer(Params const& params, typename Traits::Shared& shared, int group, int warp)
      : params(params), shared(shared), group(group), warp(warp), staged_dq{shared} {}

  CUTE_DEVICE void run() {
    while (open_visit()) {
      Gradients block;
      compute_weights(block, stage, visit(), [] {});
      if constexpr (kLooksAhead) {
        multiply_looking_ahead(block);
      } else if constexpr (Traits::kAlternates) {
        multiply_alternating(block);
      } else {
        multiply_halves(block);
      }
      close_visit();
    }
    if (has_trailing_dq()) {
      shared.ds_ring.wait(ds_at(count - 1));
      trailing_dq([] {});
    }
  }

 private:
  using Element = typename Traits::Element;
  using StagePosition = typename Traits::StageRing::Position;
  using LaggedPosition = typename Traits::KeyRing::Position;
  using Gradients = ScoreGradients<Traits, Params>;
  using Dq = Accumulator<Traits::kHeadDim>;

  // Whether a visit's scores start before the visit before it has ended.
  static constexpr bool kLooksAhead = Traits::kQStages > 2;

  // A wgmma of 64 columns takes about half as long again if A is in shared memory. So as many steps of 16 channels of
  // K, and then of V, as there is room for stay in registers for a whole tile.
  static constexpr int kSpareSteps =
      Traits::kAlternates && !Traits::kTransforms && !Traits::kMasked && !Traits::kDropout
          ? 2 + (256 - Traits::kHeadDim - Traits::kValueDim) / 64 * 4
          : 0;
  static constexpr int kHeldK = cute::min(kSpareSteps, Traits::kHeadDim / 16);
  static constexpr int kHeldV = cute::min(kSpareSteps - kHeldK, Traits::kValueDim / 16);

  CUTE_DEVICE bool open_visit() {
    shared.stage_ring.wait(stage);
    first = last;
    if (!first) return true;
    if (any_lane(visit().ends_work)) return false;
    shared.k_ring.wait(LaggedPosition::after(tiles));
    hold<kHeldK>(held_k, shared.k[LaggedPosition::after(tiles).stage]);
    shared.v_ring.wait(Cursor<1>::after(tiles));
    hold<kHeldV>(held_v, shared.v);
    return true;
  }

  template <int Steps, class Words, class Tile>
  CUTE_DEVICE void hold(Words& held, Tile& tile) const {
    int const lane = lane_index();
    CUTE_UNROLL
    for (int step = 0; step < Steps; ++step) {
      SM75_U32x4_LDSM_N::copy(tile.at(own_key() + lane % 16, 2 * step + lane / 16), held(0, step), held(1, step),
                              held(2, step), held(3, step));
    }
  }

  // A read of shared memory would queue behind the multiplies, so the reads go first.
  // `meanwhile` runs while the scores are multiplied.
  template <class Meanwhile>
  CUTE_DEVICE void compute_weights(Gradients& block, StagePosition at, Visit const& own, Meanwhile meanwhile) {
    uchar2 const flags = reinterpret_cast<uchar2 const&>(own.flags);
    auto const& stats = shared.stats[at.stage];
    bool const is_coarse = stats.is_coarse;
    block.fetch_bias(params, own, own_key());
    if (!kLooksAhead) block.lse.load(stats.lse);
    issue_dots<Element, Traits::kHeadDim, kHeldK>(block.scores, shared.k[LaggedPosition::after(tiles).stage],
                                                  64 * group, shared.q[at.stage], held_k.data());
    meanwhile();
    if (kLooksAhead) block.lse.load(stats.lse);  // only now are there registers for them
    issue_dots<Element, Traits::kValueDim, kHeldV>(block.dweights, shared.v, 64 * group, shared.dout[at.stage],
                                                   held_v.data());
    block.weigh(params, own, flags.y, is_coarse, own_key(), stats);
    if (kLooksAhead) wait_for_product<0>(block.dweights);  // ptxas allows no multiply to run across the loop's end
    last = any_lane(flags.x);
  }

  // The score gradients also go to shared memory, where dQ's multiply reads them.
  template <int IssuedSince>
  CUTE_DEVICE void compute_gradients(Gradients& block) {
    int const lane = lane_index();
    if (!kLooksAhead) block.load_deltas(shared.stats[stage.stage]), wait_for_product<IssuedSince>(block.dweights);
    block.differentiate(params);
    if (last) arrive_as_warp(shared.v_ring.empty[0]);
    shared.ds_ring.acquire(ds_at(count));  // as late as can be: the other consumer may be behind
    uint32_t const first_address = ds_tile(count).address(own_key() + lane % 16, lane / 16, 0, 0);
    CUTE_UNROLL
    for (int step = 0; step < Traits::kQueries / 16; ++step) {
      auto& words = block.gradients;
      uint32_t const swizzled = (first_address ^ step % 4 * 32) + step / 4 * Traits::kKeys * 128;
      SM90_U32x4_STSM_N::copy(words(0, step), words(1, step), words(2, step), words(3, step),
                              *static_cast<uint128_t*>(__cvta_shared_to_generic(swizzled)));
    }
  }

  CUTE_DEVICE void publish_gradients() { publish_as_warp(shared.ds_ring.full[ds_at(count).stage]); }

  // The score gradients are worked out while dV is multiplied.
  CUTE_DEVICE void issue_dv_and_dk(Gradients& block) {
    block.pack_weights(params);
    issue_dv(block);
    compute_gradients<1>(block);
    issue_dk(block);
    publish_gradients();
  }

  // All of a tile's visits, each queued behind the last multiply of the one before.
  CUTE_DEVICE void multiply_looking_ahead(Gradients& block) {
    auto go_on = [&](auto meanwhile) {
      StagePosition next = stage;
      next.advance();
      shared.stage_ring.wait(next);
      compute_weights(block, next, shared.visits[(count + 1) % Traits::kVisits], meanwhile);
      stage = next, ++count, first = false;
    };
    while (true) {
      block.load_deltas(shared.stats[stage.stage]);
      issue_dv_and_dk(block);
      if (has_trailing_dq()) {
        shared.ds_ring.wait(ds_at(count - 1));
        warpgroup_wait<1>();  // frees the weights' registers
        trailing_dq([&] { finish_sums<1>(); });
        if (last) return;
        go_on([] {});
      } else {
        if (count > 0) release_keys();
        if (last) return finish_sums();
        go_on([&] { finish_sums<1>(); });
      }
    }
  }

  CUTE_DEVICE void multiply_alternating(Gradients& block) {
    issue_dv_and_dk(block);
    if (has_trailing_dq()) {
      shared.ds_ring.wait(ds_at(count - 1));
      finish_sums();
      trailing_dq([] {});
    } else {
      if (count > 0) release_keys();
      finish_sums();
    }
  }

  CUTE_DEVICE bool has_trailing_dq() const { return count > 0 && (!Traits::kAlternates || count % 2 != group); }

  // This group's share of the dQ of the visit before.
  template <class Meanwhile>
  CUTE_DEVICE void trailing_dq(Meanwhile meanwhile) {
    Dq dq;
    issue_trailing(dq);
    meanwhile();
    staged_dq.acquire(count - 1, 0);
    wait_for_product<0>(dq);
    write_trailing(dq);
    publish_as_warp(staged_dq.full(count - 1, 0));
  }

  // The very first visit has none before it. Its dQ is of whatever the buffers hold, and goes nowhere.
  CUTE_DEVICE void multiply_halves(Gradients& block) {
    compute_gradients<0>(block);
    block.pack_weights(params);
    Dq dq;
    if (has_trailing_dq()) shared.ds_ring.wait(ds_at(count - 1));
    issue_trailing(dq);
    issue_dv(block);
    issue_dk(block);
    if (has_trailing_dq()) staged_dq.acquire(count - 1, 0);
    wait_for_product<2>(dq);
    if (has_trailing_dq()) write_trailing(dq);
    finish_sums();
    // A fence waits long for a busy shared memory, so one serves both.
    publish_gradients();
    if (has_trailing_dq() && elect_one_sync()) staged_dq.full(count - 1, 0).arrive();
  }

  CUTE_DEVICE void issue_dv(Gradients& block) { issue_sums(dv, block.weights, shared.dout[stage.stage]); }
  CUTE_DEVICE void issue_dk(Gradients& block) { issue_sums(dk, block.gradients, shared.q[stage.stage]); }

  // dV += P^T dO, or dK += dS^T Q.
  template <class Sums, class Queries>
  CUTE_DEVICE void issue_sums(Sums& sums, Operand<Traits::kQueries / 16>& factors, Queries const& queries) const {
    uint64_t const b = queries.descriptor(0, 0);
    fence_registers(factors);
    fence_registers(sums);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < Traits::kQueries / 16; ++step) {
      Wgmma<Element, 4 * kColumnsPerThread<Sums>, true>::add(sums.data(), &factors(0, step),
                                                             moved(b, queries, 16 * step, 0), !first || step > 0);
    }
    warpgroup_commit_batch();
  }

  template <int IssuedSince = 0>
  CUTE_DEVICE void finish_sums() {
    warpgroup_wait<IssuedSince>();
    fence_registers(dk);
    fence_registers(dv);
    arrive_as_warp(shared.stage_ring.empty[stage.stage]);
  }

  CUTE_DEVICE int first_dq_row() const { return Traits::kAlternates ? 0 : 64 * group; }

  CUTE_DEVICE void issue_trailing(Dq& dq) const {
    issue_dq<Traits>(dq, ds_tile(count - 1), shared.k[trailing_keys().stage], first_dq_row(), 0);
  }

  CUTE_DEVICE void write_trailing(Dq const& dq) {
    arrive_as_warp(shared.ds_ring.empty[ds_at(count - 1).stage]);
    release_keys();
    staged_dq.write(0, dq, first_dq_row() + 16 * warp);
  }

  CUTE_DEVICE void release_keys() {
    if (first) arrive_as_warp(shared.k_ring.empty[trailing_keys().stage]);
  }

  // Those of the visit before.
  CUTE_DEVICE LaggedPosition trailing_keys() const { return LaggedPosition::after(tiles - first); }

  CUTE_DEVICE void close_visit() {
    if (last) {
      TileEnd<Traits, Params> const end{params, visit()};
      end.put_dv(dv, group), end.put_dk(dk, group);
      ++tiles;
    }
    stage.advance();
    ++count;
  }

  CUTE_DEVICE Visit const& visit() const { return shared.visits[count % Traits::kVisits]; }
  CUTE_DEVICE int own_key() const { return 64 * group + 16 * warp; }
  CUTE_DEVICE auto& ds_tile(uint32_t nth) const { return shared.ds[nth % 2]; }
  static CUTE_DEVICE LaggedPosition ds_at(uint32_t nth) { return LaggedPosition::after(nth); }

  Params const& params;
  typename Traits::Shared& shared;
  int group, warp;
  StagedDq<Traits, Params> staged_dq;
  Operand<cute::max(kHeldK, 1)> held_k;
  Operand<cute::max(kHeldV, 1)> held_v;
  Accumulator<Traits::kHeadDim> dk;
  Accumulator<Traits::kValueDim> dv;
  StagePosition stage;
  uint32_t count = 0, tiles = 0;  // the visits and the tiles that are done
  bool first, last = true;        // whether this visit is its tile's first, and its last
};

}  // namespace fa3
