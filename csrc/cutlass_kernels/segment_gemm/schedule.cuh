// Numbers the tiles of all segments without gaps. Each warp walks through the offsets for itself, 32 at a time.
#pragma once

#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

struct GemmTile {
  Span rows;  // of its segment
  int row, column;
  int weights;  // -1 if the result is zero
};

// The rows before the first offset and those after the last count as segments with no weights.
template <class Config, class Params>
class SegmentSchedule {
 public:
  CUTE_DEVICE explicit SegmentSchedule(Params const& params) : params(params), index(cluster_id_in_grid().x) {}

  // Blocks of a cluster take neighbouring columns of the same rows.
  CUTE_DEVICE bool next(GemmTile& tile) {
    uint32_t const row_tile = index / params.column_tiles;
    // Only overlapping segments have more.
    if (row_tile >= params.most_row_tiles) return false;
    while (row_tile >= window_end) {
      if (next_segment > params.segments) return false;
      read_window();
    }
    int const lane = __popc(__ballot_sync(kAllLanes, own_end <= row_tile));
    tile.rows = {__shfl_sync(kAllLanes, own.start, lane), __shfl_sync(kAllLanes, own.length, lane)};
    tile.weights = __shfl_sync(kAllLanes, own_weights, lane);
    uint32_t const row_tiles = ceil_div(tile.rows.length, Config::kRows);
    uint32_t const within = index - (__shfl_sync(kAllLanes, own_end, lane) - row_tiles) * params.column_tiles;
    uint32_t const first = within / (kBand * params.column_tiles) * kBand, height = ::min(row_tiles - first, kBand);
    uint32_t const in_band = within - first * params.column_tiles;
    tile.row = (first + in_band % height) * Config::kRows;
    tile.column = (in_band / height * params.cluster_size + block_rank_in_cluster()) * Config::kColumns;
    index += cluster_grid_dims().x;
    return true;
  }

 private:
  // Row tiles go through the columns in bands, so that those at work share both operands in L2.
  static constexpr uint32_t kBand = 16;

  template <class Integers>
  static CUTE_DEVICE int64_t read(Integers const& list, int at) {
    return list.wide ? static_cast<int64_t const*>(list.data)[at] : static_cast<int const*>(list.data)[at];
  }

  // Whatever the offsets hold, this lies inside the tensor.
  CUTE_DEVICE int offset(int segment) const {
    if (segment < 0 || segment > params.segments) return segment < 0 ? 0 : params.rows;
    int64_t const value = read(params.offsets, segment);
    return value < 0 ? 0 : value < params.rows ? value : params.rows;
  }

  CUTE_DEVICE void read_window() {
    int const segment = next_segment + lane_index();
    bool const real = 0 <= segment && segment < params.segments;
    int64_t const chosen = real && params.indices.data != nullptr ? read(params.indices, segment) : segment;
    own.start = offset(segment), own.length = ::max(offset(segment + 1) - own.start, 0);
    own_weights = real && 0 <= chosen && chosen < params.weight_count ? chosen : -1;
    own_end = window_end + sum_through_lane(ceil_div(own.length, Config::kRows));
    window_end = __shfl_sync(kAllLanes, own_end, 31);
    next_segment += 32;
  }

  Params const& params;
  uint32_t index;
  int next_segment = -1;
  uint32_t window_end = 0, own_end;  // in row tiles
  Span own;                          // this lane's segment
  int own_weights;
};

}  // namespace fa3
