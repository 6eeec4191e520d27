// The whole backward pass for many short sequences, in one kernel. It is bound by memory.
//
// A warp first sums dQ for its own rows, and then dK and dV for its own keys. That computes each score twice, but no
// sum leaves a warp, so there are no float32 sums in memory and the order of additions is fixed.
#pragma once

#include "csrc/cutlass_kernels/tma.cuh"  // the shared parameters hold tensor maps
#include "hopper/backward/stores.cuh"
#include "hopper/results.cuh"
#include "hopper/short/rows_io.cuh"
#include "hopper/warp/attention.cuh"

namespace fa3 {

template <class Traits, class Params>
class ShortBackward {
 public:
  struct RowTerms {
    float lse, delta;  // the LSE is in base 2, and infinite where there is no query or no key
  };

  struct Shared {
    struct {
      typename Traits::KTile q, k;
      typename Traits::VTile dout, v;
      typename Traits::WideTile out;  // and then each gradient
    } warps[Traits::kWarps];
    RowTerms terms[Traits::kWarps][16];
  };
  static_assert(sizeof(Shared) == Traits::kSharedBytes);

  CUTE_DEVICE ShortBackward(Params const& params, WorkTile const& stream, Crew crew, Shared& shared)
      : params(params), stream(stream), crew(crew), shared(shared) {}

  CUTE_DEVICE void run() {
    for (int first_row = 0; first_row < rows(); first_row += crew.span()) sum_for_rows(first_row);
    int const last_rows = held_row;
    for (int first_key = 0; first_key < keys(); first_key += crew.span()) sum_for_keys(first_key, last_rows);
  }

 private:
  using Element = typename Traits::Element;
  using Gemms = WarpGemms<Traits>;
  using Block = typename Gemms::Scores;
  using Queries = Operand<Traits::kHeadDim / 16>;
  using Douts = Operand<Traits::kValueDim / 16>;

  // Of a block of 16 rows and 16 keys. The score gradients lack the softmax scale, which dQ and dK get at the end.
  struct Factors {
    Operand<1> weights, gradients;
  };

  CUTE_DEVICE void sum_for_rows(int first_row) {
    WorkTile const tile = tile_at(first_row + 16 * crew.member);
    Accumulator<Traits::kHeadDim> dq;
    set_to_zero(dq);
    int first_key = 0;
    do {
      hold(first_row, first_key);
      Queries queries = load_operand<Traits::kHeadDim>(own().q);
      Douts douts = load_operand<Traits::kValueDim>(own().dout);
      for_each_seen_block<Traits>(params, tile, crew, first_key, [&](int key, int warp) {
        Factors factors = differentiate(tile, own_warp(), queries, douts, key, warp);
        Gemms::add_values(dq, factors.gradients, shared.warps[warp].k);
      });
    } while (Traits::kRagged && (first_key += crew.span()) < keys());
    store(dq, params.score_scale, query_rows<Traits>(params, tile, params.dq.rows), params.dq);
  }

  CUTE_DEVICE void sum_for_keys(int first_key, int last_rows) {
    int const key = first_key + 16 * crew.member;
    Accumulator<Traits::kHeadDim> dk;
    Accumulator<Traits::kValueDim> dv;
    set_to_zero(dk), set_to_zero(dv);
    // The last rows go first, since the crew still holds them.
    for (int first_row = last_rows; first_row >= 0; first_row -= crew.span()) {
      hold(first_row, first_key);
      int const end = key < keys() ? ::min(first_row + crew.span(), rows()) : 0;
      CUTE_NO_UNROLL
      for (int row = first_row, warp = crew.first_warp; row < end; row += 16, ++warp) {
        WorkTile const tile = tile_at(row);
        auto const mask = mask_of<Traits>(tile, params);
        if (mask.key_end(place(tile, 15).token) <= key || key + 16 <= mask.key_begin(place(tile, 0).token)) continue;
        auto& theirs = shared.warps[warp];
        Queries queries = load_operand<Traits::kHeadDim>(theirs.q);
        Douts douts = load_operand<Traits::kValueDim>(theirs.dout);
        Factors factors = differentiate(tile, warp, queries, douts, key, own_warp());
        transpose(factors.weights), transpose(factors.gradients);
        Gemms::add_values(dv, factors.weights, theirs.dout);
        Gemms::add_values(dk, factors.gradients, theirs.q);
      }
    }
    store(dv, 1.f, key_rows(stream, key, params.dv.rows), params.dv);
    store(dk, params.score_scale, key_rows(stream, key, params.dk.rows), params.dk);
  }

