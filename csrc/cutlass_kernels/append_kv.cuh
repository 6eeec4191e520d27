// Writes new tokens of K and V into a paged cache. A block of threads has one token.
#pragma once

#include "csrc/cutlass_kernels/channels.cuh"
#include "csrc/cutlass_kernels/rows.cuh"
#include "csrc/cutlass_kernels/scaled_rows.cuh"

namespace fa3 {

template <class Config, class Side>
CUTE_DEVICE void append_token(Side const& side, int heads, int batch, int token, int page, int slot) {
  using From = Channels<typename Config::Element, Config::kChannels>;
  using To = Channels<typename Config::Storage, Config::kChannels>;
  uint32_t const units = side.channels / Config::kChannels;
  for (uint32_t at = threadIdx.x; at < heads * units; at += Config::kThreads) {
    int const head = at / units, channel = at % units * Config::kChannels;
    From const from =
        *reinterpret_cast<From const*>(row_address(side.source, batch, token, head) + channel * side.source_step);
    To& to = *reinterpret_cast<To*>(row_address(side.cache, page, slot, head) + channel * side.cache_step);
    if constexpr (is_same_v<From, To>) {
      to = from;
    } else {
      float const descale = side.descale.data != nullptr ? *for_head(side.descale, batch, head) : side.host_descale;
      To rounded;  // which saturates
      CUTE_UNROLL
      for (int i = 0; i < Config::kChannels; ++i) {
        rounded.values[i] = typename Config::Storage(__fdiv_rn(float(from.values[i]), descale));
      }
      to = rounded;
    }
  }
}

template <class Config, class Side>
CUTE_DEVICE void append_scaled(Side const& side, int heads, int batch, int token, int page, int slot) {
  for (int head = 0; head < heads && side.channels > 0; ++head) {
    char const* from = row_address(side.source, batch, token, head);
    auto channel = [&](int nth) {
      return float(*reinterpret_cast<typename Config::Element const*>(from + nth * side.source_step));
    };
    reinterpret_cast<ScaledRow*>(row_address(side.cache, page, slot, head))
        ->write(channel, side.channels > ScaledRow::kLatent);
  }
}

struct CachePlace {
  int batch, token;
  int page = -1, slot = 0;
};

template <class Params>
CUTE_DEVICE CachePlace place_by_table(Params const& params) {
  auto const [batch, token, span] = token_of_block(params.lengths);
  int const present = static_cast<int const*>(params.cache_seqlens)[batch * params.seqlens_stride];
  uint32_t const nth = token - span.start, position = present + nth, entry = position / params.page_size;
  if (nth >= span.length || present < 0 || entry >= params.table_entries) return {};
  int const page =
      static_cast<int const*>(params.page_table)[batch * params.table_stride + entry * params.entry_stride];
  return {batch, token, page, int(position % params.page_size)};
}

template <class Slot, class Params>
CUTE_DEVICE CachePlace place_by_slot(Params const& params) {
  uint64_t const slot = static_cast<Slot const*>(params.slots)[blockIdx.x * params.slots_stride];
  if (slot >= uint64_t(params.pages) * params.page_size) return {};
  return {0, int(blockIdx.x), int(slot / params.page_size), int(slot % params.page_size)};
}

// A token that has no valid place is dropped. Clamping it would overwrite another.
template <class Config, class Params>
CUTE_DEVICE void append_kv(Params const& params) {
  wait_for_previous_kernel();
  CachePlace const at = params.slots == nullptr ? place_by_table(params)
                        : params.slots_are_wide ? place_by_slot<int64_t>(params)
                                                : place_by_slot<int32_t>(params);
  if (at.page < 0 || at.page >= params.pages) return;
  auto append = [&](auto const& side) {
    if constexpr (is_same_v<typename Config::Storage, ScaledRow>) {
      append_scaled<Config>(side, params.heads, at.batch, at.token, at.page, at.slot);
    } else {
      append_token<Config>(side, params.heads, at.batch, at.token, at.page, at.slot);
    }
  };
  append(params.k), append(params.v);
}

}  // namespace fa3
