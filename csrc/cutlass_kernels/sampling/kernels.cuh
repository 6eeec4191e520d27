// The kernels that renormalise, and that verify drafts. A cluster has one row, or one request's chain of rows.
#pragma once

#include "csrc/cutlass_kernels/sampling/threshold.cuh"

namespace fa3 {

template <class Config, class Params>
CUTE_DEVICE void filter_rows(Params const& params) {
  using Element = typename Config::Element;
  using Row = Probabilities<Element>;
  int const batch = cluster_id_in_grid().x, vocabulary = params.vocabulary;
  wait_for_previous_kernel();
  Row const row = Row::of(params.probs, batch);
  int64_t const top_k = integer_of(params.top_k, batch);
  float const top_p = float_of(params.top_p, batch);

  ThresholdSearch<Config::kThreads, Row> search(row, vocabulary);
  if (0 < top_k && top_k < vocabulary) search.keep_most_likely(top_k);
  if (top_p < 1.f) search.keep_share(fmaxf(top_p, 0.f));
  KeptWeights<Config::kThreads, Row> const weights(row, vocabulary, search.least);
  Element* const out = static_cast<Element*>(params.out) + int64_t(batch) * vocabulary;
  double const scale = weights.total() > 0 ? 1 / weights.total() : 0;
  for_own_tokens<Config::kThreads>(row, vocabulary, [&](int token, Key key) {
    if (token < vocabulary) out[token] = Element(float(weight_of(weights.kept(key)) * scale));
  });
}

// What the target has beyond the draft.
template <class Element>
struct Surplus {
  Probabilities<Element> target, draft;

  CUTE_DEVICE Key operator()(int token) const {
    return key_of(__uint_as_float(target(token)) - __uint_as_float(draft(token)));
  }
};

template <class Config, class Params>
CUTE_DEVICE void verify_chain(Params const& params) {
  using Row = Probabilities<typename Config::Element>;
  constexpr int threads = Config::kThreads;
  int const batch = cluster_id_in_grid().x, drafted = params.drafted, vocabulary = params.vocabulary;
  auto const* uniforms = static_cast<double const*>(params.uniforms) + int64_t(batch) * (drafted + 1);
  auto const* tokens = static_cast<int64_t const*>(params.draft_tokens) + int64_t(batch) * drafted;
  int* const out = static_cast<int*>(params.out) + int64_t(batch) * (drafted + 1);
  auto target = [&](int position) { return Row::of(params.probs, batch, position); };
  auto draft = [&](int position) { return Row::of(params.draft_probs, batch, position); };
  auto is_token = [&](int position) { return position < drafted && uint64_t(tokens[position]) < vocabulary; };
  auto passes = [&](int position) {
    if (!is_token(position)) return false;
    int const token = tokens[position];
    return uniforms[position] * weight_of(draft(position)(token)) < weight_of(target(position)(token));
  };
  wait_for_previous_kernel();

  int accepted = 0;
  for (int run = 32; run == 32; accepted += run)
    run = __clz(~__brev(__ballot_sync(kAllLanes, passes(accepted + lane_index()))));
  for (int position = threadIdx.x; block_rank_in_cluster() == 0 && position <= drafted; position += threads) {
    if (position != accepted) out[position] = position < accepted ? tokens[position] : -1;
  }
  if (is_token(accepted)) {
    KeptWeights<threads, Surplus<typename Config::Element>> const surplus({target(accepted), draft(accepted)},
                                                                          vocabulary, 0);
    if (surplus.total() > 0) return surplus.draw(uniforms[drafted], out + accepted);
  }
  KeptWeights<threads, Row>(target(accepted), vocabulary, 0).draw(uniforms[drafted], out + accepted);
}

}  // namespace fa3
