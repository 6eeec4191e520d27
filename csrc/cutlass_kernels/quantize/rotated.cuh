// From 16-bit rows of Q or K to INT8, by way of a Hadamard rotation that spreads an outlier over 64 channels.
// python/fa3/_attention/cpu/quantize.py has the same matrix.
#pragma once

#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/mma.cuh"

namespace fa3 {

// Unlike fmaxf it keeps a NaN, which no integer could stand for.
CUTE_DEVICE float larger_magnitude(float peak, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(value)));
  return peak;
}

// What the integer 1 stands for, where `peak` is to become `largest`. It and its inverse are normal floats.
CUTE_DEVICE float unit_for(float peak, float largest) { return fmaf(peak, 1.f / largest, 0x1p-120f); }

constexpr float kLargestInt8 = 127.f;

// Of a block of INT8 keys: what the integer 1 stands for, and in those units a length that no key exceeds.
struct alignas(8) KeySizes {
  float unit, length;
};

CUTE_DEVICE int add_squares(uint32_t int8s, int sum) { return __dp4a(int(int8s), int(int8s), sum); }

// From the sums of squares of its four lanes.
CUTE_DEVICE float row_length(int squares) {
  float length;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(length) : "f"(float(sum_over_warp<4>(squares))));
  return length;
}

// A warp has eight rows, and the four lanes of a row each have every fourth of its 16-byte units.
CUTE_DEVICE int own_unit(int nth) { return 4 * nth + threadIdx.x % 4; }

// 64 channels of those rows. The rotation makes them eight times as long.
template <class Element>
class Rotated {
 public:
  static constexpr float kGrowth = 8.f;

  Rotated() = default;

  // The tensor cores take a unit's odd words for another row, so they mix 32 channels. A butterfly joins the two rows.
  CUTE_DEVICE Rotated(uint4 const* units) {
    uint32_t const lane = threadIdx.x % 4, column = threadIdx.x % 32 / 4;
    // The signs before the rotation keep it from gathering a constant row into one channel.
    float const low = (__popc(lane & column / 2) + (lane == 3)) % 2 ? -1.f : 1.f;
    uint32_t const pair = pack_pair<Element>(low, column % 2 ? -low : low);
    CUTE_UNROLL
    for (int eight = 0; eight < 4; ++eight) {
      auto entry = [&](int nth) { return ((nth & eight) % 3 != 0) != (nth == 3) ? pair ^ 0x80008000 : pair; };
      float sums[4] = {};
      warp_mma<Element>(sums, &units[0].x, entry(0), entry(1));
      warp_mma<Element>(sums, &units[1].x, entry(2), entry(3));
      quads[eight] = {sums[0] + sums[2], sums[1] + sums[3], sums[0] - sums[2], sums[1] - sums[3]};
    }
  }

  CUTE_DEVICE float peak() const {
    auto of = [](float4 x) {
      return larger_magnitude(larger_magnitude(fabsf(x.x), x.y), larger_magnitude(fabsf(x.z), x.w));
    };
    return larger_magnitude(larger_magnitude(of(quads[0]), of(quads[1])), larger_magnitude(of(quads[2]), of(quads[3])));
  }

  // This lane's word of the row's nth 16 bytes. Adding 1.5 * 2^23 leaves the rounded value in a float's low bits.
  CUTE_DEVICE uint32_t to_int8(int nth, float scale) const {
    auto bits = [&](float value) { return __float_as_uint(fmaf(value, scale, 0x1.8p23f)); };
    float4 const x = quads[nth];
    return __byte_perm(__byte_perm(bits(x.x), bits(x.y), 0x40), __byte_perm(bits(x.z), bits(x.w), 0x40), 0x5410);
  }

 private:
  float4 quads[4];
};

}  // namespace fa3
