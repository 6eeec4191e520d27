// One KV head of one sequence, as the quantiser's kernels see it.
#pragma once

#include "csrc/cutlass_kernels/fp8.cuh"
#include "csrc/cutlass_kernels/quantize/rotated.cuh"
#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

// Of numbers that are not negative. A NaN wins.
CUTE_DEVICE float warp_maximum(float magnitude) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(magnitude)));
}

// A block may call it only once for each Use.
template <int Threads, int Use = 0>
CUTE_DEVICE float block_maximum(float magnitude) {
  __shared__ float peaks[Threads / 32];
  float const own = warp_maximum(magnitude);
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = own;
  __syncthreads();
  return warp_maximum(peaks[threadIdx.x % (Threads / 32)]);
}

CUTE_DEVICE float4 minus(float4 a, float4 b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }

// This one drops a NaN, which e4m3 can hold.
CUTE_DEVICE float larger_magnitude(float peak, float4 x) {
  return fmaxf(fmaxf(fmaxf(peak, fabsf(x.x)), fmaxf(fabsf(x.y), fabsf(x.z))), fabsf(x.w));
}

// A thread's four channels of K or V.
template <class Element>
struct FourChannels {
  char const* first;
  int64_t token_stride;
  bool present;

  CUTE_DEVICE uint2 load(uint32_t token) const {
    return present ? __ldcs(reinterpret_cast<uint2 const*>(first + token * token_stride)) : uint2{};
  }

  static CUTE_DEVICE float4 widen(uint2 words) {
    float2 const low = unpack_pair<Element>(words.x), high = unpack_pair<Element>(words.y);
    return {low.x, low.y, high.x, high.y};
  }
};

template <class Config, class Params>
struct KvHead {
  using Element = typename Config::Element;
  static constexpr int kDim = Config::kThreads / 2;  // it covers K's and V's

  Params const& params;
  int batch, head;
  Span keys;

  static CUTE_DEVICE KvHead numbered(Params const& params, uint32_t index) {
    int const batch = index / params.kv_heads;
    return {params, batch, int(index % params.kv_heads), span_of<Config::kRagged>(params.k_lengths, batch)};
  }

  CUTE_DEVICE int64_t index() const { return int64_t(batch) * params.kv_heads + head; }
  CUTE_DEVICE Element* k_mean() const { return static_cast<Element*>(params.k_means) + index() * kDim; }
  CUTE_DEVICE float* v_mean() const { return static_cast<float*>(params.v_means) + index() * kDim; }
  CUTE_DEVICE float& v_unit() const { return static_cast<float*>(params.v_units)[index()]; }
  // The largest value of V, if that unit was too small for it.
  CUTE_DEVICE uint32_t& overflow() const { return static_cast<uint32_t*>(params.overflows)[index()]; }

  CUTE_DEVICE FourChannels<Element> four_channels(bool of_v, int first) const {
    auto const source = of_v ? params.v : params.k;
    int const channels = of_v ? Config::kValueDim : Config::kHeadDim;
    return {row_address(source, batch, keys.start, head) + first * sizeof(Element), source.token_stride,
            channels == kDim || first < channels};
  }

  // Bit i tells whether some query sees the key i after this one, up to the next multiple of 32.
  CUTE_DEVICE uint32_t seen_from(int key) const {
    if (params.seen == nullptr || key >= keys.length) return __funnelshift_lc(~0u, 0, ::max(keys.length - key, 0));
    int const first_tile = Config::kRagged ? first_unit(keys.start, batch, 128) : batch * params.value_tiles;
    int64_t const line = params.seen_head_words * int64_t(head) + 4 * int64_t(first_tile);
    return static_cast<uint32_t const*>(params.seen)[line + key / 32] >> key % 32;
  }
};

}  // namespace fa3
