// Estimates the means of K and V, and V's range, from 128 keys of each head. Exact ones would take a pass of their own.
//
// Any shift is undone exactly later, and e4m3 is a floating format that loses nothing to some headroom.
#pragma once

#include "csrc/cutlass_kernels/quantize/head.cuh"

namespace fa3 {

template <class Config, class Params>
class Sampler {
  using Head = KvHead<Config, Params>;
  using Element = typename Config::Element;
  static constexpr int kRuns = 8, kRunKeys = 16, kKeys = kRuns * kRunKeys;
  static constexpr float kHeadroom = 16.f;

 public:
  struct Shared {
    struct {
      float sum[Head::kDim], range[Head::kDim];
    } runs[kRuns];
    int keys[kKeys];
  };

  Head head;
  Shared& shared;

  // A thread has four channels of one run.
  CUTE_DEVICE void run(bool of_v) const {
    auto source = head.four_channels(of_v, channel());
    source.present &= choose_keys();
    auto sampled = [&](int i) { return source.widen(source.load(shared.keys[kRunKeys * own_run() + i])); };
    float4 sum = sampled(0), high = sum, low = sum;
    CUTE_UNROLL
    for (int i = 1; i < kRunKeys; ++i) {
      float4 const x = sampled(i);
      sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
      high = {fmaxf(high.x, x.x), fmaxf(high.y, x.y), fmaxf(high.z, x.z), fmaxf(high.w, x.w)};
      low = {fminf(low.x, x.x), fminf(low.y, x.y), fminf(low.z, x.z), fminf(low.w, x.w)};
    }
    reinterpret_cast<float4&>(shared.runs[own_run()].sum[channel()]) = sum;
    reinterpret_cast<float4&>(shared.runs[own_run()].range[channel()]) = minus(high, low);
    __syncthreads();
    uint2 words{pack_pair<Element>(mean_of(0), mean_of(1)), pack_pair<Element>(mean_of(2), mean_of(3))};
    if (!(of_v ? head.params.centres_values : head.params.centres_keys)) words = {};
    if (!of_v) {
      if (own_run() == 0) reinterpret_cast<uint2&>(head.k_mean()[channel()]) = words;
      return;
    }
    float4 const mean = source.widen(words);
    float const peak = larger_magnitude(larger_magnitude(0.f, minus(high, mean)), minus(low, mean));
    float const unit = unit_for(block_maximum<Config::kThreads>(peak), kLargestE4m3 / kHeadroom);
    if (own_run() == 0) reinterpret_cast<float4&>(head.v_mean()[channel()]) = mean;
    if (threadIdx.x == 0) head.v_unit() = unit, head.overflow() = 0;
  }

 private:
  static CUTE_DEVICE int channel() { return threadIdx.x % (Head::kDim / 4) * 4; }
  static CUTE_DEVICE int own_run() { return threadIdx.x / (Head::kDim / 4); }

  // Spreads the sample evenly over the keys that are seen. Returns whether there are any.
  CUTE_DEVICE bool choose_keys() const {
    uint32_t count = head.keys.length;
    if (head.params.seen == nullptr) {
      if (threadIdx.x < kKeys) shared.keys[threadIdx.x] = uint64_t(threadIdx.x) * count / kKeys;
    } else {
      count = choose_seen_keys();
    }
    __syncthreads();
    return count > 0;
  }

  // Each thread has a stretch of the keys, and finds the samples that fall in it.
  CUTE_DEVICE uint32_t choose_seen_keys() const {
    __shared__ uint32_t warp_counts[Config::kThreads / 32];
    uint32_t const words = ceil_div(head.keys.length, 32 * Config::kThreads), first = threadIdx.x * words;
    uint32_t own = 0, count = 0;
    for (uint32_t word = first; word < first + words; ++word) own += __popc(head.seen_from(32 * word));
    uint32_t before = sum_through_lane(own) - own;
    if (threadIdx.x % 32 == 31) warp_counts[threadIdx.x / 32] = before + own;
    __syncthreads();
    for (int warp = 0; warp < Config::kThreads / 32; ++warp) {
      count += warp_counts[warp], before += warp < threadIdx.x / 32 ? warp_counts[warp] : 0;
    }
    if (own == 0) return count;
    uint64_t sample = ceil_div(uint64_t(before) * kKeys, uint64_t(count));
    for (uint32_t word = first; word < first + words; ++word) {
      uint32_t const bits = head.seen_from(32 * word), through = before + __popc(bits);
      for (; sample * count / kKeys < through; ++sample) {
        shared.keys[sample] = 32 * word + __fns(bits, 0, sample * count / kKeys - before + 1);
      }
      before = through;
    }
    return count;
  }

  // Leaves out the highest and the lowest run, so that one extreme token cannot shift all the others. A mean under
  // about half a standard deviation counts as zero: it may be chance, and then it would add a bias, not remove one.
  // No run ends up further from zero than it was, as some queries may see only that run.
  CUTE_DEVICE float mean_of(int i) const {
    float high = -kLargestFloat, low = kLargestFloat, narrowest = kLargestFloat, sum = 0.f;
    CUTE_UNROLL
    for (int index = 0; index < kRuns; ++index) {
      float const mean = shared.runs[index].sum[channel() + i] / kRunKeys;
      if (index >= 2) sum += fminf(fmaxf(mean, low), high);
      high = fmaxf(high, mean), low = fminf(low, mean);
      narrowest = fminf(narrowest, shared.runs[index].range[channel() + i]);
    }
    float const mean = sum / (kRuns - 2);
    return fabsf(mean) <= narrowest / 5 ? 0.f : fminf(fmaxf(mean, 2 * fminf(high, 0.f)), 2 * fmaxf(low, 0.f));
  }
};

// A block has K of one head, or if that is rounded too, V.
template <class Config, class Params>
CUTE_DEVICE void sample(Params const& params) {
  constexpr int sides = 1 + Config::kRoundsV;
  __shared__ __align__(16) typename Sampler<Config, Params>::Shared shared;
  wait_for_previous_kernel();
  Sampler<Config, Params>{KvHead<Config, Params>::numbered(params, blockIdx.x / sides), shared}.run(blockIdx.x % sides);
}

}  // namespace fa3
