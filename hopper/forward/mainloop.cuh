// A consumer warpgroup: one stream of key blocks that runs on across tiles.
//
// A step issues this block's Q K^T and the previous block's P V, then turns the scores into weights while the other
// warpgroup has the tensor cores. Arithmetic runs at about half speed beside a wgmma, so the length of that chain is
// what limits the kernel.
#pragma once

#include "hopper/forward/epilogue.cuh"
#include "hopper/forward/gemms.cuh"
#include "hopper/forward/logits.cuh"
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
        logits{params, seat},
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
      if constexpr (Traits::kTransforms) {
        finish_scores<1>(scores);
        peaks = softmax.negative_limit ? softmax.exact_peaks(scores) : softmax.quick_peaks(scores);
      } else if (softmax.negative_limit) {  // before the wait, which hides the branch
        finish_scores<1>(scores);
        peaks = softmax.exact_peaks(scores);
      } else {
        finish_scores<1>(scores);
        peaks = softmax.quick_peaks(scores);
      }
      bool const releases_queries = !Traits::kAllQInRegisters && block == 0;
      if (any_lane(softmax.outgrown_by(peaks) || logits.needs_mask(block) || releases_queries ||
                   output.parks_at(block)))
        break;
      make_weights(scores, softmax);
      if (block == 0) return;
    }
    score_gemm.release_queries_if_done(false, block == 0);
    // Parking empties the accumulator, which is the chance to follow scores that have fallen far below an earlier peak.
    bool const parks = output.parks_at(block), sinks = parks && any_lane(softmax.left_behind(peaks));
    bool const masked = logits.mask_if_needed(scores, tile(), block);
    // A window masks a block in every tile. That only lowers the peaks, so if they fitted before they still do.
    bool const settled = Traits::kWindowed && !any_lane(logits.flips_signs(tile()) || !softmax.holds(peaks));
    if ((masked && !settled) || sinks) peaks = softmax.exact_peaks(scores);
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
    finish_scores<1>(scores);
    has_output = false;
    start_softmax(scores);
    make_weights(scores, done);
  }

  // This group's rows may see only the first keys of that block: takes the narrowest multiply that covers them.
  template <int Keys>
  CUTE_DEVICE void first_step_fitted(RowSoftmax& done) {
    if constexpr (Keys < Traits::kKeys) {
      static_assert(!Traits::kMasked, "the block is not known before it arrives");
      if (logits.reaches_past(Keys, tile(), block)) {
        return first_step_fitted<cute::min(Keys + Traits::kGroupRows, Traits::kKeys)>(done);
      }
    }
    first_step<Keys>(done);
  }

  CUTE_DEVICE void very_first_step() {
    Scores scores;
    score_gemm.open_queries();
    wait_for_keys();
    score_gemm.issue(scores);
    logits.fetch_mask(tile());
    finish_scores<0>(scores);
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
    wait_for_keys();
    turns.take();
    score_gemm.issue(scores);
    issue_values(behind);
    turns.pass();
    logits.fetch_mask(tile());
  }

  CUTE_DEVICE void wait_for_keys() {
    score_gemm.wait_for_keys();
    logits.open_block(shared.visits[score_gemm.k_at.stage]);
  }

  template <int IssuedSince, class BlockScores>
  CUTE_DEVICE void finish_scores(BlockScores& scores) {
    score_gemm.template finish<IssuedSince>(scores);
    logits.transform(scores, tile(), block);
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
    logits.mask_if_needed(scores, tile(), block);
    softmax.start(scores, tile().scale.gain);
  }

  CUTE_DEVICE bool open_tile() {
    shared.work_ring.wait(work_at);
    block = warp_uniform(tile().blocks) - 1;
    logits.open_tile(tile());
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

  typename Traits::Shared& shared;
  Turns turns;
  ScoreGemm<Traits> score_gemm;
  ValueGemm<Traits> value_gemm;
  Logits<Traits, Params> logits;
  RunningOutput<Traits> output;
  Epilogue<Traits, Params> epilogue;
  RowSoftmax softmax;
  Weights<Traits> weights;
  WorkPosition work_at;
  int block;                // whose scores the softmax has; it counts down
  bool has_output = false;  // false while the accumulator still holds the previous tile
};

}  // namespace fa3
