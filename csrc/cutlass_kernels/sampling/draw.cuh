// Draws a token from each row, which a cluster holds.
//
// A draw needs no threshold. A candidate comes from all tokens above a floor; one pass weighs those that are more
// likely, which tells whether the filters keep it; and if they do not, it becomes the floor. The filters keep all
// tokens above some key, so the first candidate that they keep has the filtered distribution.
#pragma once

#include "csrc/cutlass_kernels/sampling/held_row.cuh"
#include "csrc/cutlass_kernels/sampling/pick.cuh"

namespace fa3 {

// SplitMix64. python/fa3/sampling/_cpu.py draws the same first number.
class Uniforms {
 public:
  template <class Params>
  CUTE_DEVICE Uniforms(Params const& params, int batch) {
    if (params.uniforms != nullptr) {
      state = __double_as_longlong(current = static_cast<double const*>(params.uniforms)[batch]);
    } else {
      state = mixed(mixed(integer_of(params.seed, batch) + kStep) + integer_of(params.position, batch));
      advance();
    }
  }

  CUTE_DEVICE void advance() { current = (mixed(state += kStep) >> 11) * 0x1p-53; }

  double current;

 private:
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15;

  static CUTE_DEVICE uint64_t mixed(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t state;
};

// The sum or the maximum of a word from each thread of a cluster. A cluster_sync must lie between offer() and result().
template <int Threads>
class Tally {
 public:
  template <bool Sums>
  CUTE_DEVICE void offer(uint32_t own) {
    uint32_t const word = reduce<Sums>(own);
    side ^= 1;
    if (lane_index() < cluster_blocks())
      in_block(words()[block_rank_in_cluster() * kWarps + threadIdx.x / 32], lane_index()) = word;
  }

  template <bool Sums>
  CUTE_DEVICE uint32_t result() const {
    uint4 const own =
        4 * lane_index() < kWarps * cluster_blocks() ? reinterpret_cast<uint4*>(words())[lane_index()] : uint4{};
    return reduce<Sums>(Sums ? own.x + own.y + own.z + own.w : ::max(::max(own.x, own.y), ::max(own.z, own.w)));
  }

  template <bool Sums>
  CUTE_DEVICE uint32_t of(uint32_t own) {
    return offer<Sums>(own), cluster_sync(), result<Sums>();
  }

 private:
  static constexpr int kWarps = Threads / 32;
  static_assert(kWarps * kMostBlocks <= 128 && kWarps % 4 == 0);

  template <bool Sums>
  static CUTE_DEVICE uint32_t reduce(uint32_t word) {
    return Sums ? __reduce_add_sync(kAllLanes, word) : __reduce_max_sync(kAllLanes, word);
  }

  // Two sides, since one block may offer again while another still reads.
  CUTE_DEVICE uint32_t* words() const {
    __shared__ __align__(16) uint32_t sides[2][kWarps * kMostBlocks];
    return sides[side];
  }

  int side = 0;
};

template <class Config, class Params>
class Draw {
 public:
  CUTE_DEVICE Draw(Params const& params)
      : params(params),
        batch(cluster_id_in_grid().x),
        source(Source::of(params.probs, batch)),
        row(params.vocabulary) {}

  CUTE_DEVICE void run() {
    cluster_arrive_relaxed();  // a block's shared memory may be written only once it has started
    wait_for_previous_kernel();
    int64_t const top_k = integer_of(params.top_k, batch);
    float const top_p = float_of(params.top_p, batch), min_p = fminf(fmaxf(float_of(params.min_p, batch), 0.f), 1.f);
    float const temperature = float_of(params.temperature, batch);
    Uniforms uniforms(params, batch);
    row.fill([&](int token) { return word(token); });
    cluster_wait();

    uint32_t const peak = Config::kLogits || min_p > 0 ? find_peak() : 0;
    if constexpr (Config::kLogits) {
      if (peak == 0) return finish(-1);
      if (!(temperature > 0)) return finish(first_token_with(peak));
      top = logit_of(peak), gain = fminf(__fdividef(1.44269504089f, temperature), 3e38f);
      row.replace([&](uint32_t word) { return key(word); });
    }
    uint32_t most = 0 < top_k && top_k < params.vocabulary ? top_k : kAll;
    Key floor = 0;
    if (most != kAll && top_p < 1.f && !params.joint) floor = floor_of_top_k(most), most = kAll;
    Amounts amounts = above(floor);
    double const enough = top_p < 1.f ? fmaxf(top_p, 0.f) * amounts.total() : 2 * amounts.total();
    if (Key const least = key_of(min_p * (Config::kLogits ? 1.f : __uint_as_float(peak))); least > floor + 1) {
      cluster_sync();
      amounts = above(floor = least - 1);
    }
    if (amounts.total() == 0) return finish(-1);
    for (;; uniforms.advance()) {
      Candidate const candidate = draw_above(floor, amounts, uniforms.current);
      if (most == kAll && !(top_p < 1.f)) return finish(candidate.token);
      amounts = above(floor = candidate.key);
      uint32_t const likelier = tally.template result<true>();
      if (likelier == 0 || (likelier < most && amounts.total() < enough)) return finish(candidate.token);
    }
  }

