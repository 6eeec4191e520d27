// How long a request is, and where it starts in a ragged batch. python/fa3/_attention/policies/sequences.py is the
// host's side.
#pragma once

#include "csrc/cutlass_kernels/pages.cuh"

namespace fa3 {

struct Sequence {
  int queries, keys;
  int q_start;
  union {
    int k_start;
    int is_causal;  // where each request says so itself. Those are paged, and have no start.
  };

  template <class Traits, class Params>
  static CUTE_DEVICE Sequence of(Params const& params, int batch) {
    Span const q = span_of<Traits::kRagged>(params.q_lengths, batch);
    Span const k = Traits::kPaged ? Span{0, cached_tokens(params.k_lengths, batch)}
                                  : span_of<Traits::kRagged>(params.k_lengths, batch);
    Sequence sequence{q.length, k.length, q.start, k.start};
    if constexpr (Traits::kPaged) {
      if (Traits::kCausalByRequest) sequence.is_causal = static_cast<int const*>(params.causal_requests)[batch];
    }
    return sequence;
  }
};

// Visits the tokens of a ragged batch that lie outside its sequences. Block `index` of `blocks` does its share.
template <class Lengths, class Visit>
CUTE_DEVICE void for_unused_tokens(Lengths const& lengths, int index, int blocks, Visit visit) {
  Span const last = span_of<true>(lengths, lengths.sequences - 1);
  int const begin = span_of<true>(lengths, 0).start, used = ::max(last.start + last.length - begin, 0);
  for (int unused = index; unused < lengths.tokens - used; unused += blocks)
    visit(unused < begin ? unused : unused + used);
}

}  // namespace fa3