  // Has the crew's memory hold these rows and keys. Usually it does already, as there are no others.
  CUTE_DEVICE void hold(int first_row, int first_key) {
    bool const new_rows = first_row != held_row, new_keys = first_key != held_key;
    if (!new_rows && !new_keys) return;
    if (held_row >= 0) crew.meet();
    held_row = first_row, held_key = first_key;
    WorkTile const tile = tile_at(first_row + 16 * crew.member);
    int const key = first_key + 16 * crew.member, units = params.dq.channels / 8, value_units = params.dv.channels / 8;
    bool const loads_rows = new_rows && tile.row < rows();
    if (loads_rows) {
      load_rows<Traits::kValueDim>(own().out, query_rows<Traits>(params, tile, params.out_rows), value_units);
      load_rows<Traits::kValueDim>(own().dout, query_rows<Traits>(params, tile, params.dout_rows), value_units);
      load_rows<Traits::kHeadDim>(own().q, query_rows<Traits>(params, tile, params.q_rows), units);
    }
    if (new_keys && key < keys()) {
      load_rows<Traits::kHeadDim>(own().k, key_rows(tile, key, params.k_rows), units);
      load_rows<Traits::kValueDim>(own().v, key_rows(tile, key, params.v_rows), value_units);
    }
    loads_rows ? wait_and_find_terms(tile) : wait_for_rows();
    crew.meet();
  }

  // A row's delta is the dot product of its output and that one's gradient, and so on the diagonal of a block.
  CUTE_DEVICE void wait_and_find_terms(WorkTile const& tile) const {
    int const lane = lane_index(), row = fragment_row(lane % 2);
    RowPlace const at = place(tile, row);
    bool const present = at.token < tile.sequence.queries;
    float const* stored = &stored_lse(params, Traits::kRagged, tile.batch, tile.sequence.q_start, at);
    int64_t const index = stored - static_cast<float const*>(params.lse);
    float const lse = present ? *stored : minus_infinity();
    float const dlse = present && params.dlse != nullptr ? static_cast<float const*>(params.dlse)[index] : 0.f;
    wait_for_rows();
    __syncwarp();
    Block dots;
    Douts douts = load_operand<Traits::kValueDim>(own().dout);
    Gemms::scores_of(dots, douts, own().out);
    auto diagonal = [&](int r) {
      return __shfl_sync(kAllLanes, lane / 4 % 2 ? dots(r, 2 * r + 1) : dots(r, 2 * r), lane / 8, 4);
    };
    float const upper = diagonal(0), lower = diagonal(1);
    bool const empty = lse == minus_infinity();
    RowTerms const terms{empty ? -lse : lse / kLn2, empty ? 0.f : (lane % 2 ? lower : upper) - dlse};
    if (lane % 4 >= 2) return;
    shared.terms[own_warp()][row] = terms;
    if (present && params.delta != nullptr) static_cast<float*>(params.delta)[index] = terms.delta;
  }

