// A tile whose keys are split among workers: each leaves its part in the workspace, and hopper/split/combine.cuh merges
// them.
#pragma once

#include "csrc/cutlass_kernels/tma.cuh"  // the shared parameters hold tensor maps
#include "hopper/results.cuh"
#include "hopper/schedule/scheduler.cuh"

namespace fa3 {

// Says what a slot of the workspace holds. With `split.parts` 0 it holds nothing.
struct alignas(16) PartRecord {
  Split split;
  int batch, head, row, rows, q_start;
  // With fixed parts a worker may have several or none. Then `split` only shares out the merging, and these are merged.
  int fixed_parts, first_fixed_slot;

  CUTE_DEVICE Split to_merge() const {
    return fixed_parts > 0 ? Split{0, fixed_parts, first_fixed_slot, first_fixed_slot} : split;
  }
};

CUTE_DEVICE PartRecord record_of(WorkTile const& tile, int rows) {
  return {tile.split, tile.batch, tile.head, tile.row, rows, tile.sequence.q_start};
}

// python/fa3/_attention/kernels/params.py sizes the workspace.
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

  CUTE_DEVICE void describe(WorkTile const& tile, int rows) const { record(tile.split.slot()) = record_of(tile, rows); }
};

template <class Params>
CUTE_DEVICE Workspace<decltype(Params::workspace)> workspace_of(Params const& params) {
  return {params.workspace};
}

// Adds a part to those before it. Batch invariance rests on the bits being the same wherever that is done.
struct Fold {
  RowWeight weight;
  float keep, take;

  CUTE_DEVICE Fold(RowWeight before, RowWeight part) {
    weight.peak = fmaxf(before.peak, part.peak);
    keep = exp2_approx(before.peak - weight.peak), take = exp2_approx(part.peak - weight.peak);
    weight.total = (*this)(before.total, part.total);
  }

  CUTE_DEVICE float operator()(float before, float part) const { return fmaf(part, take, __fmul_rn(before, keep)); }
};

// What turns the sums of all of a row's parts into its output, and its LSE.
struct RowFinish {
  float lse, scale;

  template <class Params>
  CUTE_DEVICE RowFinish(Params const& params, RowWeight weight, int head)
      : lse(weight.log_sum_exp()), scale(normalizer(weight.total)) {
    if (params.sinks != nullptr) scale *= add_sink(lse, sink_of(params, head));
  }
};

// Four channels of a row, over the parts added so far.
struct MergedQuad {
  RowWeight weight{-kLargestFloat, 0.f};
  float4 sums{};

  // With the peak known first, the parts do not wait for each other.
  template <int Count>
  CUTE_DEVICE void add_all(MergedQuad const (&parts)[Count]) {
    float peak = weight.peak;
    CUTE_UNROLL
    for (MergedQuad const& part : parts) peak = fmaxf(peak, part.weight.peak);
    MergedQuad merged{{peak, 0.f}};
    merged.add_below(*this);
    CUTE_UNROLL
    for (MergedQuad const& part : parts) merged.add_below(part);
    *this = merged;
  }

  CUTE_DEVICE void fold_in(MergedQuad const& part) {
    Fold const fold(weight, part.weight);
    *this = {
        fold.weight,
        {fold(sums.x, part.sums.x), fold(sums.y, part.sums.y), fold(sums.z, part.sums.z), fold(sums.w, part.sums.w)}};
  }

  // Normalises the quad and writes it to the output. Call it once every part is added.
  template <class Output, class Params>
  CUTE_DEVICE void store(Params const& params, int batch, int q_start, RowPlace row, int quad) const {
    auto const [lse, scale] = RowFinish(params, weight, row.head);
    reinterpret_cast<uint2*>(row_address(params.out_rows, batch, q_start + row.token, row.head))[quad] = {
        pack_pair<Output>(sums.x * scale, sums.y * scale), pack_pair<Output>(sums.z * scale, sums.w * scale)};
    if (params.lse != nullptr && quad == 0) {
      stored_lse(params, params.q_lengths.offsets != nullptr, batch, q_start, row) = lse;
    }
  }

 private:
  CUTE_DEVICE void add_below(MergedQuad const& part) {
    float const take = exp2_approx(part.weight.peak - weight.peak);
    auto add = [&](float& sum, float more) { sum = fmaf(more, take, sum); };
    add(weight.total, part.weight.total);
    add(sums.x, part.sums.x), add(sums.y, part.sums.y), add(sums.z, part.sums.z), add(sums.w, part.sums.w);
  }
};

}  // namespace fa3
