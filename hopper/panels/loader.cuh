// One of three warps that load the panels of Q, K and V. Each has every third slot, and so sees all of its phases.
#pragma once

#include "csrc/cutlass_kernels/tma.cuh"
#include "hopper/forward/follower.cuh"
#include "hopper/panels/gatherer.cuh"

namespace fa3 {

template <class Traits, class Params>
class PanelLoader {
 public:
  CUTE_DEVICE PanelLoader(Params const& params, typename Traits::Shared& shared, int member)
      : params(params), shared(shared), gatherer(shared), member(member) {}

  CUTE_DEVICE void run() {
    typename Traits::RunRing::Position run_at;
    BlockRun run{};
    for_each_tile<Traits, true>(shared, [&](WorkTile const& tile) {
      load_queries(tile);
      CUTE_NO_UNROLL
      for (int block = tile.blocks - 1; block >= 0; --block) {
        load_block(tile, Traits::kMasked ? next_visit<Traits, true>(shared, run, run_at)
                                         : BlockVisit{key_of<Traits>(tile, block)});
        if (Traits::kQueued && member == 0 && lane_index() == 0) shared.blocks_loaded = shared.blocks_loaded + 1;
        __syncwarp();
        if (!Traits::kGathered || block == 0) gatherer.finish_all();
      }
      tile_phase ^= 1;
    });
    // The other block of a cluster arrives on these barriers, so this one must outlive that.
    for (int nth = 0; params.cluster_size > 1 && nth < kAllPanels; ++nth) {
      Slot const slot = nth < Traits::kSlots ? take() : Memory::resident(nth - Traits::kSlots, tile_phase);
      if (owns(slot)) shared.acquire(slot);
    }
  }

 private:
  using Memory = typename Traits::Memory;
  static constexpr bool kReadsCache = Traits::kPaged || Traits::kSparse;

  CUTE_DEVICE bool owns(Slot slot) const { return slot.index % Traits::kLoaders == member; }

  CUTE_DEVICE Slot take() {
    Slot const slot = at;
    return at = Memory::ahead(at, 1), slot;
  }

  CUTE_DEVICE void load_queries(WorkTile const& tile) {
    auto address = [&](int row) -> char const* {
      RowPlace const place = place_in<Traits>(tile, params, row);
      if (place.token >= tile.sequence.queries) return nullptr;
      return row_address(params.q_rows, tile.batch, tile.sequence.q_start + place.token, place.head);
    };
    RowPair const rows = {address(lane_index()), address(lane_index() + 32)};
    CUTE_NO_UNROLL
    for (int panel = 0; panel < Traits::kKeyPanels; ++panel) {
      Slot const slot =
          panel < Traits::kHeldPanels ? take() : Memory::resident(panel - Traits::kHeldPanels, tile_phase);
      if (owns(slot)) gatherer.acquire(slot), gatherer.copy(rows, 128 * panel, params.q_units - 8 * panel, slot);
    }
  }

  CUTE_DEVICE void load_block(WorkTile const& tile, BlockVisit visit) {
    int const key = visit.key();
    CUTE_NO_UNROLL
    for (int side = 0; side < (Traits::kSharesV ? 1 : 2); ++side) {
      auto for_own_panels = [&](auto load) {
        CUTE_NO_UNROLL
        for (int panel = 0; panel < (side ? Traits::kValuePanels : Traits::kKeyPanels); ++panel) {
          Slot const slot = take();
          if (!owns(slot)) continue;
          FullBarrier& full = gatherer.acquire(slot);
          if (Traits::kMasked) shared.visits[slot.index] = visit, __syncwarp();
          load(panel, slot, full);
          __syncwarp();
        }
      };
      TensorMap const& map = side ? params.v : params.k;
      if constexpr (!kReadsCache) {
        for_own_panels(
            [&](int panel, Slot slot, FullBarrier& full) { load_tokens(map, tile, key, panel, slot, full); });
      } else if (!Traits::kGathered && is_seen(tile, key) && is_seen(tile, key + Traits::kKeys - 1)) {
        int const own_key =
            key + ::min(lane_index() * params.box_keys, Traits::kKeys - 1);  // lane n finds the n-th box
        int2 const box{*page_entry(params.pages, tile.batch, own_key), int(slot_in_page(params.pages, own_key))};
        for_own_panels([&](int panel, Slot slot, FullBarrier& full) { load_boxes(map, tile, box, panel, slot, full); });
      } else {
        auto const& cache = side ? params.v_rows : params.k_rows;
        RowPair const rows = {cached(tile, cache, key + lane_index()), cached(tile, cache, key + lane_index() + 32)};
        prefetch_entries(tile, key - Traits::kKeys);
        for_own_panels([&](int panel, Slot slot, FullBarrier&) {
          gather(rows, panel, side ? params.v_units : params.k_units, slot);
        });
      }
    }
  }

  CUTE_DEVICE void load_tokens(TensorMap const& map, WorkTile const& tile, int key, int panel, Slot slot,
                               FullBarrier& full) const {
    auto load = [&](auto origin) {
      load_tile<typename Traits::Element, 64>(map, origin, shared.panels[slot.index], full, CacheHint::EVICT_NORMAL,
                                              params.cluster_size);
    };
    if (!elect_one_sync()) return;
    if constexpr (Traits::kRagged) {
      Sequence const& sequence = tile.sequence;
      load(RaggedOrigin{sequence.k_start + sequence.keys, tile.kv_head, kRaggedExtent - sequence.keys + key,
                        64 * panel});
    } else {
      load(TileOrigin{tile.batch, tile.kv_head, key, 64 * panel});
    }
  }

  // A page outside the cache loads as zeros.
  CUTE_DEVICE void load_boxes(TensorMap const& map, WorkTile const& tile, int2 own_box, int panel, Slot slot,
                              FullBarrier& full) const {
    int const head = warp_uniform(tile.kv_head);
    CacheHint const hint = params.reads_keys_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    if (elect_one_sync()) full.arrive_and_expect_tx(sizeof(Panel));
    CUTE_NO_UNROLL
    for (int box = 0, row = 0; row < Traits::kKeys; ++box, row += params.box_keys) {
      int const page = __shfl_sync(kAllLanes, own_box.x, box), first = __shfl_sync(kAllLanes, own_box.y, box);
      if (!elect_one_sync()) continue;
      SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&full), uint64_t(hint),
                             shared.panels[slot.index].panel(0, row), 64 * panel, first, head, page);
    }
  }

  CUTE_DEVICE void gather(RowPair const& rows, int panel, int units, Slot slot) {
    if (Traits::kScaledRows && 64 * panel == ScaledRow::kLatent)
      return gatherer.copy(rows, ScaledRow::kRotaryOffset, 8, slot);
    Traits::kWidens ? gatherer.copy_narrow(rows, panel, units, slot)
                    : gatherer.copy(rows, 128 * panel, units - 8 * panel, slot);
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
    key += 2 * lane_index();
    if (key < 0 || key >= tile.sequence.keys) return;
    int const* entry =
        Traits::kSparse ? page_entry(params.pages, tile.batch, 0) + key : page_entry(params.pages, tile.batch, key);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(entry));
  }

  Params const& params;
  typename Traits::Shared& shared;
  Gatherer<Traits> gatherer;
  int member;
  Slot at;
  uint32_t tile_phase = 0;
};

}  // namespace fa3
