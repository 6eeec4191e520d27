// Blocks of K and V from a paged cache.
//
// Pages that hold whole boxes come through TMA. Small pages and the blocks at a request's ends are gathered, with
// zeros for the keys that no query sees: their slots may hold NaN. Warps take turns at a gathered block's slabs of 32
// keys.
#pragma once

#include "csrc/cutlass_kernels/gather.cuh"
#include "csrc/cutlass_kernels/pages.cuh"
#include "csrc/cutlass_kernels/tma.cuh"
#include "hopper/schedule/scheduler.cuh"

namespace fa3 {

template <class Traits, class Params>
struct PagedSource {
  Params const& params;
  WorkTile const& tile;
  int member;

  // `acquire` waits for the stage, and gives its barrier. The table is read before that.
  template <class Acquire>
  CUTE_DEVICE void load_k(int key, typename Traits::LandedK& to, Acquire acquire) const {
    if (comes_in_boxes(key)) return load_boxes(params.k, key, to, acquire);
    gather<Traits::kHeadDim, Traits::kKeyWarps, Traits::kWidens>(params.k_rows, params.k_units, key, to, acquire);
  }

  template <class Acquire>
  CUTE_DEVICE void load_v(int key, typename Traits::LandedV& to, Acquire acquire) const {
    if (comes_in_boxes(key)) return load_boxes(params.v, key, to, acquire);
    gather<Traits::kValueDim, Traits::kValueWarps, Traits::kConverts>(params.v_rows, params.v_units, key, to, acquire);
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
    constexpr int panel_channels = Tile::kPanelBytes / sizeof(Storage);
    int const own_key = key + ::min(lane_index() * params.box_keys, Traits::kKeys - 1);  // lane n finds the n-th box
    int const own_page = *page_entry(params.pages, tile.batch, own_key), own_slot = slot_in_page(params.pages, own_key);
    int const head = warp_uniform(tile.kv_head);
    CacheHint const hint = params.reads_keys_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    FullBarrier& full = acquire();
    if (elect_one_sync()) full.arrive_and_expect_tx(sizeof(Tile));
    CUTE_NO_UNROLL
    for (int box = 0, row = 0; row < Traits::kKeys; ++box, row += params.box_keys) {
      int const page = __shfl_sync(kAllLanes, own_page, box), slot = __shfl_sync(kAllLanes, own_slot, box);
      if (!elect_one_sync()) continue;
      CUTE_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&full), uint64_t(hint), to.panel(panel, row),
                               panel_channels * panel, slot, head, page);
      }
    }
  }

  template <int Channels, int Warps, bool ForConverters, class Cache, class Tile, class Acquire>
  CUTE_DEVICE void gather(Cache const& cache, int units, int key, Tile& to, Acquire acquire) const {
    constexpr int all_units = Channels * sizeof(Storage) / 16, slabs = Traits::kKeys / 32;
    Gather<32, kRowLanes<all_units>> const rows{lane_index()};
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
    // Converters read through the copies' own proxy, and consumers of small pages fence, so this warp need not wait.
    if constexpr (ForConverters || Traits::kGathered) {
      cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<uint64_t*>(&full));
      __syncwarp();
      if (elect_one_sync()) full.arrive();
    } else {
      commit_copies();
      wait_for_copies<0>();
      publish_as_warp(full);
    }
  }
};

}  // namespace fa3
