// What the kernels for large heads share. No block of theirs fits shared memory twice, so operands stream through a
// ring of panels: 64 tokens of 64 channels, each freed as soon as it has been multiplied.
//
// A result of 512 channels is half of the registers. So one warpgroup, the front, multiplies the scores and turns them
// into factors, and two more, the back, each multiply those into half of the result. The front hands a block on only
// once all its panels have landed.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/pipeline.cuh"
#include "csrc/cutlass_kernels/tile.cuh"
#include "csrc/cutlass_kernels/wgmma.cuh"

namespace fa3 {

using Panel = SharedTile<64, 128>;
constexpr int kAllPanels = 27, kPanelThreads = 512;
constexpr int kLoaderRegisters = 40, kFrontRegisters = 136, kBackRegisters = 168;

struct Slot {
  uint32_t index = 0, phase = 0;
};

// A descriptor, some rows and 16-byte units further on.
CUTE_DEVICE uint64_t within_panel(uint64_t descriptor, int row, int unit) {
  GmmaDescriptor result;
  result.desc_ = descriptor;
  result.reg32_[0] += row * Panel::kPanelUnits + unit;
  return result;
}

// The first `Slots` panels are the ring, and the others stay for a whole tile.
template <int Slots>
struct PanelMemory {
  Panel panels[kAllPanels];
  uint4 factors[4][128];  // operand A, by step and thread
  float4 row_factors[32];
  FullBarrier full[kAllPanels];
  EmptyBarrier empty[kAllPanels];

  CUTE_DEVICE void init(int cluster_size) {
    if (threadIdx.x < kAllPanels) full[threadIdx.x].init(1), empty[threadIdx.x].init(cluster_size);
  }

  static CUTE_DEVICE Slot ahead(Slot at, int steps) {
    bool const wraps = at.index + steps >= Slots;
    return {at.index + steps - wraps * Slots, at.phase ^ wraps};
  }
  static CUTE_DEVICE Slot resident(int nth, uint32_t phase) { return {uint32_t(Slots + nth), phase}; }

  CUTE_DEVICE void wait(Slot at) const { full[at.index].wait(at.phase); }
  CUTE_DEVICE bool has_landed(Slot at) const { return full[at.index].test_wait(at.phase); }
  CUTE_DEVICE FullBarrier& acquire(Slot at) { return empty[at.index].wait(at.phase ^ 1), full[at.index]; }

  CUTE_DEVICE uint64_t descriptor(Slot at) const { return within_panel(panels[0].descriptor(0, 0), 64 * at.index, 0); }

  // By a whole warpgroup, of which lane 0 of warp n tells block n of the cluster.
  CUTE_DEVICE void release(Slot at, int cluster_size) {
    empty[at.index].arrive(threadIdx.x / 32 % 4, threadIdx.x % 32 == 0 && threadIdx.x / 32 % 4 < cluster_size);
  }
};

// One panel's share of the dot products. `rows` is a descriptor, or its four steps in registers.
template <class Element, class Rows>
CUTE_DEVICE void issue_panel_dots(Accumulator<64>& dots, Rows rows, uint64_t columns, bool is_first) {
  using Mma = Wgmma<Element, 64, false>;
  CUTE_UNROLL
  for (int step = 0; step < 4; ++step) {
    auto multiply = [&](auto a) {
      uint64_t const b = within_panel(columns, 0, 2 * step);
      is_first&& step == 0 ? Mma::assign(dots.data(), a, b) : Mma::add(dots.data(), a, b, true);
    };
    if constexpr (is_same_v<Rows, uint64_t>) {
      multiply(within_panel(rows, 0, 2 * step));
    } else {
      multiply(rows + 4 * step);
    }
  }
}

// Where the warpgroups meet. Named barriers answer sooner than those in shared memory, which wgmma keeps busy.
using QueriesHeld = NamedBarriers<1, 128>;
using FactorsFree = NamedBarriers<2, 384>;
using FactorsReady = NamedBarriers<3, 256>;  // one for each half of the back
using KeysWidened = NamedBarriers<5, 384>;   // one for even blocks, and one for odd

// If `Fences`, a panel may come straight from cp.async, which does not write through the proxy that wgmma reads.
template <class Memory, bool Fences = false>
struct Front {
  Memory& memory;
  int cluster_size;
  Slot at;

  // Lane n asks whether the n-th of the next panels has landed. The answer takes as long as a panel's multiplies.
  CUTE_DEVICE bool ask(int panels) const {
    return memory.has_landed(Memory::ahead(at, ::min(lane_index(), panels - 1)));
  }

