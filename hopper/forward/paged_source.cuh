// Blocks of K and V from a paged cache. A whole warp loads each.
//
// Pages that hold whole boxes come through TMA. Small pages, FP8 and a request's first and last blocks are gathered,
// with zeros for the keys that no query sees: their slots may hold NaN.
#pragma once

#include "csrc/cutlass_kernels/gather.cuh"
#include "csrc/cutlass_kernels/pages.cuh"
#include "csrc/cutlass_kernels/tma.cuh"
#include "csrc/cutlass_kernels/widen.cuh"
#include "hopper/scheduler.cuh"

namespace fa3 {

template <class Traits, class Params>
struct PagedSource {
  Params const& params;
  WorkTile const& tile;

  // `acquire` waits for the stage, and gives its barrier. The table is read before that.
  template <class Acquire>
  CUTE_DEVICE void load_k(int key, typename Traits::KTile& to, Acquire acquire) const {
    load<Traits::kHeadDim>(params.k, params.k_rows, params.k_units, key, to, acquire);
  }

  template <class Acquire>
  CUTE_DEVICE void load_v(int key, typename Traits::VTile& to, Acquire acquire) const {
    load<Traits::kValueDim>(params.v, params.v_rows, params.v_units, key, to, acquire);
  }

 private:
  using Storage = typename Traits::KvStorage;
  static constexpr int kSpread = sizeof(typename Traits::Element) / sizeof(Storage);

  CUTE_DEVICE bool is_seen(int key) const {
    return mask_of<Traits>(tile, params).key_begin(0) <= key && key < tile.sequence.keys;
  }

  CUTE_DEVICE int page_of(int key) const { return is_seen(key) ? *page_entry(params.pages, tile.batch, key) : -1; }

  template <int Channels, class Cache, class Tile, class Acquire>
  CUTE_DEVICE void load(TensorMap const& map, Cache const& cache, int units, int key, Tile& to, Acquire acquire) const {
    if (!Traits::kWidens && params.box_keys > 0 && is_seen(key) && is_seen(key + Traits::kKeys - 1)) {
      return load_boxes(map, key, to, acquire);
    }
    constexpr int all_units = Channels * sizeof(Storage) / 16, row_lanes = kRowLanes<all_units, 8 / kSpread>;
    int page = page_of(key + lane_index());
    FullBarrier& full = acquire();
    CUTE_NO_UNROLL
    for (int first = 0; first < Traits::kKeys; first += 32) {
      char const* own_row = cached_row(params.pages, cache, page, key + first + lane_index(), tile.kv_head);
      page = page_of(key + first + 32 + lane_index());
      gather_rows<32, all_units, kSpread, 8>(own_row, units, to, first / 8);
    }
    commit_copies();
    wait_for_copies<0>();
    if constexpr (Traits::kWidens) widen<all_units, row_lanes>(to);
    tma_store_fence();  // wgmma reads through the copy engine's proxy
    __syncwarp();
    if (elect_one_sync()) full.arrive();
  }

  // A page outside the cache loads as zeros.
  template <class Tile, class Acquire>
  CUTE_DEVICE void load_boxes(TensorMap const& map, int key, Tile& to, Acquire acquire) const {
    int const own_row = ::min(lane_index() * params.box_keys, Traits::kKeys - 1);
    int const own_page = *page_entry(params.pages, tile.batch, key + own_row);
    int const own_slot = slot_in_page(params.pages, key + own_row), head = warp_uniform(tile.kv_head);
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

  // In place: each lane left a free unit after each of its own.
  template <int Units, int RowLanes, class Tile>
  static CUTE_DEVICE void widen(Tile& tile) {
    int const lane = lane_index();
    CUTE_NO_UNROLL
    for (int row = lane / RowLanes; row < Traits::kKeys; row += 32 / RowLanes) {
      auto at = [&](int step, int half) -> uint4& {
        return reinterpret_cast<uint4&>(tile.at(row, 2 * (step * RowLanes + lane % RowLanes) + half));
      };
      auto wide = [](uint32_t low, uint32_t high) {
        uint2 const first = widen_word<typename Traits::Element, Storage>(low);
        uint2 const second = widen_word<typename Traits::Element, Storage>(high);
        return uint4{first.x, first.y, second.x, second.y};
      };
      uint4 next = at(0, 0);
      CUTE_UNROLL
      for (int step = 0; step < Units / RowLanes; ++step) {
        uint4 const narrow = next;
        if (step + 1 < Units / RowLanes) next = at(step + 1, 0);
        at(step, 0) = wide(narrow.x, narrow.y);
        at(step, 1) = wide(narrow.z, narrow.w);
      }
    }
  }
};

}  // namespace fa3
