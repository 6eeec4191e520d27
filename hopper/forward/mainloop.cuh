// A consumer warpgroup: one stream of key blocks that runs on across tiles.
//
// A step issues this block's Q K^T and the previous block's P V, then turns the scores into weights while the other
// warpgroup has the tensor cores. Arithmetic runs at about half speed beside a wgmma, so the length of that chain is
// what limits the kernel.
#pragma once

#include "hopper/forward/epilogue.cuh"
#include "hopper/forward/gemms.cuh"
#include "hopper/forward/output.cuh"
#include "hopper/forward/weights.cuh"

namespace fa3 {

template <class Traits, class Params>
class Consumer {
 public:
  CUTE_DEVICE Consumer(Params const& params, typename Traits::Shared& shared, Seat seat)
      : shared(shared),
        turns{seat.group},
        score_gemm{shared, seat},
        value_gemm{shared, seat},
        output{shared.out[4 * seat.group + seat.warp]},
        epilogue{params, shared, seat} {}

  CUTE_DEVICE void run() {
    turns.start();
    if (!open_tile()) return;
    very_first_step();
    while (true) {
      output.start(block + 1);
      while (block > 0) run_steps();
      epilogue.prefetch(tile());
      WorkPosition const done_at = work_at;
      RowSoftmax done = softmax;
      work_at.advance();
      if (!open_tile()) return very_last_step(done_at, done);
      first_step_fitted<Traits::kNarrowKeys>(done);
      close_tile(done_at, done);
      score_gemm.release_queries_if_done(false, block == 0);
    }
  }

 private:
  using RowSoftmax = typename Traits::RowSoftmax;
  using WorkPosition = typename Traits::WorkRing::Position;
  using Scores = Accumulator<Traits::kKeys>;

  // The usual steps make a tight loop. The first unusual one leaves it, and is the last of the run.
  CUTE_DEVICE void run_steps() {
    Scores scores;
    Peaks peaks;
    CUTE_NO_UNROLL
    while (true) {
      --block;
      issue_both(scores, softmax);
      if (softmax.negative_limit) {  // before the wait, which hides the branch
        score_gemm.template finish<1>(scores);
        peaks = softmax.exact_peaks(scores);
      } else {
        score_gemm.template finish<1>(scores);
        peaks = softmax.quick_peaks(scores);
      }
      bool const releases_queries = !Traits::kAllQInRegisters && block == 0;
      if (any_lane(softmax.outgrown_by(peaks) || block >= plain_blocks || releases_queries || output.parks_at(block)))
        break;
      make_weights(scores, softmax);
      if (block == 0) return;
    }
    score_gemm.release_queries_if_done(false, block == 0);
    // Parking empties the accumulator, which is the chance to follow scores that have fallen far below an earlier peak.
    bool const parks = output.parks_at(block), sinks = parks && any_lane(softmax.left_behind(peaks));
    if (mask_if_needed(scores) || sinks) peaks = softmax.exact_peaks(scores);
    bool const moves = sinks || any_lane(softmax.outgrown_by(peaks));
    Rescale const rescale = moves ? softmax.move_top(scores, peaks, sinks) : Rescale{1.f, 1.f};
    make_weights(scores, softmax, rescale);
    if (moves) output.rescale(rescale);
    if (parks) output.park(block);
  }

  // A tile's first block, which overlaps the last P V of the tile before.
  template <int Keys>
  CUTE_DEVICE void first_step(RowSoftmax& done) {
    Accumulator<Keys> scores;
    score_gemm.open_queries();
    issue_both(scores, done);
    score_gemm.template finish<1>(scores);
    has_output = false;
    start_softmax(scores);
    make_weights(scores, done);
  }

