// Where blocks of K and V come from: dense or ragged tensors, through TMA. Keys past a sequence's end load as zeros.
#pragma once

#include "csrc/cutlass_kernels/quantize/rotated.cuh"
#include "csrc/cutlass_kernels/tma.cuh"
#include "csrc/cutlass_kernels/transpose_v.cuh"
#include "hopper/schedule/scheduler.cuh"

namespace fa3 {

template <class Traits, class Params>
struct KvSource {
  using Storage = typename Traits::KvStorage;

  Params const& params;
  WorkTile const& tile;

  // `acquire` waits for the stage, and gives its barrier.
  template <class Acquire>
  CUTE_DEVICE void load_k(int key, typename Traits::KTile& to, Acquire acquire) const {
    FullBarrier& full = acquire();
    load<conditional_t<Traits::kWidens, Storage, typename Traits::Key>, Traits::kKeys>(params.k, keys_as_rows(key), to,
                                                                                       full);
  }

  template <class Acquire>
  CUTE_DEVICE void load_v(int key, typename Traits::LandedV& to, Acquire acquire) const {
    FullBarrier& full = acquire();
    if constexpr (Traits::kFp8 && !Traits::kTransposesV) {
      load<Storage, Traits::kValueDim>(params.v, keys_as_columns(key), to, full);
    } else {
      load<Storage, Traits::kKeys>(params.v, keys_as_rows(key), to, full);
    }
  }

  // Of the quantiser's block at `key`, which may lie past the end.
  CUTE_DEVICE KeySizes sizes_of(int key) const {
    int const first = Traits::kRagged ? first_unit(tile.sequence.k_start, tile.batch, Traits::kKeys) : 0;
    auto const* sizes = reinterpret_cast<KeySizes const*>(for_head(params.k_descale, tile.batch, tile.kv_head));
    return key < tile.sequence.keys ? sizes[first + uint32_t(key) / Traits::kKeys] : KeySizes{1.f, 0.f};
  }

 private:
  CUTE_DEVICE auto keys_as_rows(int key) const {
    if constexpr (Traits::kRagged && !Traits::kPaged) {
      Sequence const& sequence = tile.sequence;
      return RaggedOrigin{sequence.k_start + sequence.keys, tile.kv_head, kRaggedExtent - sequence.keys + key, 0};
    } else {
      return TileOrigin{tile.batch, tile.kv_head, key, 0};
    }
  }

  CUTE_DEVICE auto keys_as_columns(int key) const {
    if constexpr (Traits::kRagged) {
      Span const span = transposed_span({tile.sequence.k_start, tile.sequence.keys}, tile.batch, params.v_alignment);
      return RaggedOrigin{(span.start + span.length) / 16, tile.kv_head, 0, kRaggedExtent - span.length + key};
    } else {
      return TileOrigin{tile.batch, tile.kv_head, 0, key};
    }
  }

  template <class Element, int Rows, class Origin, class Tile>
  CUTE_DEVICE void load(TensorMap const& map, Origin from, Tile& to, FullBarrier& full) const {
    if (Traits::kWarpsLoad && !elect_one_sync()) return;
    // L2 should keep the keys that later tiles read again; but a window soon moves past them for good.
    CacheHint const hint =
        Traits::kWindowed || params.reads_keys_once ? CacheHint::EVICT_NORMAL : CacheHint::EVICT_LAST;
    load_tile<Element, Rows>(map, from, to, full, hint, params.cluster_size);
  }
};

}  // namespace fa3
