// All warps of a cluster tell each other a few numbers. That takes one store to each block, and no cluster barrier.
#pragma once

#include "csrc/cutlass_kernels/pipeline.cuh"
#include "csrc/cutlass_kernels/sampling/row.cuh"

namespace fa3 {

struct alignas(16) Offer {
  uint32_t words[2];
  double amount;
};

// The cluster must have several blocks. What was offered can be read until this warp's next offer.
template <int Threads>
class Meeting {
 public:
  // A cluster_wait must follow before the first offer.
  CUTE_DEVICE Meeting() {
    if (threadIdx.x < 2) barrier(threadIdx.x).init(1);
    cutlass::arch::fence_barrier_init();
    cluster_arrive_relaxed();
  }

  // All lanes pass the same offer.
  CUTE_DEVICE void meet(Offer own) {
    at.advance();
    FullBarrier& full = barrier(at.stage);
    if (threadIdx.x == 0) full.arrive_and_expect_tx(sizeof(Offer) * seats());
    if (int const rank = lane_index(); rank < cluster_blocks()) {
      auto remote = [&](void const* own) { return set_block_rank(cast_smem_ptr_to_uint(own), rank); };
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                   :
                   : "r"(remote(&(*this)[seat()])), "r"(remote(&full)), "r"(own.words[0]), "r"(own.words[1]),
                     "r"(__double2loint(own.amount)), "r"(__double2hiint(own.amount))
                   : "memory");
    }
    full.wait(at.phase);
    asm volatile("" ::: "memory");
    __syncwarp();
  }

  static CUTE_DEVICE int seat() { return block_rank_in_cluster() * kWarps + threadIdx.x / 32; }
  static CUTE_DEVICE int seats() { return kWarps * cluster_blocks(); }

  // Two sides, since one warp may offer again while another still reads.
  CUTE_DEVICE Offer const& operator[](int seat) const {
    __shared__ Offer offers[2][kWarps * kMostBlocks];
    return offers[at.stage][seat];
  }

  CUTE_DEVICE uint32_t sum(int nth) const {
    uint32_t own = 0;
    for_own_seats([&](Offer const& each) { own += each.words[nth]; });
    return __reduce_add_sync(kAllLanes, own);
  }

  CUTE_DEVICE uint32_t largest(int nth) const {
    uint32_t own = 0;
    for_own_seats([&](Offer const& each) { own = ::max(own, each.words[nth]); });
    return __reduce_max_sync(kAllLanes, own);
  }

  // Of every 32nd seat from this lane's on.
  CUTE_DEVICE double lane_amount() const {
    double own = 0;
    for_own_seats([&](Offer const& each) { own += each.amount; });
    return own;
  }

 private:
  static constexpr int kWarps = Threads / 32;
  static_assert(kWarps % 16 == 0);

  static CUTE_DEVICE FullBarrier& barrier(int side) {
    __shared__ uint64_t barriers[2];
    return reinterpret_cast<FullBarrier&>(barriers[side]);
  }

  template <class Visit>
  CUTE_DEVICE void for_own_seats(Visit visit) const {
    int const lane = lane_index();
    CUTE_UNROLL
    for (int first = 0; first < kWarps * kMostBlocks; first += 32) {
      if (first < seats()) visit((*this)[first + lane]);
    }
  }

  Cursor<2> at{1, 1};  // just before the first
};

}  // namespace fa3
