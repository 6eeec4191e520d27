// How long a request is.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

struct Sequence {
  int queries, keys;

  template <class Params>
  static CUTE_DEVICE Sequence of(Params const& params, int /* batch */) {
    return {params.queries, params.keys};
  }
};

}  // namespace fa3
