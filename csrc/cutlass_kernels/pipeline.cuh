// Rings of shared-memory slots between one writer and its readers, and turn-taking between two warpgroups.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
using EmptyBarrier = cutlass::arch::ClusterBarrier;

// Publishes what a warp has written to shared memory, for wgmma and bulk copies to read.
CUTE_DEVICE void publish_as_warp(FullBarrier& barrier) {
  tma_store_fence();
  __syncwarp();
  if (elect_one_sync()) barrier.arrive();
}

template <int Stages>
struct Cursor {
  uint32_t stage = 0, phase = 0;

  static CUTE_DEVICE Cursor after(uint32_t steps) { return {steps % Stages, steps / Stages % 2}; }

  CUTE_DEVICE void advance() {
    if constexpr (Stages == 1) {
      phase ^= 1;
    } else if constexpr (Stages == 2) {
      phase ^= stage;
      stage ^= 1;
    } else if (++stage == Stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

template <int Stages>
struct Ring {
  using Position = Cursor<Stages>;

  FullBarrier full[Stages];
  EmptyBarrier empty[Stages];

  CUTE_DEVICE void init(int readers, int writers = 1) {
    CUTE_UNROLL
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(writers);
      empty[stage].init(readers);
    }
  }

  // Waits until the slot is free, and returns the barrier on which the writer publishes it.
  CUTE_DEVICE FullBarrier& acquire(Position at) {
    empty[at.stage].wait(at.phase ^ 1);
    return full[at.stage];
  }

  CUTE_DEVICE void wait(Position at) const { full[at.stage].wait(at.phase); }

  // Readers in another block arrive on these barriers, so the writer's block must outlive their last release.
  CUTE_DEVICE void drain(Position at) {
    CUTE_UNROLL
    for (int i = 0; i < Stages; ++i, at.advance()) acquire(at);
  }
};

// The hardware's barriers from number `First` on. Each opens when so many threads have arrived or wait.
template <int First, int Threads>
struct NamedBarriers {
  static CUTE_DEVICE void arrive(int nth = 0) {
    asm volatile("bar.arrive %0, %1;" ::"r"(First + nth), "n"(Threads) : "memory");
  }
  static CUTE_DEVICE void wait(int nth = 0) {
    asm volatile("bar.sync %0, %1;" ::"r"(First + nth), "n"(Threads) : "memory");
  }
};

// Two warpgroups alternate through the code between take() and pass(). Group 0 goes first.
struct Turns {
  using Barriers = NamedBarriers<1, 256>;
  int group;

  CUTE_DEVICE void start() const {
    if (group == 1) pass();
  }
  CUTE_DEVICE void take() const { Barriers::wait(group); }
  CUTE_DEVICE void pass() const { Barriers::arrive(1 - group); }
};

}  // namespace fa3
