// Where the LSE goes, and what tokens of no sequence get.
#pragma once

#include "hopper/softmax.cuh"
#include "hopper/sequence.cuh"

namespace fa3 {

template <class Params>
CUTE_DEVICE float& stored_lse(Params const& params, bool ragged, int batch, int q_start, RowPlace row) {
  int64_t const line = (ragged ? 0 : int64_t(batch) * params.heads) + row.head;
  return static_cast<float*>(params.lse)[line * params.q_lengths.tokens + (ragged ? q_start : 0) + row.token];
}

// The rows' largest scores lie as their LSEs do.
template <class Params>
CUTE_DEVICE float& maximum_beside(Params const& params, float const& lse) {
  return static_cast<float*>(params.row_maxima)[&lse - static_cast<float const*>(params.lse)];
}

// So many neighbouring threads of block `index` of `blocks` do its share of a ragged batch.
template <int Threads, bool MayHaveMaxima = false, class Params>
CUTE_DEVICE void clear_unused_tokens(Params const& params, int index, int blocks) {
  for_unused_tokens(params.q_lengths, index, blocks, [&](int token) {
    for (uint32_t at = threadIdx.x % Threads; at < params.heads * params.out_units; at += Threads) {
      int const head = at / params.out_units, unit = at % params.out_units;
      reinterpret_cast<uint4*>(row_address(params.out_rows, 0, token, head))[unit] = {};
      if (params.lse != nullptr && unit == 0) stored_lse(params, true, 0, 0, {token, head}) = minus_infinity();
      if (MayHaveMaxima && params.row_maxima != nullptr && unit == 0) {
        maximum_beside(params, stored_lse(params, true, 0, 0, {token, head})) = minus_infinity();
      }
    }
  });
}

}  // namespace fa3
