// Blocks of K and V from a paged cache.
//
// Pages that hold whole boxes come through TMA. Small pages, FP8 and the blocks at a request's ends are gathered, with
// zeros for the keys that no query sees: their slots may hold NaN. Warps take turns at a gathered block's slabs of 32
// keys.
#pragma once

#include "csrc/cutlass_kernels/gather.cuh"
#include "csrc/cutlass_kernels/pages.cuh"
#include "csrc/cutlass_kernels/tma.cuh"
#include "csrc/cutlass_kernels/widen.cuh"
#include "hopper/schedule/scheduler.cuh"

namespace fa3 {

template <class Traits, class Params>
struct PagedSource {
  Params const& params;
  WorkTile const& tile;
  int member;

  // `acquire` waits for the stage, and gives its barrier. The table is read before that.
  template <class Acquire>
  CUTE_DEVICE void load_k(int key, typename Traits::KTile& to, Acquire acquire) const {
    if (comes_in_boxes(key)) return load_boxes(params.k, key, to, acquire);
    gather<typename Traits::Element, Traits::kHeadDim, Traits::kKeyWarps>(params.k_rows, params.k_units, key, to,
                                                                          acquire);
  }

  template <class Acquire>
  CUTE_DEVICE void load_v(int key, typename Traits::VTile& to, Acquire acquire) const {
    if (comes_in_boxes(key)) return load_boxes(params.v, key, to, acquire);
    gather<typename Traits::Weight, Traits::kValueDim, Traits::kValueWarps>(params.v_rows, params.v_units, key, to,
                                                                            acquire);
  }

 private:
  using Storage = typename Traits::KvStorage;

  CUTE_DEVICE bool is_seen(int key) const {
    return (!Traits::kWindowed || mask_of<Traits>(tile, params).key_begin(0) <= key) && key < tile.sequence.keys;
  }

  CUTE_DEVICE bool comes_in_boxes(int key) const {
    return !Traits::kGathered && is_seen(key) && is_seen(key + Traits::kKeys - 1);
  }

  // A page outside the cache loads as zeros.
  template <class Tile, class Acquire>
  CUTE_DEVICE void load_boxes(TensorMap const& map, int key, Tile& to, Acquire acquire) const {
    int const own_key = key + ::min(lane_index() * params.box_keys, Traits::kKeys - 1);
    int const own_page = *page_entry(params.pages, tile.batch, own_key);
    int const own_slot = slot_in_page(params.pages, own_key), head = warp_uniform(tile.kv_head);
    FullBarrier& full = acquire();
    if (elect_one_sync()) full.arrive_and_expect_tx(sizeof(Tile));
    CUTE_NO_UNROLL
    for (int box = 0, row = 0; row < Traits::kKeys; ++box, row += params.box_keys) {
      int const page = __shfl_sync(kAllLanes, own_page, box), slot = __shfl_sync(kAllLanes, own_slot, box);
      if (!elect_one_sync()) continue;
      CUTE_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&full), uint64_t(CacheHint::EVICT_NORMAL),
                               to.panel(panel, row), 64 * panel, slot, head, page);
      }
    }
  }

  template <class Element, int Channels, int Warps, class Cache, class Tile, class Acquire>
  CUTE_DEVICE void gather(Cache const& cache, int units, int key, Tile& to, Acquire acquire) const {
    constexpr int spread = sizeof(Element) / sizeof(Storage), all_units = Channels * sizeof(Storage) / 16;
    constexpr int row_lanes = kRowLanes<all_units, 8 / spread>, slabs = Traits::kKeys / 32;
    Gather<32, row_lanes, spread> const rows{lane_index()};
    auto own_key = [&](int slab) { return key + 32 * slab + rows.own_row(); };
    auto page_of = [&](int slab) {
      return is_seen(own_key(slab)) ? *page_entry(params.pages, tile.batch, own_key(slab)) : -1;
    };
    int page = page_of(member);
    FullBarrier& full = acquire();
    CUTE_NO_UNROLL
    for (int slab = member; slab < slabs; slab += Warps) {
      char const* address = cached_row(params.pages, cache, page, own_key(slab), tile.kv_head);
      if (slabs > Warps && slab + Warps < slabs) page = page_of(slab + Warps);
      rows.template copy<all_units>(address, units, to, 32 * slab);
      if (slabs <= Warps) break;
    }
    commit_copies();
    wait_for_copies<0>();
    if constexpr (Traits::kWidens) {
      CUTE_NO_UNROLL
      for (int slab = member; slab < slabs; slab += Warps) widen<Element, all_units, row_lanes>(to, 32 * slab);
    }
    tma_store_fence();  // wgmma reads through the copy engine's proxy
    __syncwarp();
    if (elect_one_sync()) full.arrive();
  }

  // Converts FP8 to 16 bits in place. For that, each lane's gather left 16 free bytes after every 16 that it copied.
  template <class Element, int Units, int RowLanes, class Tile>
  static CUTE_DEVICE void widen(Tile& tile, int first_row) {
    constexpr int steps = Units / RowLanes;
    int const lane = lane_index();
    auto at = [&](int nth, int half) -> uint4& {
      uint32_t const address = tile.address(first_row + lane / RowLanes, 2 * (lane % RowLanes),
                                            nth / steps * 32 / RowLanes, nth % steps * 2 * RowLanes + half);
      return *static_cast<uint4*>(__cvta_shared_to_generic(address));
    };
    auto wide = [](uint32_t low, uint32_t high) {
      uint2 const first = widen_word<Element, Storage>(low), second = widen_word<Element, Storage>(high);
      return uint4{first.x, first.y, second.x, second.y};
    };
    uint4 next = at(0, 0);
    CUTE_UNROLL
    for (int nth = 0; nth < Units; ++nth) {
      uint4 const narrow = next;
      if (nth + 1 < Units) next = at(nth + 1, 0);
      at(nth, 0) = wide(narrow.x, narrow.y);
      at(nth, 1) = wide(narrow.z, narrow.w);
    }
  }
};

}  // namespace fa3
