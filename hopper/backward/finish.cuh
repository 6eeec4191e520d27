// Runs after the backward kernel: scales and rounds dQ, and the dK and dV of divided tiles. It also clears the
// gradients of tokens that are in no sequence.
#pragma once

#include "hopper/backward/scratch.cuh"
#include "hopper/backward/stores.cuh"

namespace fa3 {

// One block of queries. The sums of one that no tile visited were never written.
template <class Config, class Params>
CUTE_DEVICE void finish_queries(Params const& params, uint32_t index) {
  using Sums = Scratch<Config, Params>;
  constexpr int row_units = Sums::kPanelChannels / 8, units = Sums::kQueries * row_units;
  constexpr int rounds = ceil_div(units, Config::kThreads);
  Sums const scratch{params};
  int const head = index % params.heads, nth = index / params.heads;
  SequenceTile const place = find_tile<Config::kRagged, Sums::kQueries>(params.q_lengths, nth, params.sequence_blocks);
  if (!place.exists) return;
  int const first = place.span.start + place.tile * Sums::kQueries;
  int const present = ::min(place.span.start + place.span.length - first, Sums::kQueries) * row_units;
  bool const was_written = params.starts_cleared || scratch.stats(scratch.block(head, nth)).tiles_past > 0;

  float4 quads[Sums::kPanels][rounds][2];
  CUTE_UNROLL
  for (int i = 0; i < Sums::kPanels * rounds; ++i) {
    int const panel = i / rounds, round = i % rounds, at = round * Config::kThreads + threadIdx.x;
    auto const* from = reinterpret_cast<float4 const*>(scratch.dq(place.batch, head, panel, first)) + 2 * at;
    if (at < present) quads[panel][round][0] = __ldcs(from), quads[panel][round][1] = __ldcs(from + 1);
  }
  CUTE_UNROLL
  for (int i = 0; i < Sums::kPanels * rounds; ++i) {
    int const panel = i / rounds, round = i % rounds, at = round * Config::kThreads + threadIdx.x;
    int const row = at / row_units, unit = panel * row_units + (at % row_units ^ Sums::swizzle(row));
    auto word = [&](int pair) {
      float const* own = &quads[panel][round][pair / 2].x + pair % 2 * 2;
      return was_written ? pack_pair<typename Config::Element>(own[0] * params.score_scale, own[1] * params.score_scale)
                         : 0;
    };
    if (at >= present || 8 * unit >= params.dq.channels) continue;
    reinterpret_cast<uint4*>(row_address(params.dq.rows, place.batch, first + row, head))[unit] = {word(0), word(1),
                                                                                                   word(2), word(3)};
  }
}

// A warpgroup has one piece of a divided tile.
template <class Config, class Params>
CUTE_DEVICE void finish_keys(Params const& params, uint32_t index) {
  using Dk = decltype(TileSums<Config>::dk);
  using Dv = decltype(TileSums<Config>::dv);
  uint32_t const tile = index / (Dk::kPieces + Dv::kPieces), piece = index % (Dk::kPieces + Dv::kPieces);
  if (tile >= params.divided_tiles) return;
  uint32_t const stream = params.first_divided + tile / params.key_tiles;
  SequenceTile const place =
      find_tile<Config::kRagged, Config::kTileKeys>(params.k_lengths, tile % params.key_tiles, params.key_tiles);
  if (!place.exists) return;

  Accumulator<16> values;
  set_to_zero(values);
#pragma unroll 4
  for (uint32_t nth = 0; nth < params.tile_slots; ++nth) {
    auto const& sums = Scratch<Config, Params>{params}.tile_sums(tile * params.tile_slots + nth);
    auto const& own = reinterpret_cast<typename TileSums<Config>::Piece const*>(&sums)[piece];
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      float4 const quad = __ldcs(&own[i][threadIdx.x % 128]);
      CUTE_UNROLL
      for (int j = 0; j < 4; ++j) values.data()[4 * i + j] += (&quad.x)[j];
    }
  }
  auto store = [&](uint32_t own, uint32_t steps, float scale, auto const& to) {
    store_band<Config>(values, scale, to, Config::kRagged ? 0 : stream / params.kv_heads, stream % params.kv_heads,
                       place.span, place.tile * Config::kTileKeys, own / steps, own % steps * 16);
  };
  piece < Dk::kPieces ? store(piece, Dk::kSteps, params.score_scale, params.dk)
                      : store(piece - Dk::kPieces, Dv::kSteps, params.out_scale, params.dv);
}

// What was written last goes first, while it is still in L2.
template <class Config, class Params>
CUTE_DEVICE void finish_backward(Params const& params) {
  wait_for_previous_kernel();
  if constexpr (Config::kRagged) clear_outside_sequences<Config::kThreads>(params);
  uint32_t const index = gridDim.x - 1 - blockIdx.x, blocks = params.heads * params.query_blocks;
  if (index < blocks) return finish_queries<Config>(params, index);
  finish_keys<Config>(params, ((index - blocks) * Config::kThreads + threadIdx.x) / 128);
}

}  // namespace fa3
