// Merges the parts of split tiles. A block of threads has one slot, and the blocks of a tile's slots share its rows.
#pragma once

#include "hopper/split/parts.cuh"

namespace fa3 {

// Merges every `step`-th part from `first` on. They load several at a time, so that the loads are in flight together.
template <bool InOrder, class Workspace>
CUTE_DEVICE MergedQuad merge_parts(Workspace workspace, Split split, int first, int step, int row, int quad) {
  constexpr int batch = InOrder ? 8 : 4;
  MergedQuad merged;
  for (; first < split.parts; first += batch * step) {
    MergedQuad parts[batch];
    CUTE_UNROLL
    for (int i = 0; i < batch; ++i) {
      int const part = first + i * step, slot = split.slot_of(part);
      if (part < split.parts) parts[i] = {workspace.weight(slot, row), workspace.sums(slot, row)[quad]};
    }
    if constexpr (InOrder) {
      CUTE_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i == 0) merged = parts[0];
        if (0 < first + i && first + i < split.parts) merged.fold_in(parts[i]);
      }
    } else {
      merged.add_all(parts);
    }
  }
  return merged;
}

// Some threads merge their share of the record's rows. The bits do not depend on how those are shared.
template <class Config, int Threads, bool InOrder = false, class Params>
CUTE_DEVICE void merge_share(Params const& params, PartRecord const& record, uint32_t thread) {
  auto const workspace = workspace_of(params);
  Split const split = record.to_merge();
  // A quad is four channels of a row. With many parts a block has few quads, so several lanes then share each.
  uint32_t const row_quads = 2 * params.out_units, quads = record.rows * row_quads;
  uint32_t const share = ceil_div(quads, uint32_t(record.split.parts));
  uint32_t const begin = record.split.part * share, end = ::min(begin + share, quads);
  int const lane_bits = InOrder ? 0 : ::min(::max(30 - __clz(split.parts - 1), 0), 5), lanes = 1 << lane_bits;
  for (uint32_t first = begin; first < end; first += Threads >> lane_bits) {
    uint32_t const own = first + (thread >> lane_bits), at = ::min(own, end - 1);
    int const row = at / row_quads, quad = at % row_quads, lane = thread & lanes - 1;
    MergedQuad merged = merge_parts<InOrder>(workspace, split, lane, lanes, row, quad);
    for (int distance = 1; distance < lanes; distance *= 2) {
      auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
      float4 const sums = merged.sums;
      MergedQuad const theirs[] = {{{other(merged.weight.peak), other(merged.weight.total)},
                                    {other(sums.x), other(sums.y), other(sums.z), other(sums.w)}}};
      merged.add_all(theirs);
    }
    if (own >= end || lane != 0) continue;
    RowPlace const place = place_of<true>(params.packing, record.head, record.row + row);
    merged.store<typename Config::Output>(params, record.batch, record.q_start, place, quad);
  }
}

template <class Config, class Params>
CUTE_DEVICE void combine(Params const& params) {
  let_next_kernel_start();  // at once: this kernel is shorter than the next one's launch
  wait_for_previous_kernel();
  PartRecord const record = workspace_of(params).record(blockIdx.x);
  if (record.split.parts > 0) merge_share<Config, Config::kThreads, Config::kInOrder>(params, record, threadIdx.x);
}

}  // namespace fa3
