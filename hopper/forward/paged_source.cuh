// Blocks of K and V from a paged cache. kBlockWarps warps share each, in slabs of 16 keys.
//
// Pages that hold whole boxes come through TMA. Small pages, FP8 and the slabs at a request's ends are gathered, with
// zeros for the keys that no query sees: their slots may hold NaN.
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
  int member;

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

  static constexpr int kSlabs = Traits::kKeys / 16, kOwnSlabs = ceil_div(kSlabs, Traits::kBlockWarps);

  CUTE_DEVICE int slab(int nth) const { return nth * Traits::kBlockWarps + member; }
  CUTE_DEVICE bool has_slab(int nth) const { return nth < kSlabs / Traits::kBlockWarps || slab(nth) < kSlabs; }
  CUTE_DEVICE int own_key(int key, int nth) const { return key + 16 * slab(nth) + lane_index() % 16; }

  CUTE_DEVICE int page_of(int key) const {
    bool const seen = mask_of<Traits>(tile, params).key_begin(0) <= key && key < tile.sequence.keys;
    return seen ? *page_entry(params.pages, tile.batch, key) : -1;
  }

  template <int Channels, class Cache, class Tile, class Acquire>
  CUTE_DEVICE void load(TensorMap const& map, Cache const& cache, int units, int key, Tile& to, Acquire acquire) const {
    constexpr int all_units = Channels * sizeof(Storage) / 16;
    int pages[kOwnSlabs];
    CUTE_UNROLL
    for (int nth = 0; nth < kOwnSlabs; ++nth) pages[nth] = page_of(own_key(key, nth));
    FullBarrier& full = acquire();
    bool gathered = false;
    CUTE_NO_UNROLL
    for (int nth = 0; nth < kOwnSlabs && has_slab(nth); ++nth) {
      int const page = pages[0], position = own_key(key, nth);
      CUTE_UNROLL
      for (int i = 0; i + 1 < kOwnSlabs; ++i) pages[i] = pages[i + 1];
      if (!Traits::kWidens && params.box_keys > 0 && any_lane(page < 0) != any_lane(page >= 0)) {
        load_boxes(map, page, slot_in_page(params.pages, position), to, 16 * slab(nth), full);
      } else {
        char const* own_row = cached_row(params.pages, cache, page, position, tile.kv_head);
        gather_rows<CacheHint::EVICT_NORMAL, 16, all_units, kSpread, 8>(own_row, units, to, 2 * slab(nth));
        gathered = true;
      }
    }
    if (gathered) {
      commit_copies();
      wait_for_copies<0>();
      if constexpr (Traits::kWidens) widen<all_units>(to);
      tma_store_fence();  // wgmma reads through the copy engine's proxy
      __syncwarp();
    }
    if (elect_one_sync()) full.arrive();
  }

  // A page outside the cache loads as zeros.
  template <class Tile>
  CUTE_DEVICE void load_boxes(TensorMap const& map, int own_page, int own_slot, Tile& to, int first_row,
                              FullBarrier& full) const {
    int const head = warp_uniform(tile.kv_head);
    if (elect_one_sync()) full.expect_transaction(sizeof(Tile) / kSlabs);
    CUTE_NO_UNROLL
    for (int row = 0; row < 16; row += params.box_keys) {
      int const page = __shfl_sync(kAllLanes, own_page, row), slot = __shfl_sync(kAllLanes, own_slot, row);
      if (!elect_one_sync()) continue;
      CUTE_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&full), uint64_t(CacheHint::EVICT_NORMAL),
                               to.panel(panel, first_row + row), 64 * panel, slot, head, page);
      }
    }
  }

  // In place: each lane left a free unit after each of its own.
  template <int Units, class Tile>
  CUTE_DEVICE void widen(Tile& tile) const {
    constexpr int row_lanes = kRowLanes<Units, 4>, rows = 32 / row_lanes;
    int const lane = lane_index();
    auto wide = [](uint32_t low, uint32_t high) {
      uint2 const first = widen_word<typename Traits::Element, Storage>(low);
      uint2 const second = widen_word<typename Traits::Element, Storage>(high);
      return uint4{first.x, first.y, second.x, second.y};
    };
    CUTE_NO_UNROLL
    for (int pass = 0; pass < kOwnSlabs * 16 / rows && has_slab(pass * rows / 16); ++pass) {
      auto at = [&](int step, int half) -> uint4& {
        int const eights = 2 * slab(pass * rows / 16) + pass * rows % 16 / 8;
        return reinterpret_cast<uint4&>(tile.at(eights, lane / row_lanes, 2 * (step + lane % row_lanes) + half));
      };
      uint4 next = at(0, 0);
      CUTE_UNROLL
      for (int step = 0; step < Units; step += row_lanes) {
        uint4 const narrow = next;
        if (step + row_lanes < Units) next = at(step + row_lanes, 0);
        at(step, 0) = wide(narrow.x, narrow.y);
        at(step, 1) = wide(narrow.z, narrow.w);
      }
    }
  }
};

}  // namespace fa3