 private:
  using Source = Probabilities<typename Config::Element>;
  using Amounts = ClusterAmounts<Config::kThreads>;
  static constexpr uint32_t kAll = ~0u, kSign = 1u << 31;

  struct alignas(8) Candidate {
    int token;
    Key key;
  };

  // A probability's key; or a logit's bits, made to sort as it does, with 0 for NaN and minus infinity.
  CUTE_DEVICE uint32_t word(int token) const {
    if (!Config::kLogits) return source(token);
    float const logit = source.data[token];
    uint32_t const bits = __float_as_uint(fminf(logit, kLargest) + 0.f);  // which has one zero
    return logit >= -kLargest ? bits & kSign ? ~bits : bits | kSign : 0;
  }

  static CUTE_DEVICE float logit_of(uint32_t word) { return __uint_as_float(word & kSign ? word ^ kSign : ~word); }

  // The word 0 is a NaN as a logit, and so has the key 0.
  CUTE_DEVICE Key key(uint32_t word) const {
    return Config::kLogits ? key_of(exp2f((logit_of(word) - top) * gain)) : word;
  }

  template <class Visit>
  CUTE_DEVICE void for_each_key(Visit visit) const {
    row.for_each([&](int token) { return key(word(token)); }, visit);
  }

  // A weight times 2^-896, which takes two shifts where a conversion would be slow.
  static CUTE_DEVICE double amount_of(Key key) { return __hiloint2double(key >> 3, key << 29); }

  CUTE_DEVICE uint32_t find_peak() {
    uint32_t peak = 0;
    row.for_each([&](int token) { return word(token); }, [&](int, uint32_t word) { peak = ::max(peak, word); });
    return tally.template of<false>(peak);
  }

  CUTE_DEVICE int first_token_with(uint32_t wanted) {
    uint32_t first = kAll;
    row.for_each([&](int token) { return word(token); },
                 [&](int token, uint32_t word) { first = ::min(first, word == wanted ? token : kAll); });
    return ~tally.template of<false>(~first);
  }

  // What top-k keeps lies above this. Bisection ends early where it falls between the last kept key and the next.
  CUTE_DEVICE Key floor_of_top_k(uint32_t most) {
    Key low = 0, high = kInfiniteKey, first = 0, second = 0, third = 0;
    for_each_key([&](int, Key key) {
      third = ::max(third, ::min(second, key)), second = ::max(second, ::min(first, key)), first = ::max(first, key);
    });
    while (high - low > 1) {
      Key const middle = (low + high) / 2;
      // A thread's three largest keys mostly give its count, or show that its warp alone has too many.
      uint32_t count = (first > middle) + (second > middle) + (third > middle);
      if (__reduce_add_sync(kAllLanes, count) <= most && count == 3) {
        count = 0;
        for_each_key([&](int, Key key) { count += key > middle; });
      }
      count = tally.template of<true>(count);
      if (count == most) return middle;
      (count > most ? low : high) = middle;
    }
    return low;
  }

  // Weighs the tokens above a key, and leaves their number in the tally.
  CUTE_DEVICE Amounts above(Key floor) {
    double sum = 0;
    uint32_t count = 0;
    for_each_key([&](int, Key key) {
      if (key > floor) sum += amount_of(key), ++count;
    });
    tally.template offer<true>(count);
    return Amounts(sum);
  }

  CUTE_DEVICE Candidate draw_above(Key floor, Amounts const& amounts, double uniform) const {
    __shared__ Candidate shared;
    if (Pick const thread = amounts.pick(uniform * amounts.total()); thread.index >= 0) {
      Candidate own;
      double before = 0;
      for_each_key([&](int token, Key key) {
        if (key > floor && before <= thread.remainder) own = {token, key};
        before += amount_of(key > floor ? key : 0);
      });
      for (int rank = 0; rank < cluster_blocks(); ++rank) in_block(shared, rank) = own;
    }
    cluster_sync();
    return shared;
  }

  CUTE_DEVICE void finish(int token) const {
    if (block_rank_in_cluster() == 0 && threadIdx.x == 0) static_cast<int*>(params.out)[batch] = token;
  }

  static constexpr float kLargest = 3.402823466e38f;

  Params const& params;
  int batch;
  Source source;
  HeldRow<Config::kThreads, Config::kHeldQuads> row;
  Tally<Config::kThreads> tally;
  float top, gain;  // a logit's weight is 2^(gain (logit - top))
};

template <class Config, class Params>
CUTE_DEVICE void draw_tokens(Params const& params) {
  Draw<Config, Params>(params).run();
}

}  // namespace fa3
