// Rounds K to INT8 and V to e4m3, reading each once. Keys that no query sees become zeros.
//
// The sampling kernel has already waited for the inputs, so they are loaded before the wait for its own results.
#pragma once

#include "csrc/cutlass_kernels/quantize/head.cuh"
#include "csrc/cutlass_kernels/transpose_v.cuh"

namespace fa3 {

// One of the attention kernel's blocks of keys, which gets a unit of its own. Writes (batch, head, token, dim).
template <class Config, class Params>
CUTE_DEVICE void round_keys(KvHead<Config, Params> const& head, int block) {
  using Element = typename Config::Element;
  constexpr int panels = ceil_div(Config::kHeadDim, 64), pass_rows = Config::kThreads / 4;
  constexpr int passes = ceil_div(Config::kBlockKeys, pass_rows);
  auto const& params = head.params;
  auto key = [&](int pass) {
    int const row = pass * pass_rows + threadIdx.x / 4;
    return Config::kBlockKeys % pass_rows == 0 || row < Config::kBlockKeys ? block * Config::kBlockKeys + row
                                                                           : head.keys.length;
  };
  uint4 units[passes][2 * panels];
  CUTE_UNROLL
  for (int pass = 0; pass < passes; ++pass) {
    auto const* row =
        reinterpret_cast<uint4 const*>(row_address(params.k, head.batch, head.keys.start + key(pass), head.head));
    CUTE_UNROLL
    for (int nth = 0; nth < 2 * panels; ++nth) {
      bool const present = key(pass) < head.keys.length && 8 * own_unit(nth) < Config::kHeadDim;
      units[pass][nth] = present ? __ldcs(row + own_unit(nth)) : uint4{};
    }
  }
  wait_for_previous_kernel();

  // Centred in place, which saves registers; and halved, so that FP16 cannot overflow.
  uint32_t const half = pack_pair<Element>(0.5f, 0.5f);
  CUTE_UNROLL
  for (int nth = 0; nth < 2 * panels; ++nth) {
    uint4 const mean = reinterpret_cast<uint4 const*>(head.k_mean())[own_unit(nth)];
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      uint32_t const shift = fma_pairs<Element>((&mean.x)[i], half ^ 0x80008000, 0);
      CUTE_UNROLL
      for (auto& row : units) (&row[nth].x)[i] = fma_pairs<Element>((&row[nth].x)[i], half, shift);
    }
  }
  float peak = 0.f;
  bool seen[passes];
  CUTE_UNROLL
  for (int pass = 0; pass < passes; ++pass) {
    seen[pass] = head.seen_from(key(pass)) & 1;
    CUTE_UNROLL
    for (int panel = 0; panel < panels; ++panel) {
      float const own = Rotated<Element>(units[pass] + 2 * panel).peak();
      if (seen[pass]) peak = larger_magnitude(peak, own);
    }
  }
  float const unit = unit_for(block_maximum<Config::kThreads>(peak), kLargestInt8), scale = 1.f / unit;
  int64_t const line = Config::kRagged ? head.head : head.index();
  auto sizes = [&]() -> KeySizes& {
    int const first = Config::kRagged ? first_unit(head.keys.start, head.batch, Config::kBlockKeys) : 0;
    return static_cast<KeySizes*>(params.k_sizes)[line * params.key_tiles + first + block];
  };
  constexpr float growth = Rotated<Element>::kGrowth;  // of Q too
  if (threadIdx.x == 0) sizes() = {unit * (2 / growth / growth), -minus_infinity()};
  constexpr bool measures = !Config::kRoundsV && is_same_v<Element, bfloat16_t> && panels <= 2;  // where that pays
  float longest = 0.f;
  CUTE_UNROLL
  for (int pass = 0; pass < passes; ++pass) {
    int64_t const row = line * params.k_lengths.tokens + head.keys.start + key(pass);
    int squares = 0;
    CUTE_UNROLL
    for (int panel = 0; panel < panels; ++panel) {
      units[pass][2 * panel].x = opaque(units[pass][2 * panel].x);  // rotating again is cheaper than keeping the floats
      Rotated<Element> const rotated(units[pass] + 2 * panel);
      CUTE_UNROLL
      for (int step = 0; step < 2; ++step) {
        // Neighbouring lanes swap a word, so that the four of a row store a whole sector.
        uint32_t const low = rotated.to_int8(2 * step, scale), high = rotated.to_int8(2 * step + 1, scale);
        squares = add_squares(low, add_squares(high, squares));
        uint32_t const odd = threadIdx.x % 2, other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
        uint2 const words = odd ? uint2{other, high} : uint2{low, other};
        int const place = 8 * panel + 4 * step + 2 * odd + threadIdx.x % 4 / 2;
        if (key(pass) < head.keys.length) {
          static_cast<uint2*>(params.k_out)[8 * panels * row + place] = seen[pass] ? words : uint2{};
        }
      }
    }
    if (measures) longest = fmaxf(longest, row_length(seen[pass] ? squares : 0));
  }
  if constexpr (measures) {
    longest = block_maximum<Config::kThreads, 1>(longest);
    if (threadIdx.x == 0) sizes().length = longest;
  }
}

