// The parts of CuTe that the kernels use. <cute/tensor.hpp> would add every MMA atom and double the compile time.
#pragma once

#include <cute/tensor_impl.hpp>
#include <cute/swizzle_layout.hpp>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

namespace fa3 {

using namespace cute;

constexpr uint32_t kAllLanes = 0xffffffff;

// Read afresh each time: otherwise the compiler keeps every address derived from it in registers through the main loop.
CUTE_DEVICE int lane_index() {
  uint32_t lane;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(lane));
  return lane % 32;
}

CUTE_DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition); }

// The same value, of which the compiler then knows nothing.
CUTE_DEVICE uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Tells the compiler that all lanes agree, so that what depends on the value can live in uniform registers.
CUTE_DEVICE int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Over runs of so many neighbouring lanes. Each of them gets the sum.
template <int Lanes = 32, class Number>
CUTE_DEVICE Number sum_over_warp(Number value) {
  CUTE_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <class Number>
CUTE_DEVICE Number sum_through_lane(Number value) {
  int const lane = lane_index();
  CUTE_UNROLL
  for (int step = 1; step < 32; step *= 2) {
    Number const earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane >= step) value += earlier;
  }
  return value;
}

// The same variable in another block of the cluster.
template <class Value>
CUTE_DEVICE Value& in_block(Value& own, int rank) {
  return *static_cast<Value*>(__cluster_map_shared_rank(&own, rank));
}

CUTE_DEVICE void prefetch_to_l1(void const* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
CUTE_DEVICE void prefetch_to_l2(void const* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

CUTE_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Kernels start while the one before them drains. This call must come before any access to global memory.
CUTE_DEVICE void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  let_next_kernel_start();
}

}  // namespace fa3
