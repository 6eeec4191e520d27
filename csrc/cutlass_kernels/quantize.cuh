// Turns 16-bit Q, K and V into FP8, reading each once.
//
// Exact means and scales would take a pass of their own, so those of K and V come from a sample of each head. Any
// shift is undone exactly later, and e4m3 is a floating format that loses nothing to some headroom. A head that
// overflows the headroom after all is quantised again with its true maximum.
#pragma once

#include "csrc/cutlass_kernels/fp8.cuh"
#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/hadamard.cuh"
#include "csrc/cutlass_kernels/transpose_v.cuh"

namespace fa3 {

template <class Config, class Params>
class Quantizer {
  static constexpr int kDim = Config::kPaddedDim;  // a power of two, for the rotation; absent channels count as zero
  static constexpr bool kRagged = Config::kRagged, kPacked = Config::kPacked;
  using Element = typename Config::Element;
  using Rotation = Hadamard<kDim>;
  using VTile = Transposer<kDim, round_up(Config::kValueDim, 16)>;

 public:
  static constexpr int kTokens = VTile::kKeys;
  static_assert(Config::kThreads == VTile::kThreads);

  // Each channel's statistics over 16 sampled tokens.
  struct Run {
    float sum[kDim], range[kDim];
  };

  struct Shared {
    union {
      VTile v;
      Run runs[VTile::kRuns];
    };
    uint32_t warp_peaks[Config::kThreads / 32];
  };

  Params const& params;
  Shared& shared;

  // A stream is one head of K or V: stream 2 (batch * kv_heads + head) is K's, and the next is V's.
  CUTE_DEVICE void sample(int stream) const {
    Span const keys = span_of<kRagged>(params.k_lengths, stream / 2 / params.kv_heads);
    FourChannels const source = four_channels(stream, keys);
    float4 sum{}, high = widen(source.load(0)), low = high;
    CUTE_UNROLL
    for (int i = 0; i < 16; ++i) {
      float4 const x = widen(source.load(uint64_t(VTile::first_key() + i) * uint32_t(keys.length) / kTokens));
      sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
      high = {fmaxf(high.x, x.x), fmaxf(high.y, x.y), fmaxf(high.z, x.z), fmaxf(high.w, x.w)};
      low = {fminf(low.x, x.x), fminf(low.y, x.y), fminf(low.z, x.z), fminf(low.w, x.w)};
    }
    Run& run = shared.runs[VTile::first_key() / 16];
    reinterpret_cast<float4&>(run.sum[VTile::channel()]) = sum;
    reinterpret_cast<float4&>(run.range[VTile::channel()]) = minus(high, low);
    __syncthreads();
    float4 mean{trimmed_mean(0), trimmed_mean(1), trimmed_mean(2), trimmed_mean(3)};
    if (!(stream % 2 == 0 ? params.centres_keys : params.centres_values)) mean = {};
    float const peak = block_maximum(larger_magnitude(larger_magnitude(0.f, minus(high, mean)), minus(low, mean)));
    if (VTile::first_key() == 0) reinterpret_cast<float4&>(means(stream)[VTile::channel()]) = mean;
    if (threadIdx.x == 0) {
      descale(stream) = descale_for(kHeadroom * peak);
      overflow(stream) = 0;
    }
  }

  // The launch before this one has already waited for the inputs, so only its own results need the wait.
  CUTE_DEVICE void quantize_kv(int stream, SequenceTile const& place) const {
    float const peak = warp_maximum(convert(stream, place, [&] {
      wait_for_previous_kernel();
      return descale(stream);
    }));
    if (peak > kLargestE4m3 && threadIdx.x % 32 == 0) {
      atomicMax(&overflow(stream), __float_as_uint(peak * descale(stream)));
    }
  }

  CUTE_DEVICE void repair(int stream, int first_tile) const {
    if (overflow(stream) == 0) return;
    float const wider = descale_for(__uint_as_float(overflow(stream)));
    if (first_tile == 0 && threadIdx.x == 0) descale(stream) = wider;
    int const batch = stream / 2 / params.kv_heads;
    Span const keys = span_of<kRagged>(params.k_lengths, batch);
    for (int tile = first_tile; tile * kTokens < keys.length; tile += params.repair_splits) {
      convert(stream, {batch, tile, keys}, [&] { return wider; });
      __syncthreads();
    }
  }

