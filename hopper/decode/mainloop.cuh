// One warp's share of a tile: 16 rows of every kCrews-th block, with a softmax of its own. It waits only for its crew.
#pragma once

#include "hopper/decode/loader.cuh"
#include "hopper/decode/queries.cuh"
#include "hopper/warp/attention.cuh"

namespace fa3 {

template <class Traits, class Params>
class DecodeWarp {
 public:
  // `own` starts as a copy of the tile.
  CUTE_DEVICE DecodeWarp(Params const& params, WorkTile const& tile, WorkTile& own, typename Traits::Shared& shared,
                         int warp)
      : params(params),
        tile(tile),
        own(own),
        crew(warp / Traits::kCrewWarps),
        member(warp % Traits::kCrewWarps),
        memory(shared[crew]) {
    own.row += first_row();
  }

  template <class Meanwhile>
  CUTE_DEVICE void run(Meanwhile meanwhile) {
    constexpr int stages = Traits::kStages, stride = Traits::kCrews;
    DecodeLoader<Traits, Params> const loader{params, tile, member};
    auto& blocks = memory.blocks;
    constexpr bool sliced = Traits::kSlices > 1;
    auto look_ahead = [&](int block, int stage) {
      if constexpr (Traits::kCopiesPages) loader.look_up_async(block + (stages - 1) * stride, blocks.pages[stage]);
    };
    int pages[stages];
    CUTE_UNROLL
    for (int i = 0; i < stages - Traits::kCopiesPages; ++i) pages[i] = loader.look_up(crew + i * stride);
    auto fill = [&](int i) {
      look_ahead(crew + i * stride, i);
      loader.load_block(crew + i * stride, pages[i], blocks.k[i], blocks.v[i]);
    };
    // Small loads go first, or they would wait behind the large ones. Only a large Q takes so long to ask for that a
    // block had better be on its way, if the ring has another to follow.
    constexpr int early = sliced && stages > 2;
    if (early) fill(0);
    queries.load(params, own);
    describe_scales<Traits>(own, params);
    CUTE_UNROLL
    for (int i = early; i < stages - 1; ++i) fill(i);
    meanwhile();
    queries.convert();
    attention.start();

    int page = Traits::kCopiesPages ? 0 : pages[stages - 1], stage = 0, free_stage = stages - 1;
    CUTE_NO_UNROLL
    for (int block = crew; block < tile.blocks; block += stride) {
      int const next = block + (stages - 1) * stride;
      if constexpr (sliced) {
        attend_in_slices(key_of<Traits>(tile, block), stage, [&] {
          if constexpr (Traits::kCopiesPages) page = blocks.pages[stage][loader.own_row()];
          look_ahead(next, free_stage);
          auto copies = loader.prepare(next, page, blocks.k[free_stage], blocks.v[free_stage]);
          if constexpr (!Traits::kCopiesPages) page = loader.look_up(next + stride);
          return copies;
        });
      } else {
        attend(key_of<Traits>(tile, block), stage, [&] {
          loader.load_block(next, page, blocks.k[free_stage], blocks.v[free_stage]);
          page = loader.look_up(next + stride);
        });
      }
      free_stage = stage;
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
    if (sliced) wait_for_copies<0>();  // of zeros, past the last block
    if (Traits::kCrewWarps > 1) Traits::sync_crew();
  }

  // Leaves its rows' sums and weights in the crew's memory, to be merged with the other crews'.
  CUTE_DEVICE void hand_over() {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      int const row = first_row() + fragment_row(r);
      memory.weights[row] = weight(r);
      write_sums(memory.sums[row], r);
    }
  }

  // A worker's only crew has nothing to merge. Its rows go straight into the output, or into the worker's part.
  CUTE_DEVICE void finish_alone() {
    auto const workspace = workspace_of(params);
    int const rows = rows_in<Traits>(tile, params);
    if (tile.split.parts > 1 && Traits::thread_in_worker() == 0) workspace.describe(tile, rows);
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      int const row = first_row() + fragment_row(r);
      RowWeight const whole = weight(r);
      if (row >= rows) continue;
      if (tile.split.parts > 1) {
        workspace.weight(tile.split.slot(), row) = whole;
        write_sums(workspace.sums(tile.split.slot(), row), r);
      } else {
        write_output(attention.row(r), r, whole);
      }
    }
  }

 private:
  using Gemms = WarpGemms<Traits, Traits::kSlices>;

