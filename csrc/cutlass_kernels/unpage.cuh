// Copies each request's keys and values from a paged cache to a dense tensor, and may widen them from FP8.
#pragma once

#include <cutlass/numeric_conversion.h>

#include "csrc/cutlass_kernels/channels.cuh"
#include "csrc/cutlass_kernels/pages.cuh"

namespace fa3 {

// Tokens that are not `seen`, and pages outside the cache, give zeros.
template <class Config, class Params, class Side>
CUTE_DEVICE void unpage_tokens(Params const& params, Side const& side, int batch, int first, int tokens, Span seen) {
  constexpr int channels = 16 / sizeof(typename Config::Element), at_once = 4;
  using From = Channels<typename Config::Storage, channels>;
  using To = Channels<typename Config::Element, channels>;
  using Widen = cutlass::NumericArrayConverter<typename Config::Element, typename Config::Storage, channels>;
  uint32_t const units = side.channels / channels, count = tokens * params.heads * units;
  for (uint32_t start = threadIdx.x; start < count; start += at_once * Config::kThreads) {
    From values[at_once] = {};
    To* targets[at_once];
    CUTE_UNROLL
    for (int i = 0; i < at_once; ++i) {
      uint32_t const at = ::min(start + i * Config::kThreads, count - 1), row = at / units, unit = at % units;
      int const token = first + row / params.heads, head = row % params.heads;
      int const page = uint32_t(token - seen.start) < seen.length ? *page_entry(params.pages, batch, token) : -1;
      char const* from = cached_row(params.pages, side.cache, page, token, head);
      if (from != nullptr) values[i] = reinterpret_cast<From const*>(from)[unit];
      targets[i] = reinterpret_cast<To*>(row_address(side.copy, batch, token, head)) + unit;
    }
    CUTE_UNROLL
    for (int i = 0; i < at_once; ++i) {
      if (start + i * Config::kThreads >= count) break;
      if constexpr (is_same_v<From, To>) {
        *targets[i] = values[i];
      } else {
        auto const wide = Widen::convert(reinterpret_cast<typename Widen::source_type const&>(values[i]));
        *targets[i] = reinterpret_cast<To const&>(wide);
      }
    }
  }
}

// It leaves out the requests that decode, and the keys that no query sees. The forward kernel's blocks reach past those
// that are seen, so there is a margin of zeros.
template <class Config, class Params>
CUTE_DEVICE void unpage(Params const& params) {
  int const batch = blockIdx.x / params.request_blocks, first = blockIdx.x % params.request_blocks * Config::kTokens;
  wait_for_previous_kernel();
  Span const queries = params.q_lengths.offsets != nullptr ? span_of<true>(params.q_lengths, batch)
                                                           : span_of<false>(params.q_lengths, batch);
  int const keys = cached_tokens(params.k_lengths, batch), begin = ::max(keys - queries.length - params.window_left, 0);
  if (queries.length <= params.decode_queries) return;
  if (first + Config::kMargin < begin || first - Config::kMargin > keys) return;
  int const tokens = ::min(Config::kTokens, params.capacity - first);
  unpage_tokens<Config>(params, params.k, batch, first, tokens, {begin, keys - begin});
  unpage_tokens<Config>(params, params.v, batch, first, tokens, {begin, keys - begin});
}

}  // namespace fa3
