// Warpgroup matrix multiplies.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// One 64 x N instruction over 32 bytes of the inner dimension. The front end generates the shapes that a kernel uses,
// because CUTLASS's header of all shapes takes longer to parse than the rest takes to compile. A is four registers or
// a descriptor:
//   assign(d, a, b)                   D = A B
//   add(d, a, b, keep)                D = A B + (keep ? D : 0)
template <class Element, int N, bool MNMajorB, bool MNMajorA = false>
struct Wgmma;

// Keeps the compiler from moving accesses to these registers across the asynchronous instructions that own them.
template <class Fragment>
CUTE_DEVICE void fence_registers(Fragment& fragment) {
  CUTE_UNROLL
  for (int i = 0; i < size(fragment); ++i) warpgroup_fence_operand(fragment.data()[i]);
}

}  // namespace fa3
