// Draws a token from each row, which a cluster holds.
//
// A draw needs no threshold. A candidate comes from all tokens above a floor; one pass weighs those that are more
// likely, which tells whether the filters keep it; and if they do not, it becomes the floor. The filters keep all
// tokens above some key, so the first candidate that they keep has the filtered distribution.
#pragma once

#include "csrc/cutlass_kernels/sampling/held_row.cuh"
#include "csrc/cutlass_kernels/sampling/meeting.cuh"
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

template <class Config, class Params>
class Draw {
 public:
  CUTE_DEVICE Draw(Params const& params)
      : params(params),
        batch(cluster_id_in_grid().x),
        row(Probabilities<Element>::of(params.probs, batch).data, params.vocabulary) {}

  CUTE_DEVICE void run() {
    wait_for_previous_kernel();
    row.fetch();
    int64_t const top_k = integer_of(params.top_k, batch);
    uint32_t most = 0 < top_k && top_k < params.vocabulary ? top_k : kAll;
    float const top_p = float_of(params.top_p, batch), min_p = fminf(fmaxf(float_of(params.min_p, batch), 0.f), 1.f);
    float const temperature = float_of(params.temperature, batch);
    Uniforms uniforms(params, batch);
    uint32_t const peak = read_row();
    if (peak == 0) return finish(-1);
    if constexpr (Config::kLogits) {
      if (!(temperature > 0)) return finish(first_token_with(peak));
      top = logit_of(peak), gain = fminf(__fdividef(1.44269504089f, temperature), 3e38f);
      row.replace([&](uint32_t word) { return key(word); });
    }
    __shared__ Key volatile likeliest;  // every filter keeps it. There is no register for it.
    likeliest = key(peak);
    bool const cuts_first = most != kAll && top_p < 1.f && !params.joint;
    Key floor = 0;
    if (cuts_first) floor = floor_of_top_k(most), most = kAll;
    WarpAmounts amounts = Config::kLogits || cuts_first ? above(floor) : WarpAmounts(meeting.lane_amount());
    double const enough = top_p < 1.f ? fmaxf(top_p, 0.f) * amounts.total : 2 * amounts.total;
    if (Key const least = key_of(min_p * (Config::kLogits ? 1.f : __uint_as_float(peak))); least > floor + 1) {
      amounts = above(floor = least - 1);
    }
    if (amounts.total == 0) return finish(-1);
    for (;; uniforms.advance()) {
      Candidate const candidate = draw_above(floor, amounts.pick(uniforms.current * amounts.total));
      if ((most == kAll && !(top_p < 1.f)) || candidate.key == likeliest) return finish(candidate.token);
      amounts = above(floor = candidate.key);
      uint32_t const likelier = meeting.sum(0);
      if (likelier == 0 || (likelier < most && amounts.total < enough)) return finish(candidate.token);
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr uint32_t kAll = ~0u, kSign = 1u << 31;

  struct Candidate {
    uint32_t token;
    Key key;
  };

  // A probability's key; or a logit's bits, made to sort as it does, with 0 for NaN and minus infinity.
  static CUTE_DEVICE uint32_t word(float value) {
    if (!Config::kLogits) return key_of(value);
    uint32_t const bits = __float_as_uint(fminf(value, kLargest) + 0.f);  // which has one zero
    return value >= -kLargest ? bits & kSign ? ~bits : bits | kSign : 0;
  }

  static CUTE_DEVICE float logit_of(uint32_t word) { return __uint_as_float(word & kSign ? word ^ kSign : ~word); }

  // The word 0 is a NaN as a logit, and so has the key 0.
  CUTE_DEVICE Key key(uint32_t word) const {
    return Config::kLogits ? key_of(exp2f((logit_of(word) - top) * gain)) : word;
  }

  template <class Visit>
  CUTE_DEVICE void for_each_key(Visit visit) const {
    row.for_each([&](float value) { return key(word(value)); }, visit);
  }

  // A weight times 2^-896, which takes one integer product where a conversion would be slow.
  static CUTE_DEVICE double amount_of(Key key) {
    int64_t bits;
    asm("mul.wide.u32 %0, %1, 0x20000000;" : "=l"(bits) : "r"(key));
    return __longlong_as_double(bits);
  }

  // Returns the largest word. Probabilities are weighed on the way.
  CUTE_DEVICE uint32_t read_row() {
    uint32_t peak = 0;
    row.fill([](float value) { return word(value); },
             [&](uint32_t, uint32_t word) {
               peak = ::max(peak, word);
               if (!Config::kLogits) own_amount += amount_of(word);
             });
    cluster_wait();
    meeting.meet({{__reduce_max_sync(kAllLanes, peak)}, Config::kLogits ? 0 : sum_over_warp(own_amount)});
    return meeting.largest(0);
  }

  CUTE_DEVICE int first_token_with(uint32_t wanted) {
    uint32_t first = kAll;
    row.for_each([](float value) { return word(value); },
                 [&](uint32_t token, uint32_t word) { first = ::min(first, word == wanted ? token : kAll); });
    meeting.meet({{__reduce_max_sync(kAllLanes, ~first)}});
    return ~meeting.largest(0);
  }

  // What top-k keeps lies above this. Bisection ends early where it falls between the last kept key and the next.
  CUTE_DEVICE Key floor_of_top_k(uint32_t most) {
    Key low = 0, high = kInfiniteKey, first = 0, second = 0, third = 0;
    for_each_key([&](uint32_t, Key key) {
      third = ::max(third, ::min(second, key)), second = ::max(second, ::min(first, key)), first = ::max(first, key);
    });
    while (high - low > 1) {
      Key const middle = (low + high) / 2;
      // A thread's three largest keys mostly give its count, or show that its warp alone has too many.
      uint32_t count = (first > middle) + (second > middle) + (third > middle);
      if (__reduce_add_sync(kAllLanes, count) <= most && count == 3) {
        count = 0;
        for_each_key([&](uint32_t, Key key) { count += key > middle; });
      }
      meeting.meet({{__reduce_add_sync(kAllLanes, count)}});
      count = meeting.sum(0);
      if (count == most) return middle;
      (count > most ? low : high) = middle;
    }
    return low;
  }

  // Weighs the tokens above a key, and leaves their number in the meeting.
  CUTE_DEVICE WarpAmounts above(Key floor) {
    uint32_t count = 0;
    own_amount = 0;
    for_each_key([&](uint32_t, Key key) {
      if (key > floor) own_amount += amount_of(key), ++count;
    });
    meeting.meet({{__reduce_add_sync(kAllLanes, count)}, sum_over_warp(own_amount)});
    return WarpAmounts(meeting.lane_amount());
  }

  // `seats` has picked among the lanes' amounts of the last meeting.
  CUTE_DEVICE Candidate draw_above(Key floor, Pick seats) {
    Candidate own{};
    if (seats.index == meeting.seat() % 32) {
      SerialPick warp{seats.remainder};
      for (int seat = seats.index; seat < meeting.seats(); seat += 32) warp.offer(seat, meeting[seat].amount);
      if (warp.found.index == meeting.seat()) own = draw_in_warp(floor, warp.found.remainder);
    }
    __syncwarp();
    meeting.meet({{own.token, own.key}});
    return {meeting.largest(0), meeting.largest(1)};
  }

  // The lanes share out the tokens of the one that is picked.
  CUTE_DEVICE Candidate draw_in_warp(Key floor, double target) const {
    Pick thread = WarpAmounts(own_amount).pick(target);
    Candidate found{};
    for (int first = 0; first < row.own_tokens(); first += 32) {
      uint2 const own = row.of_lane(thread.index, first + lane_index(), [&](float value) { return key(word(value)); });
      WarpAmounts const tokens(amount_of(own.y > floor ? own.y : 0));
      if (int const lane = tokens.pick(thread.remainder).index; lane >= 0) {
        found = {__shfl_sync(kAllLanes, own.x, lane), __shfl_sync(kAllLanes, own.y, lane)};
      }
      thread.remainder -= tokens.total;
    }
    return found;
  }

  CUTE_DEVICE void finish(int token) const {
    if (block_rank_in_cluster() == 0 && threadIdx.x == 0) static_cast<int*>(params.out)[batch] = token;
  }

  static constexpr float kLargest = 3.402823466e38f;

  Params const& params;
  int batch;
  HeldRow<Element, Config::kThreads, Config::kHeldQuads> row;
  Meeting<Config::kThreads> meeting;
  double own_amount = 0;  // of this thread's tokens that were weighed last
  float top, gain;        // a logit's weight is 2^(gain (logit - top))
};

template <class Config, class Params>
CUTE_DEVICE void draw_tokens(Params const& params) {
  Draw<Config, Params>(params).run();
}

}  // namespace fa3
