// A row of weights, shared out among the threads of a cluster. Each pass reads it again, mostly from L2.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// Weights are handled by their bits, which sort as they do. Zero stands for all that cannot be drawn.
using Key = uint32_t;
constexpr Key kSmallestKey = 0x00800000, kInfiniteKey = 0x7f800000;

CUTE_DEVICE Key key_of(float weight) {
  asm("max.ftz.f32 %0, %0, 0f00000000;" : "+f"(weight));  // NaN and subnormal numbers give way to the zero
  return __vimin_s32_relu(__float_as_int(weight), kInfiniteKey - 1);
}

CUTE_DEVICE double weight_of(Key key) { return __uint_as_float(key); }

// A setting is a number, or one for each row.
template <class Setting>
CUTE_DEVICE float float_of(Setting const& setting, int batch) {
  return setting.data == nullptr ? setting.value : static_cast<float const*>(setting.data)[batch];
}

template <class Setting>
CUTE_DEVICE int64_t integer_of(Setting const& setting, int batch) {
  if (setting.data == nullptr) return setting.value;
  return setting.is_wide ? static_cast<int64_t const*>(setting.data)[batch]
                         : static_cast<int32_t const*>(setting.data)[batch];
}

constexpr int kMostBlocks = 8;
CUTE_DEVICE int cluster_blocks() { return cluster_shape().x; }

// Of one of the rows that `source` describes. Strides count elements.
template <class Element>
struct Probabilities {
  Element const* data;

  template <class Source>
  static CUTE_DEVICE Probabilities of(Source const& source, int batch, int position = 0) {
    return {static_cast<Element const*>(source.data) + batch * source.batch_stride + position * source.position_stride};
  }

  CUTE_DEVICE Key operator()(int token) const { return key_of(float(data[token])); }
};

// Calls visit(token, key) for this thread's tokens, always in the same order. Past the row's end the key is zero.
template <int Threads, class Row, class Visit>
CUTE_DEVICE void for_own_tokens(Row const& row, int vocabulary, Visit visit) {
  constexpr int in_flight = 8, step = in_flight * Threads;
  auto take_step = [&](int first, bool whole) {
    Key keys[in_flight];
    CUTE_UNROLL
    for (int i = 0; i < in_flight; ++i)
      keys[i] = row(whole ? first + i * Threads : ::min(first + i * Threads, vocabulary - 1));
    CUTE_UNROLL
    for (int i = 0; i < in_flight; ++i)
      visit(first + i * Threads, whole || first + i * Threads < vocabulary ? keys[i] : 0);
  };
  int start = block_rank_in_cluster() * step;
  CUTE_NO_UNROLL
  for (; start + step <= vocabulary; start += cluster_blocks() * step) take_step(start + threadIdx.x, true);
  if (start < vocabulary) take_step(start + threadIdx.x, false);
}

}  // namespace fa3
