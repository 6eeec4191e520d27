// A row that a cluster reads once and then holds in shared memory, as far as that has room.
#pragma once

#include "csrc/cutlass_kernels/gather.cuh"
#include "csrc/cutlass_kernels/sampling/row.cuh"

namespace fa3 {

// A thread has quads of neighbouring tokens. `read(value)` gives the word that stands for a token, which must be what
// the held words now are. Past the row's end the value is NaN.
template <class Element, int Threads, int HeldQuads>
class HeldRow {
 public:
  CUTE_DEVICE HeldRow(Element const* data, int vocabulary)
      : data(reinterpret_cast<Bits const*>(data)),
        vocabulary(vocabulary),
        stride(4 * Threads * cluster_blocks()),
        first(4 * (Threads * block_rank_in_cluster() + threadIdx.x)),
        quads(vocabulary + stride - 1 >> __popc(stride - 1)),
        held(::min(quads, HeldQuads)) {}

  CUTE_DEVICE int own_tokens() const { return 4 * quads; }

  // All of an aligned row's loads are in flight at once, as they need no registers.
  CUTE_DEVICE void fetch() const {
    int nth = 0;
    if (reinterpret_cast<uintptr_t>(data) % sizeof(Quad) == 0) {
      CUTE_UNROLL
      for (int each = 0; each < HeldQuads; ++each) {
        if (token(each) + 4 > vocabulary) continue;
        uint32_t const to = cast_smem_ptr_to_uint(&slot(each));
        if constexpr (sizeof(Quad) == 16) {
          copy_unit_async(to, reinterpret_cast<char const*>(data + token(each)), true);
        } else {
          asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(data + token(each)));
        }
        nth = each + 1;
      }
    }
    commit_copies();
#pragma unroll 2
    for (; nth < held; ++nth) raw(nth) = load_quad(nth);
  }

  // After fetch(). Also visits the words, as for_each does.
  template <class Read, class Visit>
  CUTE_DEVICE void fill(Read read, Visit visit) const {
    wait_for_copies<0>();
#pragma unroll 2
    for (int nth = 0; nth < held; ++nth) visit_quad(nth, slot(nth) = words_of(raw(nth), read), visit);
    for_rest(read, visit);
    __syncwarp();
  }

  template <class Convert>
  CUTE_DEVICE void replace(Convert convert) const {
#pragma unroll 2
    for (int nth = 0; nth < held; ++nth) {
      uint4 const words = slot(nth);
      slot(nth) = {convert(words.x), convert(words.y), convert(words.z), convert(words.w)};
    }
    __syncwarp();
  }

  // Calls visit(token, word), always in the same order.
  template <class Read, class Visit>
  CUTE_DEVICE void for_each(Read read, Visit visit) const {
#pragma unroll 2
    for (int nth = 0; nth < held; ++nth) visit_quad(nth, slot(nth), visit);
    for_rest(read, visit);
  }

  // The token and the word that a lane of this warp visits after `index` others.
  template <class Read>
  CUTE_DEVICE uint2 of_lane(int lane, int index, Read read) const {
    int const apart = lane - lane_index(), nth = index / 4;
    uint32_t const found = token(nth) + 4 * apart + index % 4;
    return {found, nth < held ? (&(&slot(nth))[apart].x)[index % 4] : read(value_of(load(found)))};
  }

 private:
  using Bits = uint_bit_t<8 * sizeof(Element)>;
  struct alignas(4 * sizeof(Bits)) Quad {
    Bits at[4];
  };

  CUTE_DEVICE uint32_t token(int nth) const { return first + nth * stride; }
  CUTE_DEVICE Bits load(uint32_t token) const { return token < vocabulary ? data[token] : Bits(~0u); }
  static CUTE_DEVICE float value_of(Bits bits) { return float(reinterpret_cast<Element const&>(bits)); }

  CUTE_DEVICE Quad load_quad(int nth) const {
    return {load(token(nth)), load(token(nth) + 1), load(token(nth) + 2), load(token(nth) + 3)};
  }

  template <class Read>
  static CUTE_DEVICE uint4 words_of(Quad quad, Read read) {
    return {read(value_of(quad.at[0])), read(value_of(quad.at[1])), read(value_of(quad.at[2])),
            read(value_of(quad.at[3]))};
  }

  template <class Visit>
  CUTE_DEVICE void visit_quad(int nth, uint4 words, Visit visit) const {
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) visit(token(nth) + i, (&words.x)[i]);
  }

  template <class Read, class Visit>
  CUTE_DEVICE void for_rest(Read read, Visit visit) const {
    CUTE_NO_UNROLL
    for (int nth = held; nth < quads; ++nth) visit_quad(nth, words_of(load_quad(nth), read), visit);
  }

  // It holds the quad as it came, and then its words.
  union Slot {
    Quad raw;
    uint4 words;
  };
  static CUTE_DEVICE Slot& place(int nth) {
    extern __shared__ __align__(16) char shared_bytes[];
    return reinterpret_cast<Slot*>(shared_bytes)[nth * Threads + threadIdx.x];
  }
  static CUTE_DEVICE Quad& raw(int nth) { return place(nth).raw; }
  static CUTE_DEVICE uint4& slot(int nth) { return place(nth).words; }

  Bits const* data;
  uint32_t vocabulary, stride, first;
  int quads, held;
};

}  // namespace fa3