  // Each tile of Q has a scale of its own, which costs the attention kernel nothing.
  CUTE_DEVICE void quantize_q(SequenceTile const& place, int q_stream, uint32_t slot) const {
    RowTile<kPacked> const tile{params, place, int(q_stream * rows_per_token<kPacked>(params.packing)), params.heads,
                                params.q_lengths.tokens};
    Rows rows;
    load_rows(rows, params.q, tile);
    uint32_t magnitudes = 0;  // two at a time: without the sign, bits order like the values
    CUTE_UNROLL
    for (auto& row : rows) {
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) magnitudes = __vmaxu2(magnitudes, (&row[i / 4].x)[i % 4] & 0x7fff7fff);
    }
    float const peak = fmaxf(unpack_pair<Element>(magnitudes).x, unpack_pair<Element>(magnitudes).y);
    float const tile_descale = descale_for(block_maximum(peak) * Rotation::kGrowth);  // no rotation can pass this
    int64_t const line = (kRagged ? 0 : int64_t(place.batch) * params.q_streams) + q_stream;
    if (threadIdx.x == 0)
      static_cast<float*>(params.q_descales)[line * params.query_tiles + (kRagged ? slot : place.tile)] = tile_descale;
    if (params.lse != nullptr) write_lse_shifts(rows, tile);
    rotate_rows(rows, nullptr, tile_descale, params.q_out, tile);
  }

 private:
  static constexpr float kHeadroom = 16.f;
  static constexpr int kPassRows = Config::kThreads / Rotation::kLanes;
  using Row = uint4[2];
  using Rows = Row[kTokens / kPassRows];

  CUTE_DEVICE float* means(int stream) const { return static_cast<float*>(params.means) + int64_t(stream) * kDim; }
  CUTE_DEVICE float& descale(int stream) const { return static_cast<float*>(params.kv_descales)[stream]; }
  CUTE_DEVICE uint32_t& overflow(int stream) const { return static_cast<uint32_t*>(params.overflows)[stream]; }

  static CUTE_DEVICE float descale_for(float peak) { return fmaxf(peak / kLargestE4m3, 1e-18f); }
  static CUTE_DEVICE float4 minus(float4 a, float4 b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }

  static CUTE_DEVICE float larger_magnitude(float peak, float4 x) {
    return fmaxf(fmaxf(fmaxf(peak, fabsf(x.x)), fmaxf(fabsf(x.y), fabsf(x.z))), fabsf(x.w));
  }

