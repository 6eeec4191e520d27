// TMA copies between a SharedTile and a (batch, head, row, column) tensor.
#pragma once

#include "csrc/cutlass_kernels/pipeline.cuh"
#include "csrc/cutlass_kernels/tile.cuh"

namespace fa3 {

// Encoded on the host, with a box one panel wide.
struct alignas(64) TensorMap {
  uint64_t opaque[16];

  CUTE_DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

struct TileOrigin {
  int batch, head, row, column;
};

// TMA clips only at a tensor's edge, so a ragged map has a long axis that ends where the sequence does. `end` moves
// it there. python/fa3/_jit/tensor_map.py encodes such maps, and has the same two constants.
struct RaggedOrigin {
  int end, head, row, column;
};
constexpr int kRaggedExtent = 1 << 30, kRaggedRewind = 1 << 26;

using CacheHint = TMA::CacheHintSm90;

// Fills the first Rows rows. In a cluster each block fetches its share of the rows for all of them.
template <class Element, int Rows, class Origin, class Tile>
CUTE_DEVICE void load_tile(TensorMap const& map, Origin from, Tile& to, FullBarrier& full, CacheHint hint,
                           int cluster_size = 1) {
  constexpr int panel_columns = Tile::kPanelBytes / sizeof(Element);
  full.arrive_and_expect_tx(Rows * Tile::kPanels * Tile::kPanelBytes);
  auto* barrier = reinterpret_cast<uint64_t*>(&full);
  CUTE_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    int const column = from.column + panel * panel_columns;
    if constexpr (is_same_v<Origin, RaggedOrigin>) {
      SM90_TMA_LOAD_5D::copy(&map, barrier, uint64_t(hint), to.panel(panel), column, from.row, from.head, from.end,
                             kRaggedRewind);
    } else if (cluster_size == 1) {
      SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(hint), to.panel(panel), column, from.row, from.head, from.batch);
    } else {
      int const row = block_rank_in_cluster() * (Rows / 2);
      SM90_TMA_LOAD_MULTICAST_4D::copy(&map, barrier, 0b11, uint64_t(hint), to.panel(panel, row), column,
                                       from.row + row, from.head, from.batch);
    }
  }
}

CUTE_DEVICE void prefetch_panel(TensorMap const& map, TileOrigin from) {
  SM90_TMA_LOAD_4D::PREFETCH::copy(&map, from.column, from.row, from.head, from.batch);
}

CUTE_DEVICE void prefetch_panel(TensorMap const& map, RaggedOrigin from) {
  SM90_TMA_LOAD_5D::PREFETCH::copy(&map, from.column, from.row, from.head, from.end, kRaggedRewind);
}

CUTE_DEVICE void store_panel(TensorMap const& map, void const* from, TileOrigin to, CacheHint hint) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, %4, %5}], [%1], %6;"
               :
               : "l"(&map), "r"(cast_smem_ptr_to_uint(from)), "r"(to.column), "r"(to.row), "r"(to.head), "r"(to.batch),
                 "l"(uint64_t(hint))
               : "memory");
}

CUTE_DEVICE void store_panel(TensorMap const& map, void const* from, RaggedOrigin to, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, %4, %5, %6}], [%1], %7;"
      :
      : "l"(&map), "r"(cast_smem_ptr_to_uint(from)), "r"(to.column), "r"(to.row), "r"(to.head), "r"(to.end),
        "r"(kRaggedRewind), "l"(uint64_t(hint))
      : "memory");
}

}  // namespace fa3
