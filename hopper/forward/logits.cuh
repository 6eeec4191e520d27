// What a consumer warp does to a block's scores before the softmax: the transforms, then the masks.
#pragma once

#include "hopper/forward/traits.cuh"
#include "hopper/user_mask.cuh"

namespace fa3 {

template <class Traits, class Params>
class Logits {
 public:
  CUTE_DEVICE Logits(Params const& params, Seat seat) : params(params), seat(seat) {}

  CUTE_DEVICE void open_tile(WorkTile const& tile) {
    if constexpr (!Traits::kMasked) {
      auto const mask = mask_of<Traits>(tile, params);
      int const first_key = key_of<Traits>(tile, 0);
      plain_end = tile.scale.needs_sign<Traits>() ? 0 : mask.whole_end(first_key, place(tile, 0).token);
      if (Traits::kWindowed) plain_begin = mask.whole_begin(first_key, place(tile, 15).token);
    }
  }

  // Under a user's mask only the loader knows which block has arrived.
  CUTE_DEVICE void open_block(BlockVisit const& arrived) {
    if constexpr (Traits::kMasked) visit = arrived;
  }

  // Called before the warpgroup waits for its turn.
  template <int FirstKey, class Scores>
  CUTE_DEVICE void fetch_bias(WorkTile const& tile, int block) {
    if constexpr (Traits::kHasBias) {
      bias.template load<4 * kColumnsPerThread<Scores>>(
          params, tile.batch, [&](int row) { return place(tile, row); }, key(tile, block) + FirstKey);
    }
  }

  // Called while Q K^T runs, which hides the loads.
  CUTE_DEVICE void fetch_mask(WorkTile const& tile) {
    if constexpr (Traits::kMasked) {
      if (!any_lane(visit.partial())) return;
      UserMask<Traits, Traits::kKeys, Params> const user{params};
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) visible[r] = user.visible(tile.batch, place(tile, fragment_row(r)), visit.key());
    }
  }

  // Also called while Q K^T runs.
  template <int FirstKey, class Scores, class Kept>
  CUTE_DEVICE void draw_dropout(Kept& kept, WorkTile const& tile, int block) const {
    if constexpr (Traits::kDropout) {
      kept.template draw<FirstKey, 4 * kColumnsPerThread<Scores>>(params, tile.batch, place(tile, 0), key(tile, block));
    }
  }

  template <int FirstKey = 0, class Scores>
  CUTE_DEVICE void transform(Scores& scores, WorkTile const& tile, int block, float const* units = nullptr) const {
    if constexpr (Traits::kTransforms) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        float const factor = Traits::kQuantized ? within_floats(tile.scale.factor * units[r]) : tile.scale.factor;
        transform_row<Traits>(params, scores, bias, r, factor, tile.batch, place(tile, fragment_row(r)),
                              key(tile, block) + FirstKey);
      }
    }
  }

  CUTE_DEVICE bool needs_mask(int block) const {
    if (Traits::kMasked) return visit.partial();
    return block >= plain_end || (Traits::kWindowed && block < plain_begin);
  }

  template <int FirstKey = 0, class Scores>
  CUTE_DEVICE bool mask_if_needed(Scores& scores, WorkTile const& tile, int block) const {
    if (!any_lane(needs_mask(block))) return false;
    tile.scale.apply_sign<Traits>(scores);
    auto const mask = mask_of<Traits>(tile, params);
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      mask.apply(scores, r, place(tile, fragment_row(r)).token, key(tile, block) + FirstKey,
                 Traits::kMasked ? ~visible[r] : 0);
    }
    return true;
  }

  // Whether this warpgroup's rows see more than the first `keys` of the block.
  CUTE_DEVICE bool reaches_past(int keys, WorkTile const& tile, int block) const {
    int const last_token = place_in<Traits>(tile, params, (seat.group + 1) * Traits::kGroupRows - 1).token;
    return any_lane(mask_of<Traits>(tile, params).key_end(last_token) > key(tile, block) + keys);
  }

  // Whether this warpgroup's rows see none of the tile's first `keys`.
  CUTE_DEVICE bool starts_after(int keys, WorkTile const& tile) const {
    int const first_token = place_in<Traits>(tile, params, seat.group * Traits::kGroupRows).token;
    return any_lane(mask_of<Traits>(tile, params).key_begin(first_token) >= key(tile, 0) + keys);
  }

 private:
  // A score of zero would turn an infinite factor into NaN. One that is NaN already stays so.
  static CUTE_DEVICE float within_floats(float factor) {
    return fabsf(factor) > kLargestFloat ? copysignf(kLargestFloat, factor) : factor;
  }

  CUTE_DEVICE RowPlace place(WorkTile const& tile, int row) const { return seat.place<Traits>(tile, params, row); }

  CUTE_DEVICE int key(WorkTile const& tile, int block) const {
    return Traits::kMasked ? visit.key() : key_of<Traits>(tile, block);
  }

  Params const& params;
  Seat seat;
  int plain_begin, plain_end;  // the blocks in between need neither mask nor sign
  BlockVisit visit;
  uint32_t visible[2];
  BiasBlock<Traits, Traits::kKeys> bias;
};

}  // namespace fa3
