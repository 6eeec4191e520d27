// The one warp that claims tiles, publishes their visits and loads what those need.
#pragma once

#include "hopper/backward/schedule.cuh"

namespace fa3 {

template <class Traits, class Params>
class BackwardProducer {
 public:
  CUTE_DEVICE BackwardProducer(Params const& params, typename Traits::Shared& shared)
      : params(params), shared(shared) {}

  CUTE_DEVICE void run() {
    // This lives in shared memory, as the warp has few registers.
    KeyPlace& place = shared.place;
    while (claim_tile<Traits>(params, place)) {
      __syncwarp();
      VisitOrder<Traits, Params> order(params, place);
      if (order.done()) clear_tile(place);
      for (bool first = true; !order.done(); first = false) {
        Visit& visit = shared.visits[visits % 8];
        order.take(visit, first);
        __syncwarp();
        if (elect_one_sync()) load(visit);
        __syncwarp();
        ++visits, tiles += first;
      }
    }
    shared.visits[visits % 8] = {};
    shared.visits[visits % 8].ends_work = true;
    __syncwarp();
    if (lane_index() < 2) shared.stage_ring.acquire(stage()).arrive();
  }

 private:
  CUTE_DEVICE auto stage() const { return Traits::StageRing::Position::after(visits); }

  // In the order in which their buffers come free.
  CUTE_DEVICE void load(Visit const& visit) {
    auto const k_at = Traits::LaggedRing::Position::after(tiles);
    auto load_k = [&] { load_keys(params.k, visit, shared.k[k_at.stage], shared.k_ring.acquire(k_at)); };
    if (visit.first && Traits::kLag) load_k();
    load_queries(visit);
    if (visit.first) load_keys(params.v, visit, shared.v, shared.v_ring.acquire(Cursor<1>::after(tiles)));
    if (visit.first && !Traits::kLag) load_k();
  }

  CUTE_DEVICE void load_keys(TensorMap const& map, Visit const& visit, typename Traits::KeyTile& to,
                             FullBarrier& full) {
    auto const from = origin(visit.batch, visit.kv_head, visit.key, {visit.sequence.k_start, visit.sequence.keys});
    load_tile<typename Traits::Element, Traits::kKeys>(map, from, to, full, CacheHint::EVICT_FIRST);
  }

  // Its two arrivals also publish the visit.
  CUTE_DEVICE void load_queries(Visit const& visit) {
    int const at = stage().stage;
    FullBarrier& full = shared.stage_ring.acquire(stage());
    auto const from = origin(visit.batch, visit.head, visit.query, {visit.sequence.q_start, visit.sequence.queries});
    full.expect_transaction(sizeof(shared.stats[at]));
    load_tile<typename Traits::Element, Traits::kQueries>(params.q, from, shared.q[at], full, CacheHint::EVICT_NORMAL);
    load_tile<typename Traits::Element, Traits::kQueries>(params.dout, from, shared.dout[at], full,
                                                          CacheHint::EVICT_NORMAL);
    SM90_BULK_COPY_G2S::copy(&Scratch<Traits, Params>{params}.stats(visit.block), reinterpret_cast<uint64_t*>(&full),
                             &shared.stats[at], sizeof(shared.stats[at]));
  }

  static CUTE_DEVICE auto origin(int batch, int head, int token, Span span) {
    if constexpr (Traits::kRagged) {
      return RaggedOrigin{span.start + span.length, head, kRaggedExtent - span.length + token, 0};
    } else {
      return TileOrigin{batch, head, token, 0};
    }
  }

  // No query sees these keys.
  CUTE_DEVICE void clear_tile(KeyPlace const& place) const {
    Span const keys{place.sequence.k_start + place.key, ::min(place.sequence.keys - place.key, Traits::kKeys)};
    clear_gradient(params.dk, place.batch, place.kv_head, keys, lane_index(), 32);
    clear_gradient(params.dv, place.batch, place.kv_head, keys, lane_index(), 32);
    __syncwarp();
  }

  Params const& params;
  typename Traits::Shared& shared;
  uint32_t visits = 0, tiles = 0;  // so far
};

}  // namespace fa3
