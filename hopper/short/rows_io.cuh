// Moves a warp's 16 rows between a tensor and its shared memory, with neighbouring lanes on neighbouring bytes.
#pragma once

#include "csrc/cutlass_kernels/gather.cuh"
#include "hopper/short/crew.cuh"

namespace fa3 {

// Where a row lies, if it exists.
struct RowAddress {
  char* first;
  bool exists;
};

// These two give a function from a row of the warp to its RowAddress.
template <class Traits, class Params, class Rows>
CUTE_DEVICE auto query_rows(Params const& params, WorkTile const& tile, Rows const& rows) {
  char* const origin = row_address(rows, tile.batch, tile.sequence.q_start, tile.head);
  return [&, origin](int row) {
    RowPlace const at = place_of<true>(params.packing, 0, tile.row + row);
    return RowAddress{
        origin + uint32_t(at.token) * uint64_t(rows.token_stride) + uint32_t(at.head) * uint64_t(rows.head_stride),
        at.token < tile.sequence.queries};
  };
}

template <class Rows>
CUTE_DEVICE auto key_rows(WorkTile const& tile, int first_key, Rows const& rows) {
  char* const origin = row_address(rows, tile.batch, tile.sequence.k_start + first_key, tile.kv_head);
  return [&rows, origin, left = tile.sequence.keys - first_key](int row) {
    return RowAddress{origin + uint32_t(row) * uint64_t(rows.token_stride), row < left};
  };
}

// Calls move(row, unit, address, whether the tensor has it) for this lane's units. A tensor's rows have `units`.
template <int Channels, class Locate, class Move>
CUTE_DEVICE void for_each_unit(Locate locate, int units, Move move) {
  constexpr uint32_t row_units = Channels / 8;
  uint32_t const lane = lane_index();
  CUTE_UNROLL
  for (uint32_t first = 0; first < 16 * row_units; first += 32) {
    bool const whole_rows = 32 % row_units == 0;
    uint32_t const row = whole_rows ? first / row_units + lane / row_units : (first + lane) / row_units;
    uint32_t const unit = (whole_rows ? lane : first + lane) % row_units;
    RowAddress const at = locate(row);
    move(row, unit, at.first + 16 * unit, at.exists && unit < units);
  }
}

// What the tensor lacks loads as zeros.
template <int Channels, class Tile, class Locate>
CUTE_DEVICE void load_rows(Tile& to, Locate locate, int units) {
  for_each_unit<Channels>(locate, units, [&](int row, int unit, char const* from, bool present) {
    copy_unit_async(cast_smem_ptr_to_uint(&to.at(row, unit)), from, present);
  });
}

CUTE_DEVICE void wait_for_rows() {
  commit_copies();
  wait_for_copies<0>();
}

// Rounds an accumulator, times each row's scale, and stores it by way of `staging`.
template <class Element, class Values, class Tile, class Locate>
CUTE_DEVICE void store_rows(Values const& values, float const (&scale)[2], Tile& staging, Locate locate, int units) {
  constexpr int channels = 4 * kColumnsPerThread<Values>;
  int const lane = lane_index();
  auto word = [&](int r, int c) { return pack_pair<Element>(values(r, c) * scale[r], values(r, c + 1) * scale[r]); };
  __syncwarp();
  CUTE_UNROLL
  for (int c = 0; c < channels / 4; c += 4) {
    SM90_U32x4_STSM_N::copy(word(0, c), word(1, c), word(0, c + 2), word(1, c + 2),
                            staging.at(lane % 16, c / 2 + lane / 16));
  }
  __syncwarp();
  for_each_unit<channels>(locate, units, [&](int row, int unit, char* to, bool present) {
    store_streaming_if(present, reinterpret_cast<uint4*>(to), reinterpret_cast<uint4 const&>(staging.at(row, unit)));
  });
}

}  // namespace fa3
