// How the warps of a thread block share short sequences. python/fa3/_attention/kernels/short.py sizes the grid.
//
// A crew is as many warps as a stream needs for each to have 16 of its rows and 16 of its keys. A warp loads its own,
// and reads those of its crew. So a block holds several short streams, and several blocks on a multiprocessor hide each
// other's loads. A stream that outgrows the block, as after a wrong bound on ragged lengths, takes several rounds.
#pragma once

#include "csrc/cutlass_kernels/tile.cuh"
#include "hopper/schedule/scheduler.cuh"

namespace fa3 {

template <class Config>
struct ShortTraits : ScoreTraits<Config> {
  static constexpr int kRows = 16, kKeys = 16, kWarps = Config::kThreads / 32;

  // What the pieces that are shared with the other kernels ask.
  using KvStorage = typename Config::Element;
  static constexpr bool kFp8 = false, kQuantized = false, kDescaled = false, kWidens = false, kPacked = true;
  using KeyMask = Mask<Config, false, true, kKeys>;  // a window covers causal and full attention

  template <int Channels>
  using Tile = SharedTile<16, round_up(2 * Channels, 64)>;
  using KTile = Tile<Config::kHeadDim>;
  using VTile = Tile<Config::kValueDim>;
  using WideTile = Tile<cute::max(Config::kHeadDim, Config::kValueDim)>;
};

struct Crew {
  int size, first_warp, member;

  // Of the rows, and of the keys, that it holds at a time.
  CUTE_DEVICE int span() const { return 16 * size; }

  // All crews of a block have the same lengths, so they meet together. Warps that have left are not waited for.
  CUTE_DEVICE void meet() const { size == 1 ? __syncwarp() : __syncthreads(); }
};

// Calls visit(tile, crew) for each stream of this warp's crew; the tile lacks its row. A sequence has `streams`.
template <class Traits, class Params, class Visit>
CUTE_DEVICE void for_each_stream(Params const& params, uint32_t streams, uint32_t streams_per_kv_head, Visit visit) {
  // The streams of a ragged sequence make a pool with blocks of its own. A dense batch is one pool.
  uint32_t const sequences = params.q_lengths.sequences, blocks = Traits::kRagged ? gridDim.x / sequences : gridDim.x;
  uint32_t const pool = Traits::kRagged ? blockIdx.x / blocks : 0;
  WorkTile tile;
  tile.sequence = Sequence::of<Traits>(params, pool);
  uint32_t const longer = ::max(tile.sequence.queries * params.packing.heads, uint32_t(tile.sequence.keys));
  if (longer == 0) return;
  uint32_t const size = ::min(ceil_div(longer, 16u), uint32_t(Traits::kWarps)), warp = warp_uniform(threadIdx.x / 32);
  auto over_size = [&](uint32_t small) { return uint32_t(__fdividef(small + 0.5f, size)); };  // quicker than integers
  uint32_t const crews = over_size(Traits::kWarps), own = over_size(warp);
  if (own >= crews) return;
  Crew const crew{int(size), int(own * size), int(warp - own * size)};
  uint32_t const count = Traits::kRagged ? streams : sequences * streams;
  for (uint32_t index = (blockIdx.x - pool * blocks) * crews + own; index < count; index += blocks * crews) {
    tile.batch = Traits::kRagged ? pool : index / streams;
    uint32_t const stream = Traits::kRagged ? index : index - tile.batch * streams;
    tile.head = stream * params.packing.heads;
    tile.kv_head = streams_per_kv_head == 1 ? stream : stream / streams_per_kv_head;
    tile.scale = ScoreScale::of<Traits>(params.score_scale, params);
    visit(tile, crew);
    if (!Traits::kRagged) return;
    crew.meet();
  }
}

// Calls visit(key, warp that holds them) for the crew's blocks, from `first_key` on, that the tile's rows can see.
template <class Traits, class Params, class Visit>
CUTE_DEVICE void for_each_seen_block(Params const& params, WorkTile const& tile, Crew crew, int first_key,
                                     Visit visit) {
  int const rows = rows_in<Traits>(tile, params);
  if (rows <= 0) return;
  auto const mask = mask_of<Traits>(tile, params);
  int const begin = ::max(mask.key_begin(place_in<Traits>(tile, params, 0).token) & ~15, first_key);
  int const end = ::min(mask.key_end(place_in<Traits>(tile, params, rows - 1).token), first_key + crew.span());
  int warp = crew.first_warp + (begin - first_key >> 4);
  CUTE_NO_UNROLL
  for (int key = begin; key < end; key += 16, ++warp) visit(key, warp);
}

}  // namespace fa3
