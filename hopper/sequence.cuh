// How long a request is, and where it starts in a ragged batch.
#pragma once

#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

struct Sequence {
  int queries, keys;
  int q_start, k_start;

  template <bool Ragged, class Params>
  static CUTE_DEVICE Sequence of(Params const& params, int batch) {
    Span const q = span_of<Ragged>(params.q_lengths, batch), k = span_of<Ragged>(params.k_lengths, batch);
    return {q.length, k.length, q.start, k.start};
  }
};

}  // namespace fa3
