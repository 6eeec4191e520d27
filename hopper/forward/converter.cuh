// Brings FP8 blocks into the form that wgmma reads, in place, once the loaders have landed them as memory has them.
// That is 16 bits for a cache that is widened, and for FP8 V its keys along the rows. A warp takes a quarter of a
// block.
#pragma once

#include "csrc/cutlass_kernels/widen.cuh"
#include "hopper/forward/traits.cuh"

namespace fa3 {

template <class Value>
CUTE_DEVICE Value& in_shared(uint32_t address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// A row's FP8 channels lie in its first half. Its panels go last to first, so none overwrites what is yet to be read.
// Reads run ahead of the writes, as far as the warp's registers allow.
template <class Element, class Storage, int Keys, bool ManyRegisters, class Tile>
CUTE_DEVICE void widen_rows(Tile& tile, int quarter) {
  constexpr int eights = Keys / 32, count = eights * Tile::kPanels, ahead = ManyRegisters ? count : 1;
  // Rows r and r ^ 5 share a quarter of the warp, which keeps both reads and writes clear of bank conflicts.
  int const lane = lane_index(), row = quarter * (Keys / 4) + (lane / 8 ^ lane / 4 % 2 * 5), unit = lane % 4;
  auto panel_of = [](int nth) { return Tile::kPanels - 1 - nth / eights; };
  auto read = [&](int nth) { return in_shared<uint4>(tile.address(row, unit, nth % eights * 8, 4 * panel_of(nth))); };
  uint4 next[ahead];
  CUTE_UNROLL
  for (int nth = 0; nth < ahead; ++nth) next[nth] = read(nth);
  CUTE_UNROLL
  for (int nth = 0; nth < count; ++nth) {
    uint4 const narrow = next[nth % ahead];
    if (nth + ahead < count) next[nth % ahead] = read(nth + ahead);
    if (nth == 0 || !ManyRegisters) __syncwarp();
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint2 const low = widen_word<Element, Storage>(half ? narrow.z : narrow.x);
      uint2 const high = widen_word<Element, Storage>(half ? narrow.w : narrow.y);
      in_shared<uint4>(tile.address(row, 2 * unit, nth % eights * 8, 8 * panel_of(nth) + half)) = {low.x, low.y, high.x,
                                                                                                   high.y};
    }
  }
}

// Turns each panel of 128 keys and 128 channels. Of its 8 x 8 squares, (i, j) and (j, i) change places in one step, or
// two on the diagonal turn in theirs. Keys end in the order of csrc/cutlass_kernels/transpose_v.cuh.
// A call does `Count` of the eight shares of that.
template <int Panels, int Count>
CUTE_DEVICE void transpose_panels(void* first_panel, int first_share) {
  constexpr uint32_t panel_bytes = 128 * 128, next_row = 16 * 128, next_unit = 16;
  uint32_t const lane = lane_index(), start = cast_smem_ptr_to_uint(first_panel);
  auto row_start = [](uint32_t row) { return row * 128 + row % 8 * 16; };
  // A lane reads two channels. Half of the lanes write the odd one first, which avoids bank conflicts.
  uint32_t const key = row_start(lane % 16), channel = row_start(lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2);
  uint32_t const first_bytes = lane < 16 ? 0x6420 : 0x7531;
  CUTE_UNROLL
  for (int share = 0; share < Count; ++share) {
    // The squares with i ^ j equal to this. Lanes from 16 on have the partner, whose i differs by `partner`.
    uint32_t const distance = first_share + share, partner = distance == 0 ? 1 : distance;
    uint32_t const own = (lane < 16 ? 0 : partner) * (next_row + next_unit);
    uint32_t const from = key ^ own ^ distance * next_unit, to = channel ^ own ^ distance * next_row;
    CUTE_UNROLL
    for (uint32_t pair = 0; pair < 4; ++pair) {
      // The i that have a zero where `partner` has its highest one.
      uint32_t const i = partner >= 4 ? pair : partner >= 2 ? pair + (pair & 2) : 2 * pair;
      uint32_t const square = i * (next_row + next_unit);
      uint32_t words[Panels][4];
      CUTE_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        auto& w = words[panel];
        SM75_U16x8_LDSM_T::copy(in_shared<uint128_t>(start + (from ^ square) + panel * panel_bytes), w[0], w[1], w[2],
                                w[3]);
      }
      CUTE_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        auto bytes = [&](int at, uint32_t flip) {
          return __byte_perm(words[panel][at], words[panel][at + 1], first_bytes ^ flip);
        };
        SM90_U32x4_STSM_N::copy(bytes(0, 0), bytes(0, 0x1111), bytes(2, 0), bytes(2, 0x1111),
                                in_shared<uint128_t>(start + (to ^ square) + panel * panel_bytes));
      }
    }
  }
}

// Where there are no converter warps, the three loaders share out a block of V: two shares for V's own, and three
// for each other.
template <class Traits>
CUTE_DEVICE void transpose_as_loader(typename Traits::Shared& shared, typename Traits::BlockRing::Position at,
                                     int member) {
  __syncwarp();
  shared.v_landed[at.stage].wait(at.phase);
  CUTE_NO_UNROLL
  for (int share = ::max(3 * member - 1, 0); share < 3 * member + 2; ++share) {
    transpose_panels<Traits::kValueDim / 128, 1>(&shared.v[at.stage], share);
  }
  publish_as_warp(shared.v_ring.full[at.stage]);
}

// A tile that leaves the second consumer without rows has it widen K, and V too where there are no converter warps.
template <class Traits, class Params>
CUTE_DEVICE bool consumer_widens(WorkTile const& tile, Params const& params) {
  return Traits::kWidens && any_lane(rows_in<Traits>(tile, params) <= Traits::kGroupRows);
}

// Converts Count quarters of each block, from `first` on.
template <class Traits, int Count, bool ManyRegisters = false>
struct Converter {
  using Position = typename Traits::BlockRing::Position;
  using Storage = typename Traits::KvStorage;

  typename Traits::Shared& shared;
  int first;

  CUTE_DEVICE void convert_keys(Position at) const {
    convert(shared.k_landed, shared.k_ring, at, [&](int quarter) {
      widen_rows<typename Traits::Element, Storage, Traits::kKeys, ManyRegisters>(shared.k[at.stage], quarter);
    });
  }

  // Where converter warps may leave K to an idle consumer, a block takes two arrivals for each quarter. So those warps
  // never fall a whole ring behind.
  CUTE_DEVICE void pass_keys(Position at) const {
    shared.k_landed[at.stage].wait(at.phase);
    if (elect_one_sync()) shared.k_ring.full[at.stage].arrive();
  }

  CUTE_DEVICE void convert_values(Position at) const {
    convert(shared.v_landed, shared.v_ring, at, [&](int quarter) {
      if constexpr (Traits::kWidens) {
        widen_rows<typename Traits::Weight, Storage, Traits::kKeys, ManyRegisters>(shared.v[at.stage], quarter);
      } else if constexpr (Traits::kTransposesV) {
        transpose_panels<Traits::kValueDim / 128, 2>(&shared.v[at.stage], 2 * quarter);
      }
    });
  }

 private:
  template <class Work>
  CUTE_DEVICE void convert(FullBarrier* landed, typename Traits::BlockRing& ring, Position at, Work work) const {
    __syncwarp();
    landed[at.stage].wait(at.phase);
    CUTE_NO_UNROLL
    for (int nth = 0; nth < Count; ++nth) work(first + nth), publish_as_warp(ring.full[at.stage]);
  }
};

}  // namespace fa3
