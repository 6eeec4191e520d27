// The multiplies that both kinds of consumer issue.
#pragma once

#include "csrc/cutlass_kernels/wgmma.cuh"
#include "hopper/backward/traits.cuh"

namespace fa3 {

// A tile's descriptor, some rows and 16-byte units further on.
template <class Tile>
CUTE_DEVICE uint64_t moved(uint64_t descriptor, Tile const&, int row, int unit) {
  GmmaDescriptor result;
  result.desc_ = descriptor;
  result.reg32_[0] += typename Tile::Plain{}(row, unit);
  return result;
}

// Hides a descriptor's value. Otherwise the compiler keeps each one that never changes in a register, and spills.
template <class Tile>
CUTE_DEVICE uint64_t fresh_descriptor(Tile const& tile) {
  GmmaDescriptor result;
  result.desc_ = tile.descriptor(0, 0);
  result.reg32_[0] = opaque(result.reg32_[0]);
  return result;
}

// The dot products of 64 rows of one tile with those of another from `first_column` on. The first `HeldSteps` steps of
// 16 channels of the former come from registers.
template <class Element, int Channels, int HeldSteps = 0, class Values, class Rows, class Columns>
CUTE_DEVICE void issue_dots(Values& dots, Rows const& rows, int first_row, Columns const& columns,
                            uint32_t const* held = nullptr, int first_column = 0) {
  using Mma = Wgmma<Element, 4 * kColumnsPerThread<Values>, false>;
  uint64_t const a = moved(fresh_descriptor(rows), rows, first_row, 0), b = fresh_descriptor(columns);
  warpgroup_arrive();
  CUTE_UNROLL
  for (int step = 0; step < Channels / 16; ++step) {
    auto multiply = [&](auto a_step) {
      uint64_t const b_step = moved(b, columns, first_column, 2 * step);
      step == 0 ? Mma::assign(dots.data(), a_step, b_step) : Mma::add(dots.data(), a_step, b_step, true);
    };
    step < HeldSteps ? multiply(held + 4 * step) : multiply(moved(a, rows, 0, 2 * step));
  }
  warpgroup_commit_batch();
}

// dS K, from this query and channel on.
template <class Traits, class Values>
CUTE_DEVICE void issue_dq(Values& dq, typename Traits::ScoreTile const& gradients, typename Traits::KTile const& keys,
                          int query, int channel) {
  using Mma = Wgmma<typename Traits::Element, 4 * kColumnsPerThread<Values>, true, true>;
  uint64_t const a = moved(fresh_descriptor(gradients), gradients, 0, query / 8);
  uint64_t const b = moved(fresh_descriptor(keys), keys, 0, channel / 8);
  warpgroup_arrive();
  CUTE_UNROLL
  for (int step = 0; step < Traits::kKeys / 16; ++step) {
    uint64_t const a_step = moved(a, gradients, 16 * step, 0), b_step = moved(b, keys, 16 * step, 0);
    step == 0 ? Mma::assign(dq.data(), a_step, b_step) : Mma::add(dq.data(), a_step, b_step, true);
  }
  warpgroup_commit_batch();
}

template <int IssuedSince, class Values>
CUTE_DEVICE void wait_for_product(Values& values) {
  warpgroup_wait<IssuedSince>();
  fence_registers(values);
}

}  // namespace fa3
