// A consumer warpgroup's five multiplies. Keys are the rows of all but dQ, so the weights feed dV from registers.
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

  CUTE_DEVICE int first_key() const { return Traits::kSharesKeys ? 0 : 64 * group; }
  CUTE_DEVICE int first_channel() const { return Traits::kSharesKeys ? Traits::kOwnChannels * group : 0; }

  // K Q^T, or V dO^T.
  template <int Channels>
  CUTE_DEVICE void issue_block(Block& block, typename Traits::KeyTile const& keys,
                               typename Traits::QueryTile const& queries) const {
    using Mma = Wgmma<Element, Traits::kQueries, false>;
    uint64_t const a = fresh(keys.descriptor(0, 0)) + 8 * first_key(), b = queries.descriptor(0, 0);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < Channels / 16; ++step) {
      uint64_t const a_step = moved(a, keys, 0, 2 * step), b_step = moved(b, queries, 0, 2 * step);
      step == 0 ? Mma::assign(block.data(), a_step, b_step) : Mma::add(block.data(), a_step, b_step, true);
    }
    warpgroup_commit_batch();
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

  // The chunk of dS K at this row and channel.
  CUTE_DEVICE void issue_dq(Accumulator<64>& dq, typename Traits::GradientTile const& gradients,
                            typename Traits::KeyTile const& keys, int row, int channel) const {
    using Mma = Wgmma<Element, 64, true, true>;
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
  template <class Tile>
  static CUTE_DEVICE uint64_t moved(uint64_t descriptor, Tile const&, int row, int unit) {
    GmmaDescriptor result;
    result.desc_ = descriptor;
    result.reg32_[0] += typename Tile::Plain{}(row, unit);
    return result;
  }

  // Or the compiler would keep every descriptor that never changes in a register, and spill.
  static CUTE_DEVICE uint64_t fresh(uint64_t descriptor) {
    GmmaDescriptor result;
    result.desc_ = descriptor;
    result.reg32_[0] = opaque(result.reg32_[0]);
    return result;
  }
};

}  // namespace fa3
