// Neighbouring channels of a row, moved with one access.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

template <class Element, int Count>
struct alignas(sizeof(Element) * Count) Channels {
  Element values[Count];
};

}  // namespace fa3
