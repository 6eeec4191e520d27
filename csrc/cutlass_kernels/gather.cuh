// A warp copies rows from anywhere in global memory to shared memory, 16 bytes at a time.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// Writes zeros, and reads nothing, unless `present`. It takes no cache hint: with one, ptxas 13.0 can emit an illegal
// instruction.
CUTE_DEVICE void copy_unit_async(uint32_t to, char const* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0));
}

CUTE_DEVICE void copy_word_async(uint32_t to, void const* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(present ? 4 : 0));
}

// As assembly, or each store would get a branch.
CUTE_DEVICE void store_streaming_if(bool condition, uint4* to, uint4 value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cs.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(int(condition)),
      "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

CUTE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Only for this thread's own copies.
template <int GroupsLeft>
CUTE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(GroupsLeft) : "memory");
}

// Neighbouring lanes share a row, as many as divide its units.
template <int Units, int MostLanes = 8>
constexpr int kRowLanes = Units % MostLanes == 0 ? MostLanes : kRowLanes<Units, MostLanes / 2>;
template <int Units>
constexpr int kRowLanes<Units, 1> = 1;

// Rows of a tile, each copied by RowLanes lanes.
template <int Rows, int RowLanes>
struct Gather {
  static constexpr int kPassRows = 32 / RowLanes;
  static_assert(kPassRows <= Rows && Rows <= 32);

  int lane;

  // The row whose address this lane finds. It is one that its own neighbours copy, which makes the exchange cheap.
  CUTE_DEVICE int own_row() const { return (lane % RowLanes * kPassRows + lane / RowLanes) % Rows; }

  // The copies that fill a tile. They can be issued in several shares, in order.
  template <int Units, class Tile>
  struct Copies {
    static constexpr int kPassCopies = Units / RowLanes, kCount = Rows / kPassRows * kPassCopies;

    Tile& to;
    int first_row, first_unit;
    char const* own_address;
    uint32_t present, present_at_end;
    uint64_t from;

    CUTE_DEVICE void issue(int share, int shares) {
      CUTE_UNROLL
      for (int nth = 0; nth < kCount; ++nth) {
        if (nth * shares / kCount != share) continue;
        int const pass = nth / kPassCopies, step = nth % kPassCopies * RowLanes;
        if (step == 0) from = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own_address), pass, RowLanes);
        copy_unit_async(to.address(first_row, first_unit, pass * kPassRows, step),
                        reinterpret_cast<char const*>(from + 16 * first_unit) + 16 * step,
                        (step + RowLanes < Units ? present : present_at_end) & 1 << pass);
      }
    }
  };

  // A null address gives a row of zeros. Rows have `units` of the tile's Units, which is all or all but one. They land
  // from the tile's `first_row` on.
  template <int Units, class Tile>
  CUTE_DEVICE Copies<Units, Tile> prepare(char const* own_address, int units, Tile& to, int first_row = 0) const {
    int const first_unit = lane % RowLanes;
    uint32_t const present = __ballot_sync(kAllLanes, own_address != nullptr) >> (lane - first_unit);
    uint32_t const present_at_end = Units - RowLanes + first_unit < units ? present : 0;
    return {to, first_row + lane / RowLanes, first_unit, own_address, present, present_at_end};
  }

  template <int Units, class Tile>
  CUTE_DEVICE void copy(char const* own_address, int units, Tile& to, int first_row = 0) const {
    prepare<Units>(own_address, units, to, first_row).issue(0, 1);
  }
};

}  // namespace fa3
