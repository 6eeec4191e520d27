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
  static constexpr int kDim = Config::kHeadDim;
  using Element = typename Config::Element;
  using Rotation = Hadamard<kDim>;
  using VTile = Transposer<kDim>;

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
    FourChannels const source = four_channels(stream);
    float4 sum{}, high = widen(source.load(0)), low = high;
    CUTE_UNROLL
    for (int i = 0; i < 16; ++i) {
      float4 const x = widen(source.load(uint64_t(VTile::first_key() + i) * uint32_t(params.keys) / kTokens));
      sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
      high = {fmaxf(high.x, x.x), fmaxf(high.y, x.y), fmaxf(high.z, x.z), fmaxf(high.w, x.w)};
      low = {fminf(low.x, x.x), fminf(low.y, x.y), fminf(low.z, x.z), fminf(low.w, x.w)};
    }
    Run& run = shared.runs[VTile::first_key() / 16];
    reinterpret_cast<float4&>(run.sum[VTile::channel()]) = sum;
    reinterpret_cast<float4&>(run.range[VTile::channel()]) = minus(high, low);
    __syncthreads();
    float4 const mean{trimmed_mean(0), trimmed_mean(1), trimmed_mean(2), trimmed_mean(3)};
    float const peak = block_maximum(larger_magnitude(larger_magnitude(0.f, minus(high, mean)), minus(low, mean)));
    if (VTile::first_key() == 0) reinterpret_cast<float4&>(means(stream)[VTile::channel()]) = mean;
    if (threadIdx.x == 0) {
      descale(stream) = descale_for(kHeadroom * peak);
      overflow(stream) = 0;
    }
  }

  // The launch before this one has already waited for the inputs, so only its own results need the wait.
  CUTE_DEVICE void quantize_kv(int stream, int tile) const {
    float const peak = warp_maximum(convert(stream, tile, [&] {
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
    for (int tile = first_tile; tile < params.key_tiles; tile += params.repair_splits) {
      convert(stream, tile, [&] { return wider; });
      __syncthreads();
    }
  }

  // Each tile of Q has a scale of its own, which costs the attention kernel nothing.
  CUTE_DEVICE void quantize_q(int batch, int head, int tile) const {
    Rows rows;
    load_rows(rows, params.q, batch, head, tile, params.queries);
    uint32_t magnitudes = 0;  // two at a time: without the sign, bits order like the values
    CUTE_UNROLL
    for (auto& row : rows) {
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) magnitudes = __vmaxu2(magnitudes, (&row[i / 4].x)[i % 4] & 0x7fff7fff);
    }
    float const peak = fmaxf(unpack_pair<Element>(magnitudes).x, unpack_pair<Element>(magnitudes).y);
    float const tile_descale = descale_for(block_maximum(peak) * Rotation::kGrowth);  // no rotation can pass this
    int64_t const batch_head = int64_t(batch) * params.heads + head;
    if (threadIdx.x == 0) static_cast<float*>(params.q_descales)[batch_head * params.query_tiles + tile] = tile_descale;
    if (params.lse != nullptr) write_lse_shifts(rows, batch_head, tile);
    rotate_rows(rows, nullptr, tile_descale, params.q_out, batch_head, tile, params.queries);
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

    CUTE_DEVICE uint2 load(uint32_t token) const {
      return __ldcg(reinterpret_cast<uint2 const*>(first + token * token_stride));
    }
  };

  CUTE_DEVICE FourChannels four_channels(int stream) const {
    auto const source = stream % 2 ? params.v : params.k;
    char const* row = row_address(source, stream / 2 / params.kv_heads, 0, stream / 2 % params.kv_heads);
    return {row + VTile::channel() * sizeof(Element), source.token_stride};
  }

  static CUTE_DEVICE float4 widen(uint2 words) {
    float2 const low = unpack_pair<Element>(words.x), high = unpack_pair<Element>(words.y);
    return {low.x, low.y, high.x, high.y};
  }

  static CUTE_DEVICE float element(Row const& row, int i) {
    float2 const pair = unpack_pair<Element>((&row[i / 8].x)[i % 8 / 2]);
    return i % 2 ? pair.y : pair.x;
  }

  static CUTE_DEVICE int token_of(int tile, int pass) {
    return tile * kTokens + pass * kPassRows + threadIdx.x / Rotation::kLanes;
  }

  // Rows past the end repeat the last one, which changes no maximum.
  template <class Source>
  static CUTE_DEVICE void load_rows(Rows& rows, Source const& source, int batch, int head, int tile, int tokens) {
    CUTE_UNROLL
    for (int pass = 0; pass < kTokens / kPassRows; ++pass) {
      char const* row = row_address(source, batch, ::min(token_of(tile, pass), tokens - 1), head);
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        rows[pass][half] = __ldcg(reinterpret_cast<uint4 const*>(row + Rotation::channel(8 * half) * sizeof(Element)));
      }
    }
  }

  // Writes (batch, head, token, dim), with the channels in an order that Q and K share. Returns the largest magnitude.
  static CUTE_DEVICE float rotate_rows(Rows& rows, float const* mean, float descale, void* out, int64_t batch_head,
                                       int tile, int tokens) {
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
      int const token = token_of(tile, pass);
      if (token < tokens) {
        static_cast<uint4*>(out)[(batch_head * tokens + token) * Rotation::kLanes + threadIdx.x % Rotation::kLanes] =
            packed;
      }
    }
    return peak;
  }

  // Taking K's mean out lowers all of a row's scores alike; the attention kernel adds its LSE to what is written here.
  CUTE_DEVICE void write_lse_shifts(Rows const& rows, int64_t batch_head, int tile) const {
    float const* mean = means(2 * (uint32_t(batch_head) / (params.heads / params.kv_heads)));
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
      int const token = token_of(tile, pass);
      if (token < params.queries && threadIdx.x % Rotation::kLanes == 0) {
        static_cast<float*>(params.lse)[batch_head * params.queries + token] = dot * params.softmax_scale;
      }
    }
  }

  template <class Descale>
  CUTE_DEVICE float convert_k(int stream, int tile, Descale descale) const {
    Rows rows;
    load_rows(rows, params.k, stream / 2 / params.kv_heads, stream / 2 % params.kv_heads, tile, params.keys);
    return rotate_rows(rows, means(stream), descale(), params.k_out, stream / 2, tile, params.keys);
  }

  template <class Descale>
  CUTE_DEVICE float convert_v(int stream, int tile, Descale descale) const {
    int const first = tile * kTokens + VTile::first_key();
    FourChannels const source = four_channels(stream);
    uint2 loaded[16];
    CUTE_UNROLL
    for (int i = 0; i < 16; ++i) loaded[i] = source.load(::min(first + i, params.keys - 1));
    float const scale = 1.f / descale();
    float4 const mean = reinterpret_cast<float4 const&>(means(stream)[VTile::channel()]);
    float peak = 0.f;
    uint32_t keys[16];
    int const present = params.keys - first;
    CUTE_UNROLL
    for (int i = 0; i < 16; ++i) {
      float4 const x = minus(widen(loaded[i]), mean);
      peak = larger_magnitude(peak, x);
      uint32_t const packed = opaque(pack_e4m3(x.x * scale, x.y * scale, x.z * scale, x.w * scale));  // so no branch
      keys[i] = i < present ? packed : 0;
    }
    char* const corner = static_cast<char*>(params.v_out) + int64_t(stream / 2) * kDim * params.padded_keys;
    shared.v.write(keys, corner + tile * kTokens, params.padded_keys, params.padded_keys - tile * kTokens);
    return peak * scale;
  }

  // Calls descale() once the loads are under way. Returns the largest magnitude that was rounded to e4m3.
  template <class Descale>
  CUTE_DEVICE float convert(int stream, int tile, Descale descale) const {
    return stream % 2 ? convert_v(stream, tile, descale) : convert_k(stream, tile, descale);
  }
};

// A launch has tiles of K and V, then samples, then tiles of Q. Neighbouring blocks take neighbouring heads.
template <class Config, class Params>
CUTE_DEVICE void quantize(Params const& params) {
  __shared__ typename Quantizer<Config, Params>::Shared shared;
  Quantizer<Config, Params> const quantizer{params, shared};

  uint32_t job = blockIdx.x;
  if (job < params.kv_blocks) {
    uint32_t const streams = 2 * params.kv_heads, rest = job / streams;
    return quantizer.quantize_kv(rest / params.key_tiles * streams + job % streams, rest % params.key_tiles);
  }
  job -= params.kv_blocks;
  wait_for_previous_kernel();
  if (job < params.sample_blocks) return quantizer.sample(job);
  job -= params.sample_blocks;
  uint32_t const rest = job / params.heads;
  quantizer.quantize_q(rest / params.query_tiles, job % params.heads, rest % params.query_tiles);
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