  static CUTE_DEVICE float warp_maximum(float magnitude) {
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(magnitude)));
  }

  CUTE_DEVICE float block_maximum(float magnitude) const {
    uint32_t const bits = __float_as_uint(warp_maximum(magnitude));
    if (threadIdx.x % 32 == 0) shared.warp_peaks[threadIdx.x / 32] = bits;
    __syncthreads();
    return warp_maximum(__uint_as_float(shared.warp_peaks[threadIdx.x % (Config::kThreads / 32)]));
  }

  // Leaves out the highest and the lowest run, so that one extreme token cannot shift all the others. A mean under
  // about half a standard deviation counts as zero: it may be chance, and then it would add a bias, not remove one.
  CUTE_DEVICE float trimmed_mean(int i) const {
    int const channel = VTile::channel() + i;
    float high = -kLargestFloat, low = kLargestFloat, narrowest = kLargestFloat, sum = 0.f;
    CUTE_UNROLL
    for (int index = 0; index < VTile::kRuns; ++index) {
      Run const& run = shared.runs[index];
      if (index >= 2) sum += fminf(fmaxf(run.sum[channel], low), high);
      high = fmaxf(high, run.sum[channel]);
      low = fminf(low, run.sum[channel]);
      narrowest = fminf(narrowest, run.range[channel]);
    }
    float const mean = sum / (16 * (VTile::kRuns - 2));
    if (fabsf(mean) <= narrowest / 5) return 0.f;
    return unpack_pair<Element>(pack_pair<Element>(mean, 0.f)).x;  // K is centred in 16 bits
  }

  // This thread's channels of a stream.
  struct FourChannels {
    char const* first;
    int64_t token_stride;
    bool present;

    CUTE_DEVICE uint2 load(uint32_t token) const {
      return present ? __ldcg(reinterpret_cast<uint2 const*>(first + token * token_stride)) : uint2{};
    }
  };

  CUTE_DEVICE FourChannels four_channels(int stream, Span keys) const {
    auto const source = stream % 2 ? params.v : params.k;
    char const* row = row_address(source, stream / 2 / params.kv_heads, keys.start, stream / 2 % params.kv_heads);
    int const channels = stream % 2 ? Config::kValueDim : Config::kHeadDim;
    bool const present = (channels == kDim || VTile::channel() < channels) && (!kRagged || keys.length > 0);
    return {row + VTile::channel() * sizeof(Element), source.token_stride, present};
  }

  static CUTE_DEVICE float4 widen(uint2 words) {
    float2 const low = unpack_pair<Element>(words.x), high = unpack_pair<Element>(words.y);
    return {low.x, low.y, high.x, high.y};
  }

  static CUTE_DEVICE float element(Row const& row, int i) {
    float2 const pair = unpack_pair<Element>((&row[i / 8].x)[i % 8 / 2]);
    return i % 2 ? pair.y : pair.x;
  }

  // 128 rows of Q or K, of which this thread has one in each pass.
  template <bool Packed>
  struct RowTile {
    Params const& params;
    SequenceTile place;
    int first_head;
    uint32_t heads;
    int tokens;  // of the whole tensor

    CUTE_DEVICE RowPlace row(int pass) const {
      return place_of<Packed>(params.packing, first_head,
                              place.tile * kTokens + pass * kPassRows + threadIdx.x / Rotation::kLanes);
    }
    CUTE_DEVICE bool present(int pass) const { return row(pass).token < place.span.length; }

    // In a (batch, head, token) tensor.
    CUTE_DEVICE int64_t index(int pass) const {
      return ((kRagged ? 0 : int64_t(place.batch) * heads) + row(pass).head) * tokens + place.span.start +
             row(pass).token;
    }
  };

  // Rows past the end repeat the last token, which changes no maximum.
  template <class Source, class Tile>
  static CUTE_DEVICE void load_rows(Rows& rows, Source const& source, Tile const& tile) {
    Span const span = tile.place.span;
    CUTE_UNROLL
    for (int pass = 0; pass < kTokens / kPassRows; ++pass) {
      RowPlace const at = tile.row(pass);
      char const* row = row_address(source, tile.place.batch, span.start + ::min(at.token, span.length - 1), at.head);
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        int const channel = Rotation::channel(8 * half);
        bool const present = Config::kHeadDim == kDim || channel < Config::kHeadDim;
        rows[pass][half] = present ? __ldcg(reinterpret_cast<uint4 const*>(row + channel * sizeof(Element))) : uint4{};
      }
    }
  }

  // Writes (batch, head, token, dim), with the channels in an order that Q and K share. Returns the largest magnitude.
  template <class Tile>
  static CUTE_DEVICE float rotate_rows(Rows& rows, float const* mean, float descale, void* out, Tile const& tile) {
    // Centred and signed in place, which saves registers; and halved, so that FP16 cannot overflow.
    CUTE_UNROLL
    for (int i = 0; i < 16; i += 2) {
      float2 const centre = mean ? reinterpret_cast<float2 const&>(mean[Rotation::channel(i)]) : float2{};
      float const low = Rotation::sign(i) / 2, high = Rotation::sign(i + 1) / 2;
      uint32_t const signs = pack_pair<Element>(low, high),
                     shift = pack_pair<Element>(-centre.x * low, -centre.y * high);
      CUTE_UNROLL
      for (auto& row : rows) (&row[i / 8].x)[i % 8 / 2] = fma_pairs<Element>((&row[i / 8].x)[i % 8 / 2], signs, shift);
    }
    float const scale = 2.f / (descale * Rotation::kGrowth);
    float peak = 0.f;
    CUTE_UNROLL
    for (int pass = 0; pass < kTokens / kPassRows; ++pass) {
      float x[16];
      CUTE_UNROLL
      for (int i = 0; i < 16; ++i) x[i] = element(rows[pass], i) * scale;
      Rotation::transform(x);
      uint4 packed;
      CUTE_UNROLL
      for (int i = 0; i < 16; i += 4) {
        peak = larger_magnitude(peak, {x[i], x[i + 1], x[i + 2], x[i + 3]});
        (&packed.x)[i / 4] = pack_e4m3(x[i], x[i + 1], x[i + 2], x[i + 3]);
      }
      if (tile.present(pass)) {
        static_cast<uint4*>(out)[tile.index(pass) * Rotation::kLanes + threadIdx.x % Rotation::kLanes] = packed;
      }
    }
    return peak;
  }

  // Taking K's mean out lowers all of a row's scores alike; the attention kernel adds its LSE to what is written here.
  CUTE_DEVICE void write_lse_shifts(Rows const& rows, RowTile<kPacked> const& tile) const {
    float const* mean =
        means(2 * (tile.place.batch * params.kv_heads + tile.first_head / (params.heads / params.kv_heads)));
    float dots[kTokens / kPassRows] = {};
    CUTE_UNROLL
    for (int i = 0; i < 16; ++i) {
      CUTE_UNROLL
      for (int pass = 0; pass < kTokens / kPassRows; ++pass) {
        dots[pass] = fmaf(element(rows[pass], i), mean[Rotation::channel(i)], dots[pass]);
      }
    }
    CUTE_UNROLL
    for (int pass = 0; pass < kTokens / kPassRows; ++pass) {
      float const dot = Rotation::sum_over_row(dots[pass]);
      if (tile.present(pass) && threadIdx.x % Rotation::kLanes == 0) {
        static_cast<float*>(params.lse)[tile.index(pass)] = dot * params.softmax_scale;
      }
    }
  }

  template <class Descale>
  CUTE_DEVICE float convert_k(int stream, SequenceTile const& place, Descale descale) const {
    Rows rows;
    RowTile<false> const tile{params, place, int(stream / 2 % params.kv_heads), params.kv_heads,
                              params.k_lengths.tokens};
    load_rows(rows, params.k, tile);
    return rotate_rows(rows, means(stream), descale(), params.k_out, tile);
  }

  template <class Descale>
  CUTE_DEVICE float convert_v(int stream, SequenceTile const& place, Descale descale) const {
    int const first = place.tile * kTokens + VTile::first_key();
    FourChannels const source = four_channels(stream, place.span);
    uint2 loaded[16];
    CUTE_UNROLL
    for (int i = 0; i < 16; ++i) loaded[i] = source.load(::min(first + i, place.span.length - 1));
    float const scale = 1.f / descale();
    float4 const mean = reinterpret_cast<float4 const&>(means(stream)[VTile::channel()]);
    float peak = 0.f;
    uint32_t keys[16];
    int const present = place.span.length - first;
    CUTE_UNROLL
    for (int i = 0; i < 16; ++i) {
      float4 const x = minus(widen(loaded[i]), mean);
      peak = larger_magnitude(peak, x);
      uint32_t const packed = opaque(pack_e4m3(x.x * scale, x.y * scale, x.z * scale, x.w * scale));  // so no branch
      keys[i] = i < present ? packed : 0;
    }
    shared.v.template write<kRagged>(keys, params.v_out, place, stream / 2 % params.kv_heads);
    return peak * scale;
  }

  // Calls descale() once the loads are under way. Returns the largest magnitude that was rounded to e4m3.
  template <class Descale>
  CUTE_DEVICE float convert(int stream, SequenceTile const& place, Descale descale) const {
    return stream % 2 ? convert_v(stream, place, descale) : convert_k(stream, place, descale);
  }
};

