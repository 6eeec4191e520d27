// Where blocks of K and V come from: here, dense tensors through TMA.
#pragma once

#include "csrc/cutlass_kernels/tma.cuh"
#include "hopper/scheduler.cuh"

namespace fa3 {

template <class Traits, class Params>
struct DenseKvSource {
  using Storage = typename Traits::KvStorage;

  Params const& params;

  CUTE_DEVICE void load_k(WorkTile const& tile, int block, typename Traits::KTile& to, FullBarrier& full) const {
    load<Traits::kKeys>(params.k, {tile.batch, tile.kv_head, block * Traits::kKeys, 0}, to, full);
  }

  CUTE_DEVICE void load_v(WorkTile const& tile, int block, typename Traits::VTile& to, FullBarrier& full) const {
    if constexpr (Traits::kFp8) {
      load<Traits::kDim>(params.v, {tile.batch, tile.kv_head, 0, block * Traits::kKeys}, to, full);
    } else {
      load<Traits::kKeys>(params.v, {tile.batch, tile.kv_head, block * Traits::kKeys, 0}, to, full);
    }
  }

 private:
  template <int Rows, class Tile>
  CUTE_DEVICE void load(TensorMap const& map, TileOrigin from, Tile& to, FullBarrier& full) const {
    load_tile<Storage, Rows>(map, from, to, full, CacheHint::EVICT_LAST, params.cluster_size);
  }
};

}  // namespace fa3