  CUTE_DEVICE int first_row() const { return 16 * (member / Traits::kSlices); }

  template <class LoadNext>
  CUTE_DEVICE void attend(int key, int stage, LoadNext load_next) {
    constexpr bool alone = Traits::kCrewWarps == 1;
    if (alone) load_next();
    attention.attend(key, memory.blocks.v[stage], [&](auto& scores) {
      // A crew's meeting tells it both that this block is there and that the last is done with.
      wait_for_copies<Traits::kStages - (alone ? 1 : 2)>();
      Traits::sync_crew();
      if (!alone) load_next();
      Gemms::scores_of(scores, queries.operand, memory.blocks.k[stage]);
      queries.descale_scores(scores);
    });
    if (alone) __syncwarp();
  }

  // A block's copies are so many that they would stall the warp if issued together, so they go between the multiplies.
  template <class PrepareNext>
  CUTE_DEVICE void attend_in_slices(int key, int stage, PrepareNext prepare_next) {
    attention.attend(key, memory.blocks.v[stage], [&](auto& scores) {
      wait_for_copies<Traits::kStages - 2>();
      Traits::sync_crew();
      auto copies = prepare_next();
      Gemms::scores_of(scores, queries.operand, memory.blocks.k[stage], [&](int nth, int count) {
        constexpr int every = 3;  // a run of copies after an ldmatrix costs three idle instructions
        if (nth % every == 0) copies.issue(nth / every, ceil_div(count, every));
      });
      commit_copies();
      queries.descale_scores(scores);
      add_up_slices(scores);
    });
  }

  // Each warp adds in the same order, so that all get the same bits and their softmaxes agree.
  CUTE_DEVICE void add_up_slices(typename Gemms::Scores& scores) const {
    auto& partial = memory.blocks.partial_scores;
    auto* const quads = reinterpret_cast<float4*>(scores.data());
    int const lane = threadIdx.x % 32, first = Traits::kCrewWarps > Traits::kSlices ? member - Gemms::slice() : 0;
    CUTE_UNROLL
    for (int nth = 0; nth < Traits::kKeys / 8; ++nth) partial[member][nth][lane] = quads[nth];
    Traits::sync_crew();
    CUTE_UNROLL
    for (int nth = 0; nth < Traits::kKeys / 8; ++nth) {
      float4 sum = partial[first][nth][lane];
      CUTE_UNROLL
      for (int slice = 1; slice < Traits::kSlices; ++slice) {
        float4 const more = partial[first + slice][nth][lane];
        sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
      }
      quads[nth] = sum;
    }
  }

  CUTE_DEVICE RowWeight weight(int r) const { return attention.softmax.weight(r, attention.softmax.row_total(r)); }
  CUTE_DEVICE float sum_scale() const { return own.out_scale * attention.softmax.kUnit; }

  CUTE_DEVICE void write_sums(float4* to, int r) const {
    Gemms::for_each_run(attention.values, r, sum_scale(),
                        [&](int index, auto run) { reinterpret_cast<decltype(run)*>(to)[index] = run; });
  }

  CUTE_DEVICE void write_output(RowPlace row, int r, RowWeight whole) const {
    using Output = typename Traits::Output;
    RowFinish const end(params, whole, row.head);
    char* const to = row_address(params.out_rows, tile.batch, tile.sequence.q_start + row.token, row.head);
    Gemms::for_each_run(attention.values, r, sum_scale() * end.scale, [&](int index, auto run) {
      if (index * sizeof(run) >= 32 * params.out_units) return;
      if constexpr (Traits::kWidens) {
        reinterpret_cast<uint2*>(to)[index] = {pack_pair<Output>(run.x, run.y), pack_pair<Output>(run.z, run.w)};
      } else {
        reinterpret_cast<uint32_t*>(to)[index] = pack_pair<Output>(run.x, run.y);
      }
    });
    if (params.lse == nullptr || lane_index() % 4 != 0) return;
    stored_lse(params, Traits::kRagged, tile.batch, tile.sequence.q_start, row) = end.lse;
  }

  Params const& params;
  WorkTile const& tile;
  WorkTile& own;  // from this warp's first row on
  int crew, member;
  typename Traits::CrewMemory& memory;
  DecodeQueries<Traits> queries;
  WarpAttention<Traits, Params, Traits::kSlices> attention{params, own};
};

}  // namespace fa3
