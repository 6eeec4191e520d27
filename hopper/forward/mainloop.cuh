// A consumer warpgroup: one stream of key blocks that runs on across tiles.
//
// A step issues this block's Q K^T and the previous block's P V, then turns the scores into weights while the other
// warpgroup has the tensor cores. Arithmetic runs at about half speed beside a wgmma, so the length of that chain is
// what limits the kernel.
#pragma once

#include "hopper/forward/converter.cuh"
#include "hopper/forward/epilogue.cuh"
#include "hopper/forward/gemms.cuh"
#include "hopper/forward/int8_queries.cuh"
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
        int8_queries{params, shared, seat},
        logits{params, seat},
        output{shared.out[4 * seat.group + seat.warp]},
        epilogue{params, shared, seat} {}

  CUTE_DEVICE void run() {
    turns.start();
    if (!open_tile()) return;
    if constexpr (Traits::kRests) {
      // The very first block of all takes no turn.
      for (bool takes_turn = false; block >= 0; takes_turn = true) {
        if (has_rows()) {
          if (takes_turn) turns.take(), turns.pass();
          work();
        } else {
          rest(takes_turn);
        }
      }
    } else {
      work();
    }
  }

 private:
  using RowSoftmax = typename Traits::RowSoftmax;
  using WorkPosition = typename Traits::WorkRing::Position;
  using Scores = Accumulator<Traits::kKeys>;
  static constexpr int kHalfKeys = Traits::kKeys / 2;

  // From the open tile on, for as long as tiles have rows for this warpgroup.
  CUTE_DEVICE void work() {
    very_first_step();
    while (true) {
      output.start(block + 1);
      int const narrow_steps = Traits::kHalvesEdges && block > 0 && logits.starts_after(kHalfKeys, tile());
      while (block > narrow_steps) run_steps(narrow_steps);
      if (narrow_steps > 0) narrow_last_step();
      epilogue.prefetch(tile());
      WorkPosition const done_at = work_at;
      RowSoftmax done = softmax;
      work_at.advance();
      if (!open_tile() || !has_rows()) {
        // The output leaves through Q's buffer, where the next tile's queries must not land on it.
        if (Traits::kRests && Traits::kStagesOutputInQ && block >= 0) shared.q_ring[turns.group].wait(score_gemm.q_at);
        return very_last_step(done_at, done);
      }
      if (Traits::kQuantized) open_queries();  // one copy of its long code serves every width
      first_step_fitted<Traits::kNarrowKeys>(done);
      close_tile(done_at, done);
      score_gemm.release_queries_if_done(false, block == 0);
    }
  }

  // Passes on the open tile's turns and buffers, which it may widen. V trails K by a block.
  CUTE_DEVICE void rest(bool takes_turn) {
    Converter<Traits, 1, true> const converter{shared, score_gemm.seat.warp};
    // Only the warp that frees a stage may wait for it. Another could come so late that the stage has been filled
    // again, and would then wait for ever.
    bool const frees_stages = score_gemm.seat.warp == 0;
    auto pass_keys = [&] {
      if constexpr (Traits::kWidens) converter.convert_keys(score_gemm.k_at);
      if (!Traits::kWidens && frees_stages) score_gemm.wait_for_keys();
      score_gemm.release_keys();
    };
    shared.q_ring[turns.group].wait(score_gemm.q_at);
    score_gemm.release_queries_if_done(true, true);
    pass_keys();
    if (takes_turn) turns.take(), turns.pass();
    CUTE_NO_UNROLL
    for (; block >= 0; --block) {
      if (block > 0) pass_keys();
      if constexpr (Traits::kIdleConsumerWidens) converter.convert_values(value_gemm.at);
      if (!Traits::kIdleConsumerWidens && frees_stages) value_gemm.wait_for_values();
      value_gemm.release_values();
      if (block > 0) turns.take(), turns.pass();
    }
    release_tile(work_at);
    work_at.advance();
    open_tile();
  }

  CUTE_DEVICE bool has_rows() const {
    return !Traits::kRests || any_lane(rows_in<Traits>(tile(), epilogue.params) > turns.group * Traits::kGroupRows);
  }

  // The usual steps make a tight loop. The first unusual one leaves it, and is the last of the run.
  CUTE_DEVICE void run_steps(int last_block) {
    Scores scores;
    Peaks peaks;
    CUTE_NO_UNROLL
    while (true) {
      --block;
      issue_both<Part::kLowerHalf>(scores, softmax);
      if constexpr (RowSoftmax::kInUnits) {
        if (Traits::kSkipsPeaks && !any_lane(!int8_queries.fits_up_to(key_length, softmax))) {
          score_gemm.template finish<1>(scores);
          peaks = {minus_infinity(), minus_infinity()};
        } else {
          score_gemm.template finish<1>(scores);
          peaks = softmax.integer_peaks(scores);
        }
        if constexpr (!Traits::kSeeded) to_floats(scores), fence_registers(scores);  // while P V still runs
      } else if constexpr (Traits::kTracksMaxima) {
        finish_scores<1>(scores);
        peaks = softmax.exact_peaks(scores);
      } else if constexpr (Traits::kTransforms) {
        finish_scores<1>(scores);
        peaks = softmax.negative_limit ? softmax.exact_peaks(scores) : softmax.quick_peaks(scores);
      } else if (softmax.negative_limit) {  // before the wait, which hides the branch
        finish_scores<1>(scores);
        peaks = softmax.exact_peaks(scores);
      } else {
        finish_scores<1>(scores);
        peaks = softmax.quick_peaks(scores);
      }
      bool const releases_queries = !Traits::kFreesQEarly && block == 0;
      if (any_lane(softmax.outgrown_by(peaks) || logits.needs_mask(block) || releases_queries || softmax.is_coarse() ||
                   output.parks_at(block)))
        break;
      if (Traits::kTracksMaxima) softmax.note(peaks);
      weights.prepare(scores, softmax, epilogue.params.cluster_size == 0);
      make_weights<0, Traits::kEarlyKeys>(scores, softmax);
      if (block == last_block) return;
    }
    if (softmax.unseed_if_coarse(scores)) peaks = softmax.exact_peaks(scores);
    score_gemm.release_queries_if_done(false, block == 0);
    // Parking empties the accumulator, which is the chance to follow scores that have fallen far below an earlier peak.
    bool const parks = output.parks_at(block), lowers = parks && any_lane(softmax.left_behind(peaks));
    bool const masked = logits.mask_if_needed(scores, tile(), block);
    // A window masks a block in every tile. That only lowers the peaks, so if they fitted before they still do.
    bool const settled = Traits::kWindowed && !Traits::kTracksMaxima &&
                         !any_lane(tile().scale.template needs_sign<Traits>() || !softmax.holds(peaks));
    if ((masked && !settled) || lowers) peaks = softmax.exact_peaks(scores);
    end_unusual_step(scores, peaks, lowers);
    if (parks) output.park(block);
  }

  // The second warpgroup's window starts later than the first's, so it may see only the end of a tile's last block.
  CUTE_DEVICE void narrow_last_step() {
    if constexpr (Traits::kHalvesEdges) {
      Accumulator<kHalfKeys> scores;
      block = 0;
      issue_both<Part::kWhole, kHalfKeys>(scores, softmax);
      finish_scores<1, kHalfKeys>(scores);
      score_gemm.release_queries_if_done(false, true);
      logits.template mask_if_needed<kHalfKeys>(scores, tile(), block);
      end_unusual_step<kHalfKeys>(scores, softmax.exact_peaks(scores), false);
    }
  }

  template <int FirstKey = 0, class BlockScores>
  CUTE_DEVICE void end_unusual_step(BlockScores& scores, Peaks peaks, bool lowers) {
    if (Traits::kTracksMaxima) softmax.note(peaks);
    bool const moves = lowers || any_lane(softmax.outgrown_by(peaks));
    Rescale const rescale = moves ? softmax.move_top(scores, peaks, lowers) : Rescale{1.f, 1.f};
    make_weights<FirstKey>(scores, softmax, rescale);
    if (moves) output.rescale(rescale);
  }

  // A tile's first block, which overlaps the last P V of the tile before.
  template <int Keys>
  CUTE_DEVICE void first_step(RowSoftmax& done) {
    Accumulator<Keys> scores;
    if (!Traits::kQuantized) open_queries();
    issue_both<Part::kUpperHalf>(scores, done);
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
    if (Traits::kRests) has_output = false, weighted = Part::kWhole;
    open_queries();
    wait_for_keys();
    logits.template fetch_bias<0, Scores>(tile(), block);
    score_gemm.issue(scores);
    logits.fetch_mask(tile());
    logits.template draw_dropout<0, Scores>(weights.kept, tile(), block);
    finish_scores<0>(scores);
    start_softmax(scores);
    score_gemm.release_queries_if_done(false, block == 0);
    weights.begin(scores, softmax);
  }

  CUTE_DEVICE void very_last_step(WorkPosition at, RowSoftmax& done) {
    issue_values<Part::kWhole>(done);
    finish_values(done);
    close_tile(at, done);
    epilogue.drain();
  }

  // `behind` is the softmax that the previous block belongs to.
  template <Part Likely, int FirstKey = 0, class BlockScores>
  CUTE_DEVICE void issue_both(BlockScores& scores, RowSoftmax& behind) {
    wait_for_keys();
    logits.template fetch_bias<FirstKey, BlockScores>(tile(), block);
    turns.take();
    score_gemm.template issue<FirstKey>(scores);
    issue_values<Likely>(behind);
    turns.pass();
    logits.fetch_mask(tile());
    logits.template draw_dropout<FirstKey, BlockScores>(weights.kept, tile(), block);
  }

  CUTE_DEVICE void wait_for_keys() {
    score_gemm.wait_for_keys();
    logits.open_block(shared.visits[score_gemm.k_at.stage]);
    if constexpr (Traits::kQuantized) {
      KeySizes const keys = shared.key_sizes[score_gemm.k_at.stage];
      key_length = keys.length * keys.unit;
      // A unit of zero would turn a masked score into NaN.
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) softmax.set_unit(r, fmaf(int8_queries.row_units[r], keys.unit, 0x1p-100f));
    }
  }

  CUTE_DEVICE void open_queries() {
    score_gemm.open_queries();
    if constexpr (Traits::kQuantized) int8_queries.round(tile(), score_gemm.q);
  }

  template <class BlockScores>
  static CUTE_DEVICE void to_floats(BlockScores& scores) {
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) scores.data()[i] = from_integer(scores.data()[i]);
  }

  template <int IssuedSince, int FirstKey = 0, class BlockScores>
  CUTE_DEVICE void finish_scores(BlockScores& scores) {
    score_gemm.template finish<IssuedSince>(scores);
    if constexpr (Traits::kQuantized && !Traits::kSeeded) to_floats(scores);
    softmax.unseed_if_coarse(scores);
    logits.template transform<FirstKey>(scores, tile(), block, softmax.unit);
  }

  // Weights outside their part are zero, so the whole multiply is always right. Only a `Likely` half is worth a branch.
  template <Part Likely>
  CUTE_DEVICE void issue_values(RowSoftmax& behind) {
    value_gemm.wait_for_values();
    weights.finish(behind, epilogue.params.cluster_size == 0);
    if (Traits::kHalvesEdges && Likely != Part::kWhole && any_lane(weighted == Likely)) {
      value_gemm.template issue<Likely>(weights.operand, output.values, has_output);
    } else {
      value_gemm.template issue<Part::kWhole>(weights.operand, output.values, has_output);
    }
    has_output = true;
  }

  CUTE_DEVICE void finish_values(RowSoftmax& behind, Rescale rescale = {1.f, 1.f}) {
    value_gemm.finish(output.values);
    output.collect_sums(behind.sum, rescale);
  }

  template <int FirstKey = 0, int PreparedKeys = 0, class BlockScores>
  CUTE_DEVICE void make_weights(BlockScores const& scores, RowSoftmax& behind, Rescale rescale = {1.f, 1.f}) {
    finish_values(behind, rescale);
    weights.template begin<FirstKey, PreparedKeys>(scores, softmax);
    bool const narrow = 4 * kColumnsPerThread<BlockScores> <= kHalfKeys;
    weighted = FirstKey > 0 ? Part::kUpperHalf : narrow ? Part::kLowerHalf : Part::kWhole;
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
    release_tile(at);
  }

  CUTE_DEVICE void release_tile(WorkPosition at) {
    __syncwarp();
    if (elect_one_sync()) shared.work_ring.empty[at.stage].arrive();
    __syncwarp();  // lets ptxas prove the main loop convergent, and keep its addresses in uniform registers
  }

  CUTE_DEVICE WorkTile const& tile() const { return shared.work[work_at.stage]; }

  typename Traits::Shared& shared;
  Turns turns;
  ScoreGemm<Traits> score_gemm;
  ValueGemm<Traits> value_gemm;
  Int8Queries<Traits, Params> int8_queries;
  Logits<Traits, Params> logits;
  RunningOutput<Traits> output;
  Epilogue<Traits, Params> epilogue;
  RowSoftmax softmax;
  Weights<Traits> weights;
  WorkPosition work_at;
  int block;                     // whose scores the softmax has; it counts down
  float key_length;              // that none of its keys exceeds, if they are INT8
  Part weighted = Part::kWhole;  // of the block whose weights are next to be multiplied
  bool has_output = false;       // false while the accumulator still holds the previous tile
};

}  // namespace fa3
