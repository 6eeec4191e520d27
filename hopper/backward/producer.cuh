// The one warp that claims tiles, publishes their visits and loads what those need.
#pragma once

#include "hopper/backward/schedule.cuh"
#include "hopper/backward/stores.cuh"

namespace fa3 {

template <class Traits, class Params>
class BackwardProducer {
 public:
  CUTE_DEVICE BackwardProducer(Params const& params, typename Traits::Shared& shared)
      : params(params), shared(shared) {}

  CUTE_DEVICE void run() {
    // This lives in shared memory, as the warp has few registers.
    KeyPlace& place = shared.place;
    while (claim_tile<Traits>(params, place, shared.own_claims)) {
      __syncwarp();
      VisitOrder<Traits, Params> order(params, place);
      if (order.done()) skip_tile(place);
      for (bool first = true; !order.done(); first = false) {
        Visit& visit = shared.visits[visits % Traits::kVisits];
        order.take(visit, first);
        __syncwarp();
        if (elect_one_sync()) load(visit);
        __syncwarp();
        ++visits, tiles += first;
      }
    }
    if (lane_index() < 2) {  // one for each sender
      int const at = (visits + lane_index()) % Traits::kVisits;
      shared.visits[at].ends_work = true;
      shared.published[at].arrive();
    }
    __syncwarp();
    if (lane_index() < (Traits::kWide ? 1 : 2)) shared.stage_ring.acquire(stage()).arrive();
  }

 private:
  CUTE_DEVICE auto stage() const { return Traits::StageRing::Position::after(visits); }

  // In the order in which their buffers come free. The stage's arrivals also publish the visit to the consumers.
  CUTE_DEVICE void load(Visit const& visit) {
    shared.published[visits % Traits::kVisits].arrive();
    auto const k_at = Traits::KeyRing::Position::after(tiles);
    auto load_k = [&] { load_keys(params.k, visit, shared.k[k_at.stage], shared.k_ring.acquire(k_at)); };
    if (visit.first && !Traits::kWide) load_k();
    int const at = stage().stage;
    FullBarrier& full = shared.stage_ring.acquire(stage());
    full.expect_transaction(sizeof(shared.stats[at]));
    load_queries(params.q, visit, shared.q[at], full);
    if (!Traits::kWide) load_queries(params.dout, visit, shared.dout[at], full);
    if (visits == 0) wait_for_previous_kernel();
    SM90_BULK_COPY_G2S::copy(&Scratch<Traits, Params>{params}.stats(visit.block), reinterpret_cast<uint64_t*>(&full),
                             &shared.stats[at], sizeof(shared.stats[at]));
    if (visit.first) load_keys(params.v, visit, shared.v, shared.v_ring.acquire(Cursor<1>::after(tiles)));
    if constexpr (Traits::kWide) {
      auto const dout_at = Traits::DoutRing::Position::after(visits);
      load_queries(params.dout, visit, shared.dout[dout_at.stage], shared.dout_ring.acquire(dout_at));
      if (visit.first) load_k();
    }
  }

  template <class Tile>
  static CUTE_DEVICE void load_keys(TensorMap const& map, Visit const& visit, Tile& to, FullBarrier& full) {
    load_tokens<typename Traits::Element, Traits::kKeys, Traits::kRagged>(map, visit.batch, {visit.key, visit.kv_head},
                                                                          {visit.sequence.k_start, visit.sequence.keys},
                                                                          to, full, CacheHint::EVICT_FIRST);
  }

  template <class Tile>
  static CUTE_DEVICE void load_queries(TensorMap const& map, Visit const& visit, Tile& to, FullBarrier& full) {
    load_tokens<typename Traits::Element, Traits::kQueries, Traits::kRagged>(
        map, visit.batch, {visit.query, visit.head}, {visit.sequence.q_start, visit.sequence.queries}, to, full,
        CacheHint::EVICT_NORMAL);
  }

  // It has no visit.
  CUTE_DEVICE void skip_tile(KeyPlace const& place) const {
    if (!place.part.divided()) {
      Span const keys{place.sequence.k_start + place.key, ::min(place.sequence.keys - place.key, Traits::kKeys)};
      clear_gradient(params.dk, place.batch, place.kv_head, keys, lane_index(), 32);
      clear_gradient(params.dv, place.batch, place.kv_head, keys, lane_index(), 32);
    } else if (Traits::kDeterministic) {
      auto& sums = Scratch<Traits, Params>{params}.tile_sums(place.part.slot);
      clear_memory(&sums, sizeof(sums), lane_index(), 32);
    }
    __syncwarp();
  }

  Params const& params;
  typename Traits::Shared& shared;
  uint32_t visits = 0, tiles = 0;  // so far
};

}  // namespace fa3
