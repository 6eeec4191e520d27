// A tile whose keys are split among workers: each leaves its part in the workspace, and hopper/combine.cuh merges them.
#pragma once

#include "csrc/cutlass_kernels/tma.cuh"  // the shared parameters hold tensor maps
#include "hopper/results.cuh"
#include "hopper/scheduler.cuh"

namespace fa3 {

// Says what a slot of the workspace holds. With `split.parts` 0 it holds nothing.
struct alignas(16) PartRecord {
  Split split;
  int batch, head, row, rows, q_start;
};

// python/fa3/_kernels/parts.py sizes it.
template <class Layout>
struct Workspace {
  Layout const& layout;

  CUTE_DEVICE PartRecord& record(int slot) const { return static_cast<PartRecord*>(layout.data)[slot]; }

  CUTE_DEVICE RowWeight& weight(int slot, int row) const {
    return reinterpret_cast<RowWeight*>(&record(layout.slots))[slot * layout.rows + row];
  }

  // Weighted values that are not yet normalised.
  CUTE_DEVICE float4* sums(int slot, int row) const {
    return reinterpret_cast<float4*>(&weight(layout.slots, 0)) + (slot * layout.rows + row) * layout.quads;
  }

  CUTE_DEVICE void describe(WorkTile const& tile, int rows) const {
    record(tile.split.slot()) = {tile.split, tile.batch, tile.head, tile.row, rows, tile.sequence.q_start};
  }
};

template <class Params>
CUTE_DEVICE Workspace<decltype(Params::workspace)> workspace_of(Params const& params) {
  return {params.workspace};
}

// Four channels of a row, over the parts added so far.
struct MergedQuad {
  RowWeight weight{-kLargestFloat, 0.f};
  float4 sums{};

  CUTE_DEVICE void add(RowWeight other, float4 more) {
    float const peak = fmaxf(weight.peak, other.peak);
    float const keep = exp2_approx(weight.peak - peak), take = exp2_approx(other.peak - peak);
    auto mix = [&](float old, float fresh) { return fmaf(old, keep, fresh * take); };
    weight = {peak, mix(weight.total, other.total)};
    sums = {mix(sums.x, more.x), mix(sums.y, more.y), mix(sums.z, more.z), mix(sums.w, more.w)};
  }

  // Once all parts are in.
  template <class Output, class Params>
  CUTE_DEVICE void store(Params const& params, int batch, int q_start, RowPlace row, int quad) const {
    float lse = weight.log_sum_exp(), scale = normalizer(weight.total);
    if (params.sinks != nullptr) scale *= add_sink(lse, static_cast<float const*>(params.sinks)[row.head]);
    reinterpret_cast<uint2*>(row_address(params.out_rows, batch, q_start + row.token, row.head))[quad] = {
        pack_pair<Output>(sums.x * scale, sums.y * scale), pack_pair<Output>(sums.z * scale, sums.w * scale)};
    if (params.lse != nullptr && quad == 0) {
      stored_lse(params, params.q_lengths.offsets != nullptr, batch, q_start, row) = lse;
    }
  }
};

}  // namespace fa3
