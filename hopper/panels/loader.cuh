// One of three warps that load the panels of Q, K and V. Each has every third slot, and so sees all of its phases.
#pragma once

#include "csrc/cutlass_kernels/tma.cuh"
#include "hopper/forward/follower.cuh"
#include "hopper/panels/gatherer.cuh"
#include "hopper/panels/traits.cuh"

namespace fa3 {

template <class Traits, class Params>
class PanelLoader {
 public:
  CUTE_DEVICE PanelLoader(Params const& params, typename Traits::Shared& shared, int member)
      : params(params), shared(shared), member(member), at{uint32_t(member)}, next(member) {}

  CUTE_DEVICE void run() {
    typename Traits::RunRing::Position run_at;
    BlockRun run{};
    uint32_t blocks_loaded = 0;
    for_each_tile<Traits, true, true>(shared, [&](WorkTile const& tile) {
      load_queries(tile);
      CUTE_NO_UNROLL
      for (int block = warp_uniform(tile.blocks) - 1; block >= 0; --block) {
        load_block(tile, Traits::kMasked ? next_visit<Traits, true>(shared, run, run_at)
                                         : BlockVisit{key_of<Traits>(tile, block)});
        if (Traits::kQueued && member == 0) shared.blocks_loaded = ++blocks_loaded;
      }
      tile_phase ^= 1;
    });
    if (params.cluster_size == 1) return;
    // The other block of the cluster arrives on these barriers, so this one must outlive that.
    auto nothing = [](int, Panel&, FullBarrier&) {};
    for_own_panels(Traits::kSlots, nothing), for_own_residents(nothing);
  }

 private:
  using Memory = typename Traits::Memory;

  // Calls load(nth, panel, its barrier) for this warp's share of the ring's next `panels`, as their slots come free.
  template <class Load>
  CUTE_DEVICE void for_own_panels(int panels, Load load) {
    CUTE_NO_UNROLL
    for (; next < panels; next += Traits::kLoaders, at = Memory::ahead(at, Traits::kLoaders)) {
      load(next, shared.panels[at.index], shared.acquire(at));
      __syncwarp();
    }
    next -= panels;
  }

  template <class Load>
  CUTE_DEVICE void for_own_residents(Load load) {
    CUTE_NO_UNROLL
    for (int nth = member; nth < Traits::kResidentPanels; nth += Traits::kLoaders) {
      Slot const slot = Memory::resident(nth, tile_phase);
      load(Traits::kHeldPanels + nth, shared.panels[slot.index], shared.acquire(slot));
      __syncwarp();
    }
  }

  CUTE_DEVICE void load_queries(WorkTile const& tile) {
    auto rows_of = [&](auto const& source) {
      auto address = [&](int row) -> char const* {
        RowPlace const place = place_in<Traits>(tile, params, row);
        if (place.token >= tile.sequence.queries) return nullptr;
        return row_address(source, tile.batch, tile.sequence.q_start + place.token, place.head);
      };
      return GatheredRows(address(lane_index()), address(lane_index() + 32));
    };
    GatheredRows rows = rows_of(params.q_rows);
    auto copy = [&](int nth, Panel& panel, FullBarrier& full) {
      int first = 0;
      if constexpr (Traits::kSharesV) {  // a warp's panels come in rising order
        if (nth >= Traits::kValuePanels) rows = rows_of(params.q_tail_rows), first = Traits::kValuePanels;
      }
      rows.copy(128 * (nth - first), params.q_units - 8 * nth, panel);
      arrive_after_copies(full);
    };
    for_own_panels(Traits::kHeldPanels, copy), for_own_residents(copy);
  }

