// Lays amounts end to end, and finds the one that covers a target. Rounding never selects an amount of zero.
#pragma once

#include "csrc/cutlass_kernels/sampling/row.cuh"

namespace fa3 {

struct Pick {
  int index;         // -1 if all amounts are zero
  double remainder;  // of the target, from that amount's start
};

// An amount in each lane.
class WarpAmounts {
 public:
  CUTE_DEVICE explicit WarpAmounts(double amount) : positive(amount > 0) {
    double const through = sum_through_lane(amount), earlier = __shfl_up_sync(kAllLanes, through, 1);
    before = lane_index() == 0 ? 0 : earlier;
    total = __shfl_sync(kAllLanes, through, 31);
  }

  CUTE_DEVICE Pick pick(double target) const {
    int const lane = 31 - __clz(__ballot_sync(kAllLanes, positive && before <= target));
    return {lane, target - __shfl_sync(kAllLanes, before, lane)};
  }

  double total;

 private:
  bool positive;
  double before;
};

// An amount in each thread of a cluster. All its blocks must have met in a cluster_sync since they last made one.
template <int Threads>
class ClusterAmounts {
 public:
  CUTE_DEVICE explicit ClusterAmounts(double amount)
      : lanes(amount), warps(from_warps(lanes.total)), blocks(from_blocks(warps.total)) {}

  CUTE_DEVICE double total() const { return blocks.total; }

  // The index is 0 in the thread that is picked, and -1 in all others.
  CUTE_DEVICE Pick pick(double target) const {
    Pick const block = blocks.pick(target), warp = warps.pick(block.remainder), lane = lanes.pick(warp.remainder);
    bool const own = block.index == block_rank_in_cluster() && 32 * warp.index + lane.index == threadIdx.x;
    return {own && lane.index >= 0 ? 0 : -1, lane.remainder};
  }

 private:
  static CUTE_DEVICE double from_warps(double own) {
    __shared__ double totals[Threads / 32];
    if (lane_index() == 0) totals[threadIdx.x / 32] = own;
    __syncthreads();
    return lane_index() < Threads / 32 ? totals[lane_index()] : 0;
  }

  static CUTE_DEVICE double from_blocks(double own) {
    __shared__ double totals[kMostBlocks];
    if (threadIdx.x < cluster_blocks()) in_block(totals[block_rank_in_cluster()], threadIdx.x) = own;
    cluster_sync();
    return lane_index() < cluster_blocks() ? totals[lane_index()] : 0;
  }

  WarpAmounts lanes, warps, blocks;
};

// One thread's amounts, as they come.
struct SerialPick {
  double target, before = 0;
  Pick found = {-1, 0};

  CUTE_DEVICE void offer(int index, double amount) {
    if (amount > 0 && before <= target) found = {index, target - before};
    before += amount;
  }
};

// The weights of a row's tokens from a key up, laid out by block, by thread and by token.
template <int Threads, class Row>
class KeptWeights {
 public:
  CUTE_DEVICE KeptWeights(Row const& row, int vocabulary, Key least)
      : row(row), vocabulary(vocabulary), least(least), threads(own_sum()) {}

  CUTE_DEVICE double total() const { return threads.total(); }
  CUTE_DEVICE Key kept(Key key) const { return key >= least ? key : 0; }

  // One thread writes the token at `uniform` of the total, or -1 if there is none.
  CUTE_DEVICE void draw(double uniform, int* token) const {
    if (total() == 0 && block_rank_in_cluster() == 0 && threadIdx.x == 0) *token = -1;
    Pick const thread = threads.pick(uniform * total());
    if (thread.index < 0) return;
    SerialPick own{thread.remainder};
    for_own_tokens<Threads>(row, vocabulary, [&](int each, Key key) { own.offer(each, weight_of(kept(key))); });
    *token = own.found.index;
  }

 private:
  CUTE_DEVICE double own_sum() const {
    double sum = 0;
    cluster_arrive();
    for_own_tokens<Threads>(row, vocabulary, [&](int, Key key) { sum += weight_of(kept(key)); });
    cluster_wait();
    return sum;
  }

  Row row;
  int vocabulary;
  Key least;
  ClusterAmounts<Threads> threads;
};

}  // namespace fa3