  CUTE_DEVICE Factors differentiate(WorkTile const& tile, int row_warp, Queries& queries, Douts& douts, int key,
                                    int key_warp) const {
    BiasBlock<Traits, 16> bias;
    bias.load(params, tile.batch, [&](int row) { return place(tile, row); }, key);
    Block scores, gradients;
    Gemms::scores_of(scores, queries, shared.warps[key_warp].k);
    Gemms::scores_of(gradients, douts, shared.warps[key_warp].v);
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      RowTerms const terms = shared.terms[row_warp][fragment_row(r)];
      CUTE_UNROLL
      for (int c = 0; c < 4; ++c) {
        gradients(r, c) -= terms.delta;
        if constexpr (Traits::kTransforms) {
          Sloped const logit = transform_score<Traits, true>(params, scores(r, c) * tile.scale.factor, bias(r, c),
                                                             tile.batch, place(tile, fragment_row(r)),
                                                             key + lane_index() % 4 * 2, c / 2 * 8 + c % 2);
          scores(r, c) = fmaf(logit.value, tile.scale.gain, -terms.lse);
          gradients(r, c) *= logit.slope;
        } else {
          scores(r, c) = fmaf(scores(r, c), params.score_gain, -terms.lse);
        }
      }
    }
    // A hook may give anything for a row that is no query.
    if (Traits::kMasked || Traits::kHasScoreMod || !sees_all<Traits>(tile, params, key)) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        RowPlace const row = place(tile, fragment_row(r));
        uint32_t const hidden = hidden_by_user<Traits>(params, tile.batch, row, key);
        mask_of<Traits>(tile, params)
            .apply(scores, r, row.token, key, row.token < tile.sequence.queries ? hidden : ~0u);
      }
    }
    limit_to_zero(scores);
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) {
      float const weight = scores.data()[i] = exp2_approx(scores.data()[i]);
      // A hook's slope may be anything where its score is hidden.
      gradients.data()[i] = Traits::kHasScoreMod && weight == 0.f ? 0.f : weight * gradients.data()[i];
    }
    Factors factors;
    pack_operand<Element>(factors.weights, scores), pack_operand<Element>(factors.gradients, gradients);
    return factors;
  }

  static CUTE_DEVICE void transpose(Operand<1>& words) {
    uint32_t const lower_left = words(1);
    words(0) = transposed(words(0)), words(1) = transposed(words(2));
    words(2) = transposed(lower_left), words(3) = transposed(words(3));
  }

  template <class Values, class Locate, class Gradient>
  CUTE_DEVICE void store(Values const& values, float scale, Locate locate, Gradient const& to) const {
    store_rows<Element>(values, {scale, scale}, own().out, locate, to.channels / 8);
  }

  CUTE_DEVICE WorkTile tile_at(int row) const {
    WorkTile tile = stream;
    tile.row = row;
    return tile;
  }

  CUTE_DEVICE RowPlace place(WorkTile const& tile, int row) const { return place_in<Traits>(tile, params, row); }
  CUTE_DEVICE int rows() const { return stream.sequence.queries * params.packing.heads; }
  CUTE_DEVICE int keys() const { return stream.sequence.keys; }
  CUTE_DEVICE int own_warp() const { return crew.first_warp + crew.member; }
  CUTE_DEVICE auto& own() const { return shared.warps[own_warp()]; }

  Params const& params;
  WorkTile const& stream;
  Crew crew;
  Shared& shared;
  int held_row = -1, held_key = -1;
};

template <class Config, class Params>
CUTE_DEVICE void short_backward(Params const& params) {
  using Traits = ShortTraits<Config>;
  using Kernel = ShortBackward<Traits, Params>;
  extern __shared__ __align__(1024) char shared_bytes[];
  wait_for_previous_kernel();
  for_each_stream<Traits>(params, params.kv_heads, 1, [&](WorkTile const& stream, Crew crew) {
    Kernel(params, stream, crew, *reinterpret_cast<typename Kernel::Shared*>(shared_bytes)).run();
  });
  if constexpr (Traits::kRagged) clear_outside_sequences<Traits::kThreads>(params);
}

}  // namespace fa3
