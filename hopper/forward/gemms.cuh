// A consumer warpgroup's two multiplies. Each owns its place in the rings that feed it.
#pragma once

#include "csrc/cutlass_kernels/wgmma.cuh"
#include "hopper/forward/traits.cuh"

namespace fa3 {

// scores = Q K^T
template <class Traits>
struct ScoreGemm {
  typename Traits::Shared& shared;
  Seat seat;
  typename Traits::QRing::Position q_at;
  typename Traits::BlockRing::Position k_at;
  Operand<cute::max(Traits::kQRegisterSteps, 1)> q;

  CUTE_DEVICE void open_queries() {
    int const lane = lane_index();
    shared.q_ring[seat.group].wait(q_at);
    if (Traits::kPacked && !Traits::kFreesQEarly) tma_store_fence();  // wgmma reads through the copy engine's proxy
    CUTE_UNROLL
    for (int step = 0; !Traits::kQuantized && step < Traits::kQRegisterSteps; ++step) {
      SM75_U32x4_LDSM_N::copy(shared.q[seat.group].at(16 * seat.warp + lane % 16, 2 * step + lane / 16), q(0, step),
                              q(1, step), q(2, step), q(3, step));
    }
  }

  CUTE_DEVICE void wait_for_keys() const {
    shared.k_ring.wait(k_at);
    if (Traits::kGathered && !Traits::kWidens) tma_store_fence();
  }

  template <int FirstKey = 0, class Scores>
  CUTE_DEVICE void issue(Scores& scores) {
    using Mma = Wgmma<typename Traits::Key, 4 * kColumnsPerThread<Scores>, false>;
    // Always the group's own tile; but if the compiler knew, it would keep all its descriptors in registers, and spill.
    auto const& q_tile = shared.q[seat.group + opaque(k_at.stage) / Traits::kStages];
    warpgroup_arrive();
    if constexpr (Traits::kSeeded) {  // with strides of zero, the eight rows stand for all of both operands
      uint64_t const rows = (cast_smem_ptr_to_uint(shared.seed) & 0x3ffff) >> 4;
      Wgmma<float_e5m2_t, 4 * kColumnsPerThread<Scores>, false>::assign(scores.data(), rows, rows);
    }
    CUTE_UNROLL
    for (int step = 0; step < Traits::kScoreSteps; ++step) {
      uint64_t const keys = shared.k[k_at.stage].descriptor(FirstKey, 2 * step);
      auto multiply = [&](auto queries) {
        step == 0 && !Traits::kSeeded ? Mma::assign(scores.data(), queries, keys)
                                      : Mma::add(scores.data(), queries, keys, true);
      };
      step < Traits::kQRegisterSteps ? multiply(&q(0, step)) : multiply(q_tile.descriptor(0, 2 * step));
    }
    warpgroup_commit_batch();
  }

  template <int IssuedSince, class Scores>
  CUTE_DEVICE void finish(Scores& scores) {
    warpgroup_wait<IssuedSince>();
    fence_registers(scores);
    release_keys();
  }

  CUTE_DEVICE void release_keys() {
    seat.release_in_cluster(shared.k_ring.empty[k_at.stage]);
    k_at.advance();
  }

  CUTE_DEVICE void release_queries_if_done(bool after_first, bool after_last) {
    if (!(Traits::kFreesQEarly ? after_first : after_last)) return;
    if (Traits::kStagesOutputInQ) tma_store_wait<0>();
    __syncwarp();
    shared.q_ring[seat.group].empty[0].arrive(block_rank_in_cluster(), lane_index() == 0);
    q_at.advance();
  }
};

// The keys of a block that can have a weight.
enum class Part { kWhole, kLowerHalf, kUpperHalf };

// values += weights V
template <class Traits>
struct ValueGemm {
  using Mma = Wgmma<typename Traits::Weight, Traits::kValueColumns, !Traits::kFp8>;

  typename Traits::Shared& shared;
  Seat seat;
  typename Traits::BlockRing::Position at;

  CUTE_DEVICE void wait_for_values() const {
    shared.v_ring.wait(at);
    if (Traits::kGathered && !Traits::kConverts) tma_store_fence();
  }

  template <Part Keys>
  CUTE_DEVICE void issue(Operand<Traits::kValueSteps>& weights, typename Traits::Values& values, bool keep) {
    constexpr int first = Keys == Part::kUpperHalf ? Traits::kValueSteps / 2 : 0;
    constexpr int end = Keys == Part::kLowerHalf ? Traits::kValueSteps / 2 : Traits::kValueSteps;
    fence_registers(weights);
    fence_registers(values);
    warpgroup_arrive();
    auto const& tile = shared.v[at.stage];
    CUTE_UNROLL
    for (int step = first; step < end; ++step) {
      uint64_t const part = Traits::kFp8 ? tile.descriptor(0, 2 * step) : tile.descriptor(16 * step, 0);
      Mma::add(values.data(), &weights(0, step), part, keep || step > first);
    }
    warpgroup_commit_batch();
  }

  CUTE_DEVICE void finish(typename Traits::Values& values) {
    warpgroup_wait<0>();
    fence_registers(values);
    release_values();
  }

  CUTE_DEVICE void release_values() {
    seat.release_in_cluster(shared.v_ring.empty[at.stage]);
    at.advance();
  }
};

}  // namespace fa3