  CUTE_DEVICE void load_block(WorkTile const& tile, BlockVisit visit) {
    int const key = warp_uniform(visit.key()), batch = warp_uniform(tile.batch), head = warp_uniform(tile.kv_head);
    CUTE_NO_UNROLL
    for (int side = 0; side < (Traits::kSharesV ? 1 : 2); ++side) {
      auto load_side = [&](auto load) {
        for_own_panels(side ? Traits::kValuePanels : Traits::kKeyPanels, [&](int nth, Panel& panel, FullBarrier& full) {
          if (Traits::kMasked) shared.visits[at.index] = visit, __syncwarp();
          load(nth, panel, full);
        });
      };
      TensorMap const& map = side ? params.v : params.k;
      if constexpr (!Traits::kPaged && !Traits::kSparse) {
        int const length = warp_uniform(tile.sequence.keys), end = warp_uniform(tile.sequence.k_start) + length;
        load_side([&](int nth, Panel& panel, FullBarrier& full) {
          auto load = [&](auto origin) {
            load_tile<typename Traits::Element, 64>(map, origin, panel, full, CacheHint::EVICT_NORMAL,
                                                    params.cluster_size);
          };
          if (!elect_one_sync()) return;
          Traits::kRagged ? load(RaggedOrigin{end, head, kRaggedExtent - length + key, 64 * nth})
                          : load(TileOrigin{batch, head, key, 64 * nth});
        });
      } else if (!Traits::kGathered && !any_lane(!is_seen(tile, key) || !is_seen(tile, key + Traits::kKeys - 1))) {
        int const own_key =
            key + ::min(lane_index() * params.box_keys, Traits::kKeys - 1);  // lane n finds the n-th box
        int2 const box{*page_entry(params.pages, batch, own_key), int(slot_in_page(params.pages, own_key))};
        load_side([&](int nth, Panel& panel, FullBarrier& full) { load_boxes(map, head, box, nth, panel, full); });
      } else {
        auto const& cache = side ? params.v_rows : params.k_rows;
        GatheredRows const rows(cached(tile, cache, key + lane_index()), cached(tile, cache, key + lane_index() + 32));
        prefetch_entries(tile, key - Traits::kKeys);
        load_side([&](int nth, Panel& panel, FullBarrier& full) {
          gather(rows, nth, side ? params.v_units : params.k_units, panel);
          if (Traits::kGathered) return arrive_after_copies(full);
          commit_copies(), wait_for_copies<0>(), publish_as_warp(full);  // seldom, so the front is spared its fences
        });
      }
    }
  }

  // A page outside the cache loads as zeros.
  CUTE_DEVICE void load_boxes(TensorMap const& map, int head, int2 own_box, int nth, Panel& panel,
                              FullBarrier& full) const {
    CacheHint const hint = params.reads_keys_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    if (elect_one_sync()) full.arrive_and_expect_tx(sizeof(Panel));
    CUTE_NO_UNROLL
    for (int box = 0, row = 0; row < Traits::kKeys; ++box, row += params.box_keys) {
      int const page = __shfl_sync(kAllLanes, own_box.x, box), first = __shfl_sync(kAllLanes, own_box.y, box);
      if (!elect_one_sync()) continue;
      SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&full), uint64_t(hint), panel.panel(0, row), 64 * nth,
                             first, head, page);
    }
  }

  static CUTE_DEVICE void gather(GatheredRows const& rows, int nth, int units, Panel& panel) {
    if (!Traits::kWidens) return rows.copy(128 * nth, units - 8 * nth, panel);
    if (Traits::kScaledRows && 64 * nth == ScaledRow::kLatent) return rows.copy(ScaledRow::kRotaryOffset, 8, panel);
    rows.copy_narrow(nth, units, panel);
    if (Traits::kScaledRows) rows.copy_scales(nth, panel);
  }

  // Slots that no query sees may hold NaN.
  CUTE_DEVICE bool is_seen(WorkTile const& tile, int key) const {
    return (!Traits::kWindowed || mask_of<Traits>(tile, params).key_begin(0) <= key) && key < tile.sequence.keys;
  }

  template <class Cache>
  CUTE_DEVICE char const* cached(WorkTile const& tile, Cache const& cache, int key) const {
    if constexpr (Traits::kSparse) {
      int const slot = listed_slot(params, tile, key);
      return cached_row(params.pages, cache, slot < 0 ? -1 : quotient(slot, params.pages), slot, tile.kv_head);
    } else {
      int const page = is_seen(tile, key) ? *page_entry(params.pages, tile.batch, key) : -1;
      return cached_row(params.pages, cache, page, key, tile.kv_head);
    }
  }

  // Of the block that usually comes next.
  CUTE_DEVICE void prefetch_entries(WorkTile const& tile, int key) const {
    key = ::max(::min(key + 2 * lane_index(), tile.sequence.keys - 1), 0);
    prefetch_to_l1(Traits::kSparse ? page_entry(params.pages, tile.batch, 0) + key
                                   : page_entry(params.pages, tile.batch, key));
  }

  Params const& params;
  typename Traits::Shared& shared;
  int member;
  Slot at;
  int next;  // how far ahead in the ring that lies
  uint32_t tile_phase = 0;
};

}  // namespace fa3
