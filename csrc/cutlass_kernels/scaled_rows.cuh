// DeepSeek's cache row of 656 bytes. python/fa3/_base/scaled_rows.py is the host's side.
#pragma once

#include "csrc/cutlass_kernels/fp8.cuh"

namespace fa3 {

struct ScaledRow {
  static constexpr int kLatent = 512, kGroup = 128, kRotary = 64;
  static constexpr int kRotaryOffset = kLatent + 4 * (kLatent / kGroup);

  uint32_t latent[kLatent / 4];  // e4m3
  float scales[kLatent / kGroup];
  bfloat16_t rotary[kRotary];

  static CUTE_DEVICE int scale_offset(int channel) { return kLatent + 4 * (channel / kGroup); }

  // By 128 threads, of which a warp has a group. `channel(n)` gives a value.
  template <class Channel>
  CUTE_DEVICE void write(Channel channel, bool with_rotary) {
    float values[4], largest = 0.f;
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = channel(4 * threadIdx.x + i), largest = fmaxf(largest, fabsf(values[i]));
    largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
    float const scale = fmaxf(__fdiv_rn(largest, kLargestE4m3), 0x1p-126f);
    auto narrow = [&](int i) { return __fdiv_rn(values[i], scale); };
    latent[threadIdx.x] = pack_e4m3(narrow(0), narrow(1), narrow(2), narrow(3));
    if (threadIdx.x % 32 == 0) scales[threadIdx.x / 32] = scale;
    if (with_rotary && threadIdx.x < kRotary) rotary[threadIdx.x] = bfloat16_t(channel(kLatent + threadIdx.x));
  }
};
static_assert(sizeof(ScaledRow) == 656);

}  // namespace fa3