// A launch has tiles of K and V, then samples, then tiles of Q. Neighbouring blocks take neighbouring heads.
template <class Config, class Params>
CUTE_DEVICE void quantize(Params const& params) {
  __shared__ typename Quantizer<Config, Params>::Shared shared;
  Quantizer<Config, Params> const quantizer{params, shared};

  uint32_t job = blockIdx.x;
  if (job < params.kv_blocks) {
    uint32_t const streams = 2 * params.kv_heads;
    SequenceTile const place = find_tile<Config::kRagged, 128>(params.k_lengths, job / streams, params.key_tiles);
    if (place.exists) return quantizer.quantize_kv(place.batch * streams + job % streams, place);
    return wait_for_previous_kernel();  // or this launch might end before that one
  }
  job -= params.kv_blocks;
  wait_for_previous_kernel();
  if (job < params.sample_blocks) return quantizer.sample(job);
  job -= params.sample_blocks;
  uint32_t const slot = job / params.q_streams;
  SequenceTile const place = find_tile<Config::kRagged, 128>(params.q_lengths, slot, params.query_tiles,
                                                             rows_per_token<Config::kPacked>(params.packing));
  if (place.exists) quantizer.quantize_q(place, job % params.q_streams, slot);
}

// A kernel of its own, because its loop needs more registers than the others can spare.
template <class Config, class Params>
CUTE_DEVICE void repair_overflows(Params const& params) {
  __shared__ typename Quantizer<Config, Params>::Shared shared;
  wait_for_previous_kernel();
  Quantizer<Config, Params>{params, shared}.repair(blockIdx.x / params.repair_splits,
                                                   blockIdx.x % params.repair_splits);
}

}  // namespace fa3
