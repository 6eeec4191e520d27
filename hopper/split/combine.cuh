// Merges the parts of split tiles. A block of threads has one slot, and the blocks of a tile's slots share its rows.
#pragma once

#include "hopper/split/parts.cuh"

namespace fa3 {

// A row of a part, or an empty one past the last. As assembly, or each load would get a branch that waits for it.
template <class Workspace>
struct PartRow {
  Workspace workspace;
  int slot, row, present;

  CUTE_DEVICE PartRow(Workspace workspace, Split split, int part, int row)
      : workspace(workspace), slot(split.slot_of(part)), row(row), present(part < split.parts) {}

  CUTE_DEVICE RowWeight weight() const {
    RowWeight found = MergedQuad{}.weight;
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.v2.f32 {%0, %1}, [%3];}"
                 : "+f"(found.peak), "+f"(found.total)
                 : "r"(present), "l"(&workspace.weight(slot, row))
                 : "memory");
    return found;
  }

  CUTE_DEVICE float4 sums(int quad) const {
    float4 found{};
    asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.v4.f32 {%0, %1, %2, %3}, [%5];}"
                 : "+f"(found.x), "+f"(found.y), "+f"(found.z), "+f"(found.w)
                 : "r"(present), "l"(workspace.sums(slot, row) + quad)
                 : "memory");
    return found;
  }
};

// Merges every `step`-th part from `first` on. They load several at a time, so that the loads are in flight together.
template <bool InOrder, int Batch, class Workspace>
CUTE_DEVICE MergedQuad merge_parts(Workspace workspace, Split split, int first, int step, int row, int quad) {
  MergedQuad merged;
  for (; first < split.parts; first += Batch * step) {
    MergedQuad parts[Batch];
    CUTE_UNROLL
    for (int i = 0; i < Batch; ++i) {
      PartRow const part(workspace, split, first + i * step, row);
      parts[i] = {part.weight(), part.sums(quad)};
    }
    if constexpr (InOrder) {
      CUTE_UNROLL
      for (int i = 0; i < Batch; ++i) {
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
template <class Output, int Threads, bool Wide, bool InOrder = false, int Batch = Wide || InOrder ? 8 : 4, class Params>
CUTE_DEVICE void merge_share(Params const& params, PartRecord const& record, uint32_t thread) {
  // Wide rows are so many bytes that a warp must load whole lines, which are eight quads.
  constexpr int most_lane_bits = InOrder ? 0 : Wide ? 2 : 5;
  auto const workspace = workspace_of(params);
  Split const split = record.to_merge();
  // A quad is four channels of a row. With many parts a block has few quads, so several lanes then share each.
  uint32_t const row_quads = 2 * params.out_units, quads = record.rows * row_quads;
  uint32_t const share = round_up(ceil_div(quads, uint32_t(record.split.parts)), 32u >> most_lane_bits);
  uint32_t const begin = record.split.part * share, end = ::min(begin + share, quads);
  int const lane_bits = ::min(32 - __clz((split.parts - 1) / Batch), most_lane_bits);
  int const warp_quads = 32 >> lane_bits, lane = thread % 32 >> 5 - lane_bits;
  for (uint32_t first = begin; first < end; first += Threads >> lane_bits) {
    uint32_t const own = first + thread / 32 * warp_quads + (thread & warp_quads - 1), at = ::min(own, end - 1);
    if (!any_lane(own < end)) continue;
    int const row = at / row_quads, quad = at % row_quads;
    MergedQuad merged = merge_parts<InOrder, Batch>(workspace, split, lane, 1 << lane_bits, row, quad);
    for (int distance = warp_quads; distance < 32; distance *= 2) {
      auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
      float4 const sums = merged.sums;
      MergedQuad const theirs[] = {{{other(merged.weight.peak), other(merged.weight.total)},
                                    {other(sums.x), other(sums.y), other(sums.z), other(sums.w)}}};
      merged.add_all(theirs);
    }
    if (own >= end || lane != 0) continue;
    RowPlace const place = place_of<true>(params.packing, record.head, record.row + row);
    merged.store<Output>(params, record.batch, record.q_start, place, quad);
  }
}

// For wide rows in few parts, with the same bits. Only a warp for each row has enough loads in flight.
template <class Output, int Threads, int MostParts, class Params>
CUTE_DEVICE void merge_whole_rows(Params const& params, PartRecord const& record) {
  constexpr int lane_quads = 4;
  int const lane = threadIdx.x % 32, row_quads = 2 * params.out_units, blocks = record.split.parts;
  for (int row = threadIdx.x / 32 * blocks + record.split.part; row < record.rows; row += Threads / 32 * blocks) {
    MergedQuad parts[lane_quads][MostParts];
    CUTE_UNROLL
    for (int i = 0; i < MostParts; ++i) {
      PartRow const part(workspace_of(params), record.to_merge(), i, row);
      RowWeight const weight = part.weight();
      CUTE_UNROLL
      for (int nth = 0; nth < lane_quads; ++nth) {
        parts[nth][i] = {weight, part.sums(::min(32 * nth + lane, row_quads - 1))};
      }
    }
    RowPlace const place = place_of<true>(params.packing, record.head, record.row + row);
    CUTE_UNROLL
    for (int nth = 0; nth < lane_quads; ++nth) {
      MergedQuad merged;
      merged.add_all(parts[nth]);
      if (32 * nth + lane < row_quads)
        merged.store<Output>(params, record.batch, record.q_start, place, 32 * nth + lane);
    }
  }
}

template <class Config, class Params>
CUTE_DEVICE void combine(Params const& params) {
  using Output = typename Config::Output;
  constexpr int few_parts = 4, many_parts = 24;
  let_next_kernel_start();  // at once: this kernel is shorter than the next one's launch
  wait_for_previous_kernel();
  PartRecord const record = workspace_of(params).record(blockIdx.x);
  if (record.split.parts == 0) return;
  if (Config::kWide && record.to_merge().parts <= few_parts) {
    merge_whole_rows<Output, Config::kThreads, few_parts>(params, record);
  } else if (Config::kWide && record.fixed_parts == 0 && record.split.parts > many_parts) {  // with other bits
    merge_share<Output, Config::kThreads, true, false, 16>(params, record, threadIdx.x);
  } else {
    merge_share<Output, Config::kThreads, Config::kWide, Config::kInOrder>(params, record, threadIdx.x);
  }
}

}  // namespace fa3
