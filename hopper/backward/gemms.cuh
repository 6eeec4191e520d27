// A consumer warpgroup's five multiplies. Keys are the rows of all but dQ, so the weights feed dV from registers.
//
// A wgmma of 64 columns takes about half as long again if A is in shared memory. So at head dim 128 dQ has 128
// columns, and part of K is in registers.
#pragma once

#include "csrc/cutlass_kernels/wgmma.cuh"
#include "hopper/backward/traits.cuh"

namespace fa3 {

template <class Traits>
struct BackwardGemms {
  using Element = typename Traits::Element;
  using Block = Accumulator<Traits::kQueries>;
  using Sums = Accumulator<Traits::kOwnChannels>;

  int group;
  Operand<cute::max(Traits::kHeldSteps, 1)> held;  // the first channels of K

  CUTE_DEVICE int first_key() const { return Traits::kSharesKeys ? 0 : 64 * group; }
  CUTE_DEVICE int first_channel() const { return Traits::kSharesKeys ? Traits::kOwnChannels * group : 0; }

  CUTE_DEVICE void hold_keys(typename Traits::KeyTile& k, int warp_key) {
    int const lane = lane_index();
    CUTE_UNROLL
    for (int step = 0; step < Traits::kHeldSteps; ++step) {
      SM75_U32x4_LDSM_N::copy(k.at(warp_key + lane % 16, 2 * step + lane / 16), held(0, step), held(1, step),
                              held(2, step), held(3, step));
    }
  }

  CUTE_DEVICE void issue_scores(Block& scores, typename Traits::KeyTile const& k, typename Traits::QueryTile const& q) {
    issue_block<Traits::kHeadDim, Traits::kHeldSteps>(scores, k, q);
  }

  CUTE_DEVICE void issue_dweights(Block& dweights, typename Traits::KeyTile const& v,
                                  typename Traits::QueryTile const& dout) {
    issue_block<Traits::kValueDim, 0>(dweights, v, dout);
  }

  // dV += P^T dO, or dK += dS^T Q.
  CUTE_DEVICE void issue_sums(Sums& sums, Operand<Traits::kQueries / 16>& factors,
                              typename Traits::QueryTile const& queries, bool keep) const {
    uint64_t const b = moved(queries.descriptor(0, 0), queries, 0, first_channel() / 8);
    fence_registers(factors);
    fence_registers(sums);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < Traits::kQueries / 16; ++step) {
      Wgmma<Element, Traits::kOwnChannels, true>::add(sums.data(), &factors(0, step), moved(b, queries, 16 * step, 0),
                                                      keep || step > 0);
    }
    warpgroup_commit_batch();
  }

  // dS K, from this row and channel on.
  template <class Values>
  CUTE_DEVICE void issue_dq(Values& dq, typename Traits::GradientTile const& gradients,
                            typename Traits::KeyTile const& keys, int row, int channel) const {
    using Mma = Wgmma<Element, 4 * kColumnsPerThread<Values>, true, true>;
    uint64_t const a = moved(fresh(gradients.descriptor(0, 0)), gradients, 0, row / 8);
    uint64_t const b = moved(fresh(keys.descriptor(0, 0)), keys, 0, channel / 8);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < Traits::kKeys / 16; ++step) {
      uint64_t const a_step = moved(a, gradients, 16 * step, 0), b_step = moved(b, keys, 16 * step, 0);
      step == 0 ? Mma::assign(dq.data(), a_step, b_step) : Mma::add(dq.data(), a_step, b_step, true);
    }
    warpgroup_commit_batch();
  }

 private:
  template <int Channels, int HeldSteps>
  CUTE_DEVICE void issue_block(Block& block, typename Traits::KeyTile const& keys,
                               typename Traits::QueryTile const& queries) {
    using Mma = Wgmma<Element, Traits::kQueries, false>;
    uint64_t const a = moved(fresh(keys.descriptor(0, 0)), keys, first_key(), 0), b = queries.descriptor(0, 0);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < Channels / 16; ++step) {
      auto multiply = [&](auto a_step) {
        uint64_t const b_step = moved(b, queries, 0, 2 * step);
        step == 0 ? Mma::assign(block.data(), a_step, b_step) : Mma::add(block.data(), a_step, b_step, true);
      };
      step < HeldSteps ? multiply(&held(0, step)) : multiply(moved(a, keys, 0, 2 * step));
    }
    warpgroup_commit_batch();
  }

  template <class Tile>
  static CUTE_DEVICE uint64_t moved(uint64_t descriptor, Tile const&, int row, int unit) {
    GmmaDescriptor result;
    result.desc_ = descriptor;
    result.reg32_[0] += typename Tile::Plain{}(row, unit);
    return result;
  }

  // Hides a descriptor's value. Otherwise the compiler keeps each one that never changes in a register, and spills.
  static CUTE_DEVICE uint64_t fresh(uint64_t descriptor) {
    GmmaDescriptor result;
    result.desc_ = descriptor;
    result.reg32_[0] = opaque(result.reg32_[0]);
    return result;
  }
};

}  // namespace fa3
