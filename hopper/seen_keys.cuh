// Finds the keys that some query sees, so that no others set the quantiser's means and scales.
#pragma once

#include "hopper/mask.cuh"
#include "hopper/score.cuh"
#include "hopper/user_mask.cuh"

namespace fa3 {

// Whether the user's mask and the bias leave the key to any of these queries, which lie in one band.
template <class Traits, class Params>
CUTE_DEVICE bool is_seen(Params const& params, int batch, RowPlace first, int queries, int key) {
  UserMask<Traits, kGroupKeys, Params> const user{params};
  uint32_t const state = Traits::kMasked ? user.state(batch, first, key) : kSomeVisible & 0b11;
  if (!(state & kSomeVisible)) return false;
  if (!(state & kSomeHidden) && !Traits::kHasBias) return true;
  bool seen = false;
#pragma unroll 8
  for (int nth = 0; nth < queries; ++nth) {
    RowPlace const row{first.token + nth, first.head};
    bool visible = !(Traits::kMasked && state & kSomeHidden) || user.shows(batch, row, key);
    if constexpr (Traits::kHasBias) {
      auto const* values = reinterpret_cast<typename Traits::Bias const*>(
          row_address(params.bias.rows, batch, ::min(row.token, params.bias.last_row), row.head));
      visible &= float(values[::min(key / 2, params.bias.last_column) * 2 + key % 2]) != minus_infinity();
    }
    seen |= visible;
  }
  return seen;
}

// A block has 128 keys for some query heads. Several threads have each key, and share out the bands of queries.
template <class Config, class Params>
CUTE_DEVICE void find_seen_keys(Params const& params) {
  constexpr int sharers = Config::kThreads / kGroupKeys;
  __shared__ bool volatile seen[kGroupKeys];
  int const own = threadIdx.x % kGroupKeys;
  seen[own] = false;
  wait_for_previous_kernel();
  __syncthreads();
  SequenceTile const place =
      find_tile<Config::kRagged, kGroupKeys>(params.k_lengths, blockIdx.x % params.all_tiles, params.tiles);
  if (!place.exists) return;
  auto const mask = Mask<Config, false, true, 1>::transposed(Sequence::of<Config>(params, place.batch), params);
  int const key = place.tile * kGroupKeys + own, begin = mask.key_begin(key);
  int end = key < place.span.length ? mask.key_end(key) : 0;
  if (params.rows_are_alike) end = ::min(end, begin + 1);
  int const first_head = blockIdx.x / params.all_tiles * params.heads;
  for (int head = first_head; head < first_head + params.heads; ++head) {
    for (int band = begin / kBandRows + threadIdx.x / kGroupKeys; band * kBandRows < end && !seen[own];
         band += sharers) {
      int const first = ::max(band * kBandRows, begin), queries = ::min((band + 1) * kBandRows, end) - first;
      if (queries > 0 && is_seen<ScoreTraits<Config>>(params, place.batch, {first, head}, queries, key))
        seen[own] = true;
    }
  }
  __syncthreads();
  uint32_t const bits = __ballot_sync(kAllLanes, seen[own]);
  if (threadIdx.x == own && own % 32 == 0)
    static_cast<uint32_t*>(params.seen)[4 * int64_t(blockIdx.x) + own / 32] = bits;
}

}  // namespace fa3
