// Rotary position embedding, into a contiguous copy. A block of threads has one token.
#pragma once

#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

template <class Config, class Params>
CUTE_DEVICE void rotate(Params const& params) {
  using Element = typename Config::Element;
  wait_for_previous_kernel();
  auto const [batch, token, span] = token_of_block(params.lengths);
  int64_t const wanted = static_cast<int const*>(params.starts)[batch] + int64_t(params.rising) * (token - span.start);
  int64_t const position = wanted < 0 ? 0 : wanted < params.positions ? wanted : params.positions - 1;
  auto const* cosines = static_cast<typename Config::Table const*>(params.cos) + position * params.pairs;
  auto const* sines = static_cast<typename Config::Table const*>(params.sin) + position * params.pairs;
  Element* const out = static_cast<Element*>(params.out) + int64_t(blockIdx.x) * params.heads * params.channels;

  for (uint32_t at = threadIdx.x; at < params.heads * params.channels; at += Config::kThreads) {
    int const channel = at % params.channels;
    auto const* row = reinterpret_cast<Element const*>(row_address(params.source, batch, token, at / params.channels));
    float value = float(row[channel]);
    if (channel < 2 * params.pairs) {
      bool const second = params.interleaved ? channel % 2 : channel >= params.pairs;
      int const pair = params.interleaved ? channel / 2 : channel - second * params.pairs;
      int const distance = params.interleaved ? 1 : params.pairs;
      float const partner = second ? float(row[channel - distance]) : -float(row[channel + distance]);
      value = fmaf(partner, float(sines[pair]), value * float(cosines[pair]));
    }
    out[at] = Element(value);  // FP8 saturates
  }
}

}  // namespace fa3
