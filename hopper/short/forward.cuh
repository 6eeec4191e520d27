// The forward kernel for many short sequences. It is bound by memory.
#pragma once

#include "csrc/cutlass_kernels/tma.cuh"  // the shared parameters hold tensor maps
#include "hopper/results.cuh"
#include "hopper/short/rows_io.cuh"
#include "hopper/warp/attention.cuh"

namespace fa3 {

template <class Traits, class Params>
struct ShortForward {
  struct WarpMemory {
    typename Traits::WideTile q;  // and then the output
    typename Traits::KTile k;
    typename Traits::VTile v;
  };
  static_assert(Traits::kWarps * sizeof(WarpMemory) == Traits::kSharedBytes);

  Params const& params;
  WorkTile const& tile;
  Crew crew;
  WarpMemory* memory;

  CUTE_DEVICE void run() const {
    WarpAttention<Traits, Params> attention{params, tile};
    load_rows<Traits::kHeadDim>(own().q, query_rows<Traits>(params, tile, params.q_rows), params.q_units);
    load_keys(0);
    attention.start();
    for (int first_key = 0;;) {
      wait_for_rows();
      crew.meet();
      auto queries = load_operand<Traits::kHeadDim>(own().q);
      for_each_seen_block<Traits>(params, tile, crew, first_key, [&](int key, int warp) {
        attention.attend(key, memory[warp].v,
                         [&](auto& scores) { WarpGemms<Traits>::scores_of(scores, queries, memory[warp].k); });
      });
      if (!Traits::kRagged || (first_key += crew.span()) >= tile.sequence.keys) break;
      crew.meet();
      load_keys(first_key);
    }
    if (rows_in<Traits>(tile, params) > 0) store(attention);
  }

 private:
  CUTE_DEVICE WarpMemory& own() const { return memory[crew.first_warp + crew.member]; }

  CUTE_DEVICE void load_keys(int first_key) const {
    int const key = first_key + 16 * crew.member;
    if (key >= tile.sequence.keys) return;
    load_rows<Traits::kHeadDim>(own().k, key_rows(tile, key, params.k_rows), params.k_units);
    load_rows<Traits::kValueDim>(own().v, key_rows(tile, key, params.v_rows), params.v_units);
  }

  CUTE_DEVICE void store(WarpAttention<Traits, Params> const& attention) const {
    float scale[2];
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      float const total = attention.softmax.row_total(r);
      scale[r] = normalizer(total);
      if (params.sinks == nullptr && params.lse == nullptr) continue;
      RowPlace const row = attention.row(r);
      float lse = attention.softmax.log_sum_exp(r, total);
      if (params.sinks != nullptr) scale[r] *= add_sink(lse, sink_of(params, row.head));
      if (params.lse != nullptr && lane_index() % 4 == 0 && row.token < tile.sequence.queries) {
        stored_lse(params, Traits::kRagged, tile.batch, tile.sequence.q_start, row) = lse;
      }
    }
    store_rows<typename Traits::Element>(attention.values, scale, own().q,
                                         query_rows<Traits>(params, tile, params.out_rows), params.out_units);
  }
};

template <class Config, class Params>
CUTE_DEVICE void short_forward(Params const& params) {
  using Traits = ShortTraits<Config>;
  using Kernel = ShortForward<Traits, Params>;
  extern __shared__ __align__(1024) char shared_bytes[];
  wait_for_previous_kernel();
  for_each_stream<Traits>(params, params.streams, params.streams_per_kv_head, [&](WorkTile& tile, Crew crew) {
    int const rows = tile.sequence.queries * params.packing.heads;
    for (int first_row = 0; first_row < rows; first_row += crew.span()) {
      if (first_row > 0) crew.meet();
      tile.row = first_row + 16 * crew.member;
      Kernel{params, tile, crew, reinterpret_cast<typename Kernel::WarpMemory*>(shared_bytes)}.run();
      if (!Traits::kRagged) break;
    }
  });
  if (Traits::kRagged) clear_unused_tokens<Traits::kThreads>(params, blockIdx.x, gridDim.x);
}

}  // namespace fa3
