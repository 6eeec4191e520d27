// Finds the least key that a filter keeps, a digit at a time, from histograms. They hold integers, so the result does
// not depend on the order in which threads add to them.
#pragma once

#include "csrc/cutlass_kernels/sampling/pick.cuh"

namespace fa3 {

template <int Threads, class Row>
class ThresholdSearch {
 public:
  CUTE_DEVICE ThresholdSearch(Row const& row, int vocabulary) : row(row), vocabulary(vocabulary) {}

  CUTE_DEVICE void keep_most_likely(int count) {
    narrow<false>([&](double) { return count - 0.5; });
  }

  // A token stays if those above it have less than this share.
  CUTE_DEVICE void keep_share(double share) {
    narrow<true>([&](double total) { return share * total * (1 - 0x1p-52); });
  }

  Key least = kSmallestKey;

 private:
  static constexpr int kBins = 2 * Threads, kMantissaBits = 23;
  static_assert(kBins == 2048);

  // Two bins, each in two words: shared memory has no 64-bit addition.
  union alignas(16) BinPair {
    uint32_t words[2][2];
    ulonglong2 sums;
  };

  struct Shared {
    BinPair pairs[Threads];
    Pick found;
  };

  static CUTE_DEVICE Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  // The first digit has the whole exponent, so a bin's weights have one unit.
  template <bool Weighs, class Target>
  CUTE_DEVICE void narrow(Target target_of_total) {
    // The blocks share out the bins, from the largest keys down.
    int const share = Threads / cluster_blocks(), pair = Threads - 1 - block_rank_in_cluster() * share - threadIdx.x;
    Key base = 0;
    double target;
    CUTE_NO_UNROLL
    for (int shift = 20; shift >= 0; shift -= 10) {
      count<Weighs>(base, shift, shift == 20 ? kBins : kBins / 2);
      ulonglong2 const sums = threadIdx.x < share ? in_cluster(pair) : ulonglong2{};
      int const exponent = (base + (Key(2 * pair) << shift)) >> kMantissaBits;
      double const unit = Weighs ? __hiloint2double(1023 + exponent << 20, 0) : 1.0;
      ClusterAmounts<Threads> const threads(sums.y * unit + sums.x * unit);
      if (threads.total() == 0) return;
      Pick const thread = threads.pick(shift == 20 ? target_of_total(threads.total()) : target);
      if (thread.index >= 0) {
        SerialPick own{thread.remainder};
        own.offer(2 * pair + 1, sums.y * unit), own.offer(2 * pair, sums.x * unit);
        for (int rank = 0; rank < cluster_blocks(); ++rank) in_block(shared().found, rank) = own.found;
      }
      cluster_sync();
      base += shared().found.index << shift, target = shared().found.remainder;
    }
    least = base;
  }

  template <bool Weighs>
  CUTE_DEVICE void count(Key base, int shift, uint32_t width) const {
    shared().pairs[threadIdx.x].sums = {};
    __syncthreads();
    for_own_tokens<Threads>(row, vocabulary, [&](int, Key key) {
      uint32_t const digit = (key - base) >> shift;
      if (digit >= width || key < least) return;
      uint32_t* const words = shared().pairs[digit / 2].words[digit % 2];
      uint32_t const amount = Weighs ? key % (1 << kMantissaBits) | 1 << kMantissaBits : 1;
      uint32_t const before = atomicAdd(words, amount);
      if (Weighs && before + amount < before) atomicAdd(words + 1, 1);
    });
    cluster_sync();
  }

  static CUTE_DEVICE ulonglong2 in_cluster(int pair) {
    ulonglong2 total{};
    CUTE_UNROLL
    for (int rank = 0; rank < kMostBlocks; ++rank) {
      ulonglong2 const each = rank < cluster_blocks() ? in_block(shared().pairs[pair].sums, rank) : ulonglong2{};
      total.x += each.x, total.y += each.y;
    }
    return total;
  }

  Row row;
  int vocabulary;
};

}  // namespace fa3