// 128 keys of V. Calls unit() once the loads are under way. Returns this thread's largest magnitude.
template <class Config, class Params, class Unit>
CUTE_DEVICE float round_values(KvHead<Config, Params> const& head, int tile, Unit unit) {
  using Tile = Transposer<KvHead<Config, Params>::kDim, round_up(Config::kValueDim, 16)>;
  __shared__ Tile shared;
  int const first = tile * Tile::kKeys + Tile::first_key();
  auto const source = head.four_channels(true, Tile::channel());
  uint2 loaded[16];
  CUTE_UNROLL
  for (int i = 0; i < 16; ++i) loaded[i] = source.load(::min(first + i, head.keys.length - 1));
  float const scale = 1.f / unit();
  float4 const mean = reinterpret_cast<float4 const&>(head.v_mean()[Tile::channel()]);
  uint32_t const seen = head.seen_from(first);
  float peak = 0.f;
  uint32_t keys[16];
  CUTE_UNROLL
  for (int i = 0; i < 16; ++i) {
    float4 const x = minus(source.widen(loaded[i]), mean);
    float const higher = larger_magnitude(peak, x);
    uint32_t const packed = opaque(pack_e4m3(x.x * scale, x.y * scale, x.z * scale, x.w * scale));  // so no branch
    keys[i] = seen >> i & 1 ? packed : 0, peak = seen >> i & 1 ? higher : peak;
  }
  shared.template write<Config::kRagged>(keys, head.params.v_out, {head.batch, tile, head.keys}, head.head);
  return peak;
}

// Neighbouring blocks take neighbouring heads. The last go first, so that L2 still has what attention reads first.
template <class Config, class Params>
CUTE_DEVICE void round_tiles(Params const& params) {
  constexpr int sides = 1 + Config::kRoundsV;
  uint32_t const job = gridDim.x - 1 - blockIdx.x;
  uint32_t const index = job / params.kv_heads / sides;
  bool const of_v = job / params.kv_heads % sides;
  SequenceTile const place =
      of_v ? find_tile<Config::kRagged, 128>(params.k_lengths, index, params.tiles)
           : find_tile<Config::kRagged, Config::kBlockKeys>(params.k_lengths, index, params.tiles);
  KvHead<Config, Params> const head{params, place.batch, int(job % params.kv_heads), place.span};
  if (!place.exists || place.tile >= (of_v ? params.value_tiles : params.key_tiles)) {
    return wait_for_previous_kernel();  // or this launch might end before that one
  }
  if (!of_v) return round_keys(head, place.tile);
  if constexpr (Config::kRoundsV) {
    float const peak = warp_maximum(round_values(head, place.tile, [&] {
      wait_for_previous_kernel();
      return head.v_unit();
    }));
    if (peak > kLargestE4m3 * head.v_unit() && threadIdx.x % 32 == 0)
      atomicMax(&head.overflow(), __float_as_uint(peak));
  }
}

// Rounds V again where the sample's unit was too small.
template <class Config, class Params>
CUTE_DEVICE void repair_overflows(Params const& params) {
  wait_for_previous_kernel();
  auto const head = KvHead<Config, Params>::numbered(params, blockIdx.x / params.repair_splits);
  if (head.overflow() == 0) return;
  float const wider = unit_for(__uint_as_float(head.overflow()), kLargestE4m3);
  int const first_tile = blockIdx.x % params.repair_splits;
  if (first_tile == 0 && threadIdx.x == 0) head.v_unit() = wider;
  for (int tile = first_tile; tile * 128 < head.keys.length; tile += params.repair_splits) {
    round_values(head, tile, [&] { return wider; });
    __syncthreads();
  }
}

}  // namespace fa3
