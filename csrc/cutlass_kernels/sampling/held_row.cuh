// A row that a cluster reads once and then holds in shared memory, as far as that has room.
#pragma once

#include "csrc/cutlass_kernels/sampling/row.cuh"

namespace fa3 {

// A thread has quads of tokens, and sees only its own. `read(token)` gives the word that stands for a token.
template <int Threads, int HeldQuads>
class HeldRow {
 public:
  CUTE_DEVICE explicit HeldRow(int vocabulary)
      : vocabulary(vocabulary),
        stride(4 * Threads * cluster_blocks()),
        first(4 * Threads * block_rank_in_cluster() + threadIdx.x),
        quads(ceil_div(vocabulary, stride)),
        held(::min(quads, HeldQuads)) {}

  // Past the row's end the word is zero.
  template <class Read>
  CUTE_DEVICE void fill(Read read) const {
    constexpr int in_flight = 4;
    CUTE_NO_UNROLL
    for (int nth = 0; nth < held; nth += in_flight) {
      uint4 words[in_flight];
      CUTE_UNROLL
      for (int i = 0; i < in_flight; ++i) words[i] = load(read, nth + i);
      CUTE_UNROLL
      for (int i = 0; i < in_flight; ++i) slot(nth + i) = words[i];
    }
    static_assert(HeldQuads % in_flight == 0);
  }

  template <class Convert>
  CUTE_DEVICE void replace(Convert convert) const {
#pragma unroll 2
    for (int nth = 0; nth < held; ++nth) {
      uint4 const words = slot(nth);
      slot(nth) = {convert(words.x), convert(words.y), convert(words.z), convert(words.w)};
    }
  }

  // Calls visit(token, word), always in the same order. `read` must give what the held words now are.
  template <class Read, class Visit>
  CUTE_DEVICE void for_each(Read read, Visit visit) const {
    auto visit_quad = [&](int nth, uint4 words) {
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) visit(token(nth, i), (&words.x)[i]);
    };
#pragma unroll 2
    for (int nth = 0; nth < held; ++nth) visit_quad(nth, slot(nth));
    CUTE_NO_UNROLL
    for (int nth = held; nth < quads; ++nth) visit_quad(nth, load(read, nth));
  }

 private:
  CUTE_DEVICE int token(int nth, int i) const { return first + nth * stride + i * Threads; }

  template <class Read>
  CUTE_DEVICE uint4 load(Read read, int nth) const {
    auto word = [&](int i) -> uint32_t {
      uint32_t const found = read(::min(token(nth, i), vocabulary - 1));
      return token(nth, i) < vocabulary ? found : 0;
    };
    return {word(0), word(1), word(2), word(3)};
  }

  static CUTE_DEVICE uint4& slot(int nth) {
    extern __shared__ __align__(16) char shared_bytes[];
    return reinterpret_cast<uint4*>(shared_bytes)[nth * Threads + threadIdx.x];
  }

  int vocabulary, stride, first, quads, held;
};

}  // namespace fa3