  // A bit for each panel.
  static CUTE_DEVICE uint32_t collect(bool answer) {
    uint32_t const bits = __ballot_sync(kAllLanes, answer);
    if (Fences) tma_store_fence();
    return bits;
  }

  CUTE_DEVICE uint32_t landed(int panels) const { return collect(ask(panels)); }

  // Calls issue(nth, descriptor) for the next `Panels` as they land. The first `Kept` are the back's to free.
  template <int Panels, int Kept, class Issue, class Meanwhile>
  CUTE_DEVICE void multiply(Accumulator<64>& dots, uint32_t known_to_have_landed, Issue issue, Meanwhile meanwhile) {
    constexpr int lag = 2;
    CUTE_UNROLL
    for (int nth = 0; nth < Panels; ++nth) {
      Slot const slot = Memory::ahead(at, nth);
      if (!(known_to_have_landed >> nth & 1)) {
        memory.wait(slot);
        if (Fences) tma_store_fence();
      }
      warpgroup_arrive();
      issue(nth, memory.descriptor(slot));
      warpgroup_commit_batch();
      if (nth - lag >= Kept) warpgroup_wait<lag>(), memory.release(Memory::ahead(at, nth - lag), cluster_size);
    }
    meanwhile();
    warpgroup_wait<0>();
    fence_registers(dots);
    CUTE_UNROLL
    for (int nth = cute::max(Panels - lag, Kept); nth < Panels; ++nth)
      memory.release(Memory::ahead(at, nth), cluster_size);
    at = Memory::ahead(at, Panels);
  }

  // For those that only the back multiplies.
  CUTE_DEVICE void pass(int panels, uint32_t known_to_have_landed = 0) {
    if (panels == 0) return;
    while (~known_to_have_landed & (1u << panels) - 1) known_to_have_landed = landed(panels);
    at = Memory::ahead(at, panels);
  }

  // If Transposed, the back's rows are the factors' columns. Each half then waits for its FactorsReady.
  template <bool Transposed = false>
  CUTE_DEVICE void write(Operand<4> const& words, float4 row_factors = {}) {
    int const thread = threadIdx.x % 128;
    FactorsFree::wait();
    CUTE_UNROLL
    for (int step = 0; step < 4; ++step) {
      if constexpr (Transposed) {
        memory.factors[thread / 32][32 * step + thread % 32] = {transposed(words(0, step)), transposed(words(2, step)),
                                                                transposed(words(1, step)), transposed(words(3, step))};
      } else {
        memory.factors[step][thread] = {words(0, step), words(1, step), words(2, step), words(3, step)};
      }
    }
    memory.row_factors[thread / 4] = row_factors;
  }
};

template <class Element, int Panels, class Memory>
struct Back {
  Memory& memory;
  int cluster_size;
  Accumulator<64> sums[Panels];

  // What the front says of this thread's rows, with its factors.
  CUTE_DEVICE float4 const& row_factors() const { return memory.row_factors[threadIdx.x % 128 / 4]; }

  // Multiplies the factors with the panels from `first` on, and frees them. The registers hold three of their four
  // steps.
  CUTE_DEVICE void multiply(Slot first, bool keep) {
    Operand<1> words[3];
    auto load = [&](int step) {
      uint4 const own = memory.factors[step][threadIdx.x % 128];
      CUTE_UNROLL
      for (int word = 0; word < 4; ++word) words[step % 3](word) = (&own.x)[word];
      fence_registers(words[step % 3]);
    };
    load(0), load(1), load(2);
    fence_sums();
    CUTE_UNROLL
    for (int step = 0; step < 4; ++step) {
      if (step == 3) warpgroup_wait<2>(), fence_registers(words[0]), load(3);
      warpgroup_arrive();
      CUTE_UNROLL
      for (int nth = 0; nth < Panels; ++nth) {
        uint64_t const b = within_panel(memory.descriptor(Memory::ahead(first, nth)), 16 * step, 0);
        Wgmma<Element, 64, true>::add(sums[nth].data(), words[step % 3].data(), b, keep || step > 0);
        if (step == 3 || nth == Panels - 1) warpgroup_commit_batch();
      }
    }
    for_each(make_int_sequence<Panels>{}, [&](auto nth) {
      warpgroup_wait<Panels - 1 - decltype(nth)::value>();
      memory.release(Memory::ahead(first, nth), cluster_size);
    });
    fence_sums();
  }

 private:
  CUTE_DEVICE void fence_sums() {
    CUTE_UNROLL
    for (auto& each : sums) fence_registers(each);
  }
};

}  // namespace fa3
