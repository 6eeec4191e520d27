// A warp's share of its crew's loads: blocks of K and V, into a ring.
#pragma once

#include "csrc/cutlass_kernels/gather.cuh"
#include "csrc/cutlass_kernels/pages.cuh"
#include "hopper/decode/traits.cuh"
#include "hopper/user_mask.cuh"

namespace fa3 {

template <class Traits, class Params>
struct DecodeLoader {
  static constexpr int kAbsent = -1, kOwnKeys = Traits::kKeys / Traits::kCrewWarps;

  Params const& params;
  WorkTile const& tile;
  int member;  // of the crew
  Gather<kOwnKeys, cute::min(kRowLanes<Traits::kKeyUnits>, kRowLanes<Traits::kValueUnits>)> rows{int(threadIdx.x % 32)};

  // The page of this lane's key; in a tensor, its batch. Keys that no query sees are kAbsent, and load as zeros.
  CUTE_DEVICE int look_up(int block) const {
    return !is_seen(block)  ? kAbsent
           : Traits::kPaged ? *page_entry(params.pages, tile.batch, own_key(block))
                            : tile.batch;
  }

  // The same, but it lands in `pages` with the copies that are committed next.
  CUTE_DEVICE void look_up_async(int block, int (&pages)[Traits::kKeys]) const {
    int& page = pages[own_row()];
    if (is_seen(block)) {
      copy_word_async(cast_smem_ptr_to_uint(&page), page_entry(params.pages, tile.batch, own_key(block)), true);
    } else {
      page = kAbsent;
    }
  }

  CUTE_DEVICE int own_row() const { return member * kOwnKeys + rows.own_row(); }

  template <class Keys, class Values>
  struct BlockCopies {
    Keys keys;
    Values values;

    CUTE_DEVICE void issue(int share, int shares) {
      keys.issue(share, shares);
      values.issue(share, shares);
    }
  };

  // A block past the last gives zeros.
  CUTE_DEVICE auto prepare(int block, int page, typename Traits::KTile& k, typename Traits::VTile& v) const {
    auto keys = key_copies(block, page, k);
    if constexpr (Traits::kSharesV) {
      return keys;
    } else {
      auto values = value_copies(block, page, v);
      return BlockCopies<decltype(keys), decltype(values)>{keys, values};
    }
  }

  CUTE_DEVICE void load_block(int block, int page, typename Traits::KTile& k, typename Traits::VTile& v) const {
    if (block < tile.blocks) {
      key_copies(block, page, k).issue(0, 1);
      if constexpr (!Traits::kSharesV) value_copies(block, page, v).issue(0, 1);
    }
    commit_copies();
  }

 private:
  CUTE_DEVICE int own_key(int block) const { return key_of<Traits>(tile, block) + own_row(); }

  CUTE_DEVICE bool is_seen(int block) const {
    int const key = own_key(block);
    bool seen = block < tile.blocks && mask_of<Traits>(tile, params).key_begin(0) <= key && key < tile.sequence.keys;
    if constexpr (Traits::kMasked) {
      UserMask<Traits, 64, Params> const user{params};
      RowPlace const first{place_in<Traits>(tile, params, 0).token, tile.head};
      RowPlace const last{place_in<Traits>(tile, params, Traits::kRows - 1).token,
                          int(tile.head + params.packing.heads - 1)};
      seen = seen && user.summary(tile.batch, first, last, key) & kSomeVisible;
    }
    return seen;
  }

  CUTE_DEVICE auto key_copies(int block, int page, typename Traits::KTile& k) const {
    return copies<Traits::kKeyUnits>(params.k_rows, params.k_units, page, own_key(block), k);
  }

  CUTE_DEVICE auto value_copies(int block, int page, typename Traits::VTile& v) const {
    return copies<Traits::kValueUnits>(params.v_rows, params.v_units, page, own_key(block), v);
  }

  template <int Units, class Source, class Tile>
  CUTE_DEVICE auto copies(Source const& source, int units, int page, int key, Tile& to) const {
    char const* own_row = Traits::kPaged    ? cached_row(params.pages, source, page, key, tile.kv_head)
                          : page == kAbsent ? nullptr
                                            : row_address(source, page, tile.sequence.k_start + key, tile.kv_head);
    return rows.template prepare<Units>(own_row, units, to, member * kOwnKeys);
  }
};

}  // namespace fa3
