// How long a request is, and where it starts in a ragged batch.
#pragma once

#include "csrc/cutlass_kernels/pages.cuh"

namespace fa3 {

struct Sequence {
  int queries, keys;
  int q_start, k_start;

  template <class Traits, class Params>
  static CUTE_DEVICE Sequence of(Params const& params, int batch) {
    Span const q = span_of<Traits::kRagged>(params.q_lengths, batch);
    Span const k = Traits::kPaged ? Span{0, cached_tokens(params.k_lengths, batch)}
                                  : span_of<Traits::kRagged>(params.k_lengths, batch);
    return {q.length, k.length, q.start, k.start};
  }
};

}  // namespace fa3