  // This group's rows may see only the first keys of that block: takes the narrowest multiply that covers them.
  template <int Keys>
  CUTE_DEVICE void first_step_fitted(RowSoftmax& done) {
    if constexpr (Keys < Traits::kKeys) {
      int const last_row = tile().row + (turns.group + 1) * Traits::kGroupRows - 1;
      if (any_lane(mask().key_end(last_row) > block * Traits::kKeys + Keys)) {
        return first_step_fitted<cute::min(Keys + Traits::kGroupRows, Traits::kKeys)>(done);
      }
    }
    first_step<Keys>(done);
  }

  CUTE_DEVICE void very_first_step() {
    Scores scores;
    score_gemm.open_queries();
    score_gemm.wait_for_keys();
    score_gemm.issue(scores);
    score_gemm.template finish<0>(scores);
    start_softmax(scores);
    score_gemm.release_queries_if_done(false, block == 0);
    weights.begin(scores, softmax);
  }

  CUTE_DEVICE void very_last_step(WorkPosition at, RowSoftmax& done) {
    issue_values(done);
    finish_values(done);
    close_tile(at, done);
    epilogue.drain();
  }

  // `behind` is the softmax that the previous block belongs to.
  template <class BlockScores>
  CUTE_DEVICE void issue_both(BlockScores& scores, RowSoftmax& behind) {
    score_gemm.wait_for_keys();
    turns.take();
    score_gemm.issue(scores);
    issue_values(behind);
    turns.pass();
  }

  CUTE_DEVICE void issue_values(RowSoftmax& behind) {
    value_gemm.wait_for_values();
    weights.finish(behind, epilogue.params.cluster_size == 0);
    value_gemm.issue(weights.operand, output.values, has_output);
    has_output = true;
  }

  CUTE_DEVICE void finish_values(RowSoftmax& behind, Rescale rescale = {1.f, 1.f}) {
    value_gemm.finish(output.values);
    output.collect_sums(behind.sum, rescale);
  }

  template <class BlockScores>
  CUTE_DEVICE void make_weights(BlockScores const& scores, RowSoftmax& behind, Rescale rescale = {1.f, 1.f}) {
    finish_values(behind, rescale);
    weights.begin(scores, softmax);
  }

  template <class BlockScores>
  CUTE_DEVICE void start_softmax(BlockScores& scores) {
    score_gemm.release_queries_if_done(true, false);
    mask_if_needed(scores);
    softmax.start(scores, tile().scale.gain);
  }

  template <class BlockScores>
  CUTE_DEVICE bool mask_if_needed(BlockScores& scores) const {
    if (!any_lane(block >= plain_blocks)) return false;
    tile().scale.apply_sign(scores);
    mask().apply(scores, tile().row + epilogue.seat.row(), block);
    return true;
  }

  CUTE_DEVICE bool open_tile() {
    shared.work_ring.wait(work_at);
    block = warp_uniform(tile().blocks) - 1;
    plain_blocks = tile().scale.needs_sign() ? 0 : mask().whole_blocks(tile().row + epilogue.seat.row());
    return block >= 0;
  }

  CUTE_DEVICE void close_tile(WorkPosition at, RowSoftmax const& done) {
    output.gather();
    epilogue.store(shared.work[at.stage], output.values, done);
    __syncwarp();
    if (elect_one_sync()) shared.work_ring.empty[at.stage].arrive();
    __syncwarp();  // lets ptxas prove the main loop convergent, and keep its addresses in uniform registers
  }

  CUTE_DEVICE WorkTile const& tile() const { return shared.work[work_at.stage]; }
  CUTE_DEVICE typename Traits::KeyMask mask() const { return {tile().sequence}; }

  typename Traits::Shared& shared;
  Turns turns;
  ScoreGemm<Traits> score_gemm;
  ValueGemm<Traits> value_gemm;
  RunningOutput<Traits> output;
  Epilogue<Traits, Params> epilogue;
  RowSoftmax softmax;
  Weights<Traits> weights;
  WorkPosition work_at;
  int block;                // whose scores the softmax has; it counts down
  int plain_blocks;         // blocks before this one need neither mask nor sign
  bool has_output = false;  // false while the accumulator still holds the previous tile
};

}  // namespace fa3
