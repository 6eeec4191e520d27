// Finds the least key that a filter keeps, a digit at a time, from histograms. They hold integers, so the result does
// not depend on the order in which threads add to them.
#pragma once

#include "csrc/cutlass_kernels/sampling/pick.cuh"

namespace fa3 {

constexpr int kBins = 2048;

// Shared memory has no 64-bit addition.
struct alignas(8) Bin {
  uint32_t low, high;
};

struct Histograms {
  Bin bins[2][kBins];  // other blocks may still be reading the one before
};

template <int Threads, class Row>
class ThresholdSearch {
 public:
  CUTE_DEVICE ThresholdSearch(Row const& row, int vocabulary, Histograms& histograms)
      : row(row), vocabulary(vocabulary), histograms(histograms) {}

  CUTE_DEVICE void keep_most_likely(int count) {
    narrow<false>([&](double) { return count - 0.5; });
  }

  // A token stays if those above it have less than this share.
  CUTE_DEVICE void keep_share(double share) {
    narrow<true>([&](double total) { return share * total * (1 - 0x1p-52); });
  }

  Key least = kSmallestKey;

 private:
  static constexpr int kOwnBins = kBins / Threads, kMantissaBits = 23;

  // The first digit has the whole exponent, so a bin's weights have one unit.
  template <bool Weighs, class Target>
  CUTE_DEVICE void narrow(Target target_of_total) {
    __shared__ Pick found;
    Key base = 0;
    double target;
    CUTE_NO_UNROLL
    for (int shift = 20; shift >= 0; shift -= 10) {
      Bin const* bins = count<Weighs>(base, shift, shift == 20 ? kBins : kBins / 2);
      double amounts[kOwnBins], sum = 0;
      CUTE_UNROLL
      for (int i = 0; i < kOwnBins; ++i) {
        int const exponent = (base + (Key(own_bin(i)) << shift)) >> kMantissaBits;
        sum += amounts[i] = in_cluster(bins[own_bin(i)]) * (Weighs ? __hiloint2double(1023 + exponent << 20, 0) : 1.0);
      }
      BlockAmounts<Threads> const threads(sum);
      if (threads.total() == 0) return;
      Pick const thread = threads.pick(shift == 20 ? target_of_total(threads.total()) : target);
      if (thread.index >= 0) {
        SerialPick own{thread.remainder};
        CUTE_UNROLL
        for (int i = 0; i < kOwnBins; ++i) own.offer(own_bin(i), amounts[i]);
        found = own.found;
      }
      __syncthreads();
      base += found.index << shift, target = found.remainder;
    }
    least = base;
  }

  // From the largest keys down.
  static CUTE_DEVICE int own_bin(int i) { return kBins - 1 - kOwnBins * threadIdx.x - i; }

  template <bool Weighs>
  CUTE_DEVICE Bin const* count(Key base, int shift, uint32_t width) {
    Bin* const bins = histograms.bins[passes++ % 2];
    CUTE_UNROLL
    for (int i = 0; i < kOwnBins; ++i) bins[i * Threads + threadIdx.x] = {};
    __syncthreads();
    for_own_tokens<Threads>(row, vocabulary, [&](int, Key key) {
      uint32_t const digit = (key - base) >> shift;
      if (digit >= width || key < least) return;
      uint32_t const amount = Weighs ? key % (1 << kMantissaBits) | 1 << kMantissaBits : 1;
      uint32_t const before = atomicAdd(&bins[digit].low, amount);
      if (Weighs && before + amount < before) atomicAdd(&bins[digit].high, 1);
    });
    cluster_sync();
    return bins;
  }

  static CUTE_DEVICE double in_cluster(Bin const& bin) {
    uint64_t sum = 0;
    CUTE_UNROLL
    for (int rank = 0; rank < 8; ++rank) {
      if (rank < cluster_blocks()) sum += in_block(reinterpret_cast<uint64_t const&>(bin), rank);
    }
    return sum;
  }

  Row row;
  int vocabulary;
  Histograms& histograms;
  int passes = 0;
};

}  // namespace fa3
