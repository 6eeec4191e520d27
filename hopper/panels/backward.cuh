// The backward pass for large heads: one launch for each gradient, with the front and the back of stream.cuh.
//
// A block of threads has 64 queries or 64 keys, whose panels are resident, and sums their whole gradient. That computes
// the scores three times, but no sum leaves the registers and the order of additions is fixed.
#pragma once

#include "hopper/backward/stores.cuh"
#include "hopper/backward/traits.cuh"
#include "hopper/dropout.cuh"
#include "hopper/panels/stream.cuh"
#include "hopper/results.cuh"
#include "hopper/user_mask.cuh"

namespace fa3 {

// The first replaces each row's delta by one from the weights, for precise gradients.
enum class PanelPass { kDelta, kDq, kDk, kDv };

template <class Config, class Params>
class PanelBackward {
 public:
  struct Traits : ScoreTraits<Config> {
    static constexpr bool kFp8 = false;
  };
  static constexpr PanelPass kPass = PanelPass(Config::kPass);
  static constexpr bool kOfKeys = kPass == PanelPass::kDk || kPass == PanelPass::kDv, kOfDv = kPass == PanelPass::kDv;
  static constexpr int kKeyPanels = Config::kHeadDim / 64, kValuePanels = Config::kValueDim / 64;
  static constexpr int kResidentPanels = kKeyPanels + (kOfDv ? 0 : kValuePanels);
  using Memory = PanelMemory<kAllPanels - kResidentPanels>;
  static_assert(sizeof(Memory) <= Config::kSharedBytes);

  CUTE_DEVICE PanelBackward(Params const& params, Memory& memory, SequenceTile const& tile, int head)
      : params(params),
        memory(memory),
        batch(warp_uniform(tile.batch)),
        first{warp_uniform(64 * tile.tile), head},
        mask(KeyMask::of(Sequence::of<Traits>(params, batch), params)) {}

  // What the back multiplies comes last in a step, so that the ring is not held up before it.
  CUTE_DEVICE void load() const {
    Step const own = kOfKeys ? Step{{}, first} : Step{first, {first.token, kv_head(first.head)}};
    Slot at = Memory::resident(0, 0);
    auto panels = [&](Step const& step, bool of_keys, bool of_values, bool resident) {
      TensorMap const& map = of_keys ? of_values ? params.v : params.k : of_values ? params.dout : params.q;
      RowPlace const place = of_keys ? step.key : step.query;
      Span const span = of_keys ? keys() : queries();
      CUTE_NO_UNROLL
      for (int column = 0; column < (of_values ? Config::kValueDim : Config::kHeadDim); column += 64) {
        auto load = [&](auto origin) {
          load_tile<Element, 64>(map, origin, memory.panels[at.index], memory.acquire(at), CacheHint::EVICT_NORMAL);
        };
        if (elect_one_sync()) {
          Config::kRagged ? load(RaggedOrigin{span.start + span.length, place.head,
                                              kRaggedExtent - span.length + place.token, column})
                          : load(TileOrigin{batch, place.head, place.token, column});
        }
        __syncwarp();
        at = resident ? Slot{at.index + 1} : Memory::ahead(at, 1);
      }
    };
    panels(own, kOfKeys, false, true);
    if (!kOfDv) panels(own, kOfKeys, true, true);
    at = {};
    for_each_step(
        [&](Step const& step) { panels(step, !kOfKeys, !kOfDv, false), panels(step, !kOfKeys, kOfDv, false); });
  }

  CUTE_DEVICE void run_front(int warp) const {
    Front<Memory> front{memory, 1};
    float deltas[2] = {};
    for (int nth = 0; nth < kResidentPanels; ++nth) memory.wait(Memory::resident(nth, 0));
    for_each_step([&](Step const& step) {
      auto place = [&](int row) { return RowPlace{step.query.token + 16 * warp + row, step.query.head}; };
      auto const& stats = stats_of(step.query);
      int const own[2] = {stats.place(16 * warp + fragment_row(0)), stats.place(16 * warp + fragment_row(1))};
      float const lse[2] = {stats.lse[own[0]], stats.lse[own[1]]},
                  delta[2] = {stats.delta[own[0]], stats.delta[own[1]]};
      bool const is_coarse = stats.is_coarse;
      BiasBlock<Traits, 64> bias;
      bias.load(params, batch, place, step.key.token);
      KeptWeights<64> kept;
      Accumulator<64> weights, factors;
      if constexpr (!kOfDv)
        front.template multiply<kValuePanels, 0>(factors, front.landed(kValuePanels), issuer(factors, kKeyPanels),
                                                 [] {});
      front.template multiply<kKeyPanels, kOfDv || kPass == PanelPass::kDelta ? 0 : kKeyPanels>(
          weights, front.landed(kKeyPanels), issuer(weights, 0), [&] {
            if constexpr (Config::kDropout) kept.draw(params, batch, place(0), step.key.token);
          });

      CUTE_UNROLL
      for (int i = 0; i < size(weights); ++i) {
        int const r = i % 2, c = i / 2;
        Sloped const exponent = exponent_of(weights(i), bias(r, c), lse[r], place(fragment_row(r)), step.key.token, c);
        weights(i) = exponent.value;
        float const dweight = kOfDv              ? float(!Config::kDropout || kept.has(r, c))
                              : Config::kDropout ? kept.undo(params, factors(i), r, c)
                                                 : factors(i);
        factors(i) = kOfDv || kPass == PanelPass::kDelta ? dweight : (dweight - delta[r]) * exponent.slope;
      }
      if (any_lane(step.is_partial || is_coarse)) {
        hide(weights, 0, place(fragment_row(0)), step.key.token),
            hide(weights, 1, place(fragment_row(1)), step.key.token);
        limit_to_zero(weights);
      }
      CUTE_UNROLL
      for (int i = 0; i < size(weights); ++i) {
        float const weight = exp2_approx(weights(i));
        // A hook's slope may be anything where its score is hidden.
        factors(i) = Traits::kHasScoreMod && weight == 0.f ? 0.f : weight * factors(i);
        deltas[i % 2] += factors(i);
      }
      if constexpr (kPass != PanelPass::kDelta) {
        Operand<4> words;
        pack_operand<Element>(words, factors);
        if (kOfDv) front.pass(kValuePanels);
        front.template write<kOfKeys>(words);
        FactorsReady::arrive(0), FactorsReady::arrive(1);
      }
    });
    if constexpr (kPass == PanelPass::kDelta)
      store_delta(16 * warp + fragment_row(0), deltas[0]), store_delta(16 * warp + fragment_row(1), deltas[1]);
  }

  CUTE_DEVICE void run_back(int group, int warp) const {
    constexpr int all_panels = kOfDv ? kValuePanels : kKeyPanels, panels = all_panels / 2;
    Back<Element, panels, Memory> back{memory, 1};
    Slot at = Memory::ahead(Memory::ahead({}, kKeyPanels + kValuePanels - all_panels), group * panels);
    bool keep = false;
    for_each_step([&](Step const&) {
      FactorsFree::arrive();
      FactorsReady::wait(group);
      back.multiply(at, keep);
      at = Memory::ahead(Memory::ahead(at, kKeyPanels), kValuePanels), keep = true;
    });
    CUTE_UNROLL
    for (int nth = 0; nth < panels; ++nth) {
      if (!keep) set_to_zero(back.sums[nth]);
      store_gradient<Element, false>(back.sums[nth], kOfDv ? params.out_scale : params.score_scale,
                                     kOfDv     ? params.dv
                                     : kOfKeys ? params.dk
                                               : params.dq,
                                     batch, first.head, kOfKeys ? keys() : queries(), first.token + 16 * warp,
                                     64 * (group * panels + nth));
    }
  }

 private:
  using Element = typename Config::Element;
  using KeyMask = Mask<Config, false, true, 64>;

  struct Step {
    RowPlace query, key;  // the first of each
    bool is_partial;
  };

  template <class Visit>
  CUTE_DEVICE void for_each_step(Visit visit) const {
    BlockRange const range = (kOfKeys ? KeyMask::transposed(mask.sequence, params) : mask)
                                 .template blocks<64>(first.token, first.token + 63);
    int const begin = warp_uniform(range.first_key), heads = kOfKeys ? params.group : 1;
    CUTE_NO_UNROLL
    for (int token = warp_uniform(queries().length > 0 ? begin + 64 * (range.blocks - 1) : -1); token >= begin;
         token -= 64) {
      CUTE_NO_UNROLL
      for (int nth = 0; nth < heads; ++nth) {
        RowPlace const query = kOfKeys ? RowPlace{token, first.head * heads + nth} : first,
                       last{query.token + 63, query.head};
        RowPlace const key = kOfKeys ? first : RowPlace{token, kv_head(first.head)};
        uint32_t const summary = Config::kMasked ? user_mask().summary(batch, query, last, key.token) : kSomeVisible;
        if (Config::kMasked && !any_lane(summary & kSomeVisible)) continue;
        visit(Step{query, key,
                   summary & kSomeHidden || last.token >= queries().length || key.token < mask.key_begin(last.token) ||
                       key.token + 64 > mask.key_end(query.token)});
      }
    }
  }

  // Queries are the rows, whichever side streams.
  CUTE_DEVICE auto issuer(Accumulator<64>& dots, int first_resident) const {
    return [&dots, first_resident, this](int nth, uint64_t streamed) {
      uint64_t const resident = memory.descriptor(Memory::resident(first_resident + nth, 0));
      issue_panel_dots<Element>(dots, kOfKeys ? streamed : resident, kOfKeys ? resident : streamed, nth == 0);
    };
  }

  CUTE_DEVICE Sloped exponent_of(float dot, float bias, float lse, RowPlace row, int key, int c) const {
    if (!Traits::kHasSlope) return {plain_exponent<Traits>(params, dot, bias, lse), 1.f};
    ScoreScale const scale = ScoreScale::of<Traits>(params.score_scale, params);
    Sloped const logit = transform_score<Traits, true>(params, dot * scale.factor, bias, batch, row,
                                                       key + threadIdx.x % 4 * 2, c / 2 * 8 + c % 2);
    return {fmaf(logit.value, scale.gain, -lse), logit.slope};
  }

  CUTE_DEVICE void hide(Accumulator<64>& exponents, int r, RowPlace row, int key) const {
    uint32_t const hidden = Config::kMasked ? ~user_mask().visible(batch, row, key) : 0;
    mask.apply(exponents, r, row.token, key, row.token < queries().length ? hidden : ~0u);
  }

  CUTE_DEVICE void store_delta(int row, float own) const {
    float delta = reduce_row(own, [](float a, float b) { return a + b; });
    RowPlace const place{first.token + row, first.head};
    if (place.token >= queries().length || threadIdx.x % 4 != 0) return;
    int64_t const index =
        &stored_lse(params, Config::kRagged, batch, queries().start, place) - static_cast<float*>(params.lse);
    if (params.dlse != nullptr) delta -= static_cast<float const*>(params.dlse)[index];
    stats_of(first).delta[stats_of(first).place(row)] = delta;
    if (params.delta != nullptr) static_cast<float*>(params.delta)[index] = delta;
  }

  CUTE_DEVICE auto& stats_of(RowPlace query) const {
    Scratch<Config, Params> const scratch{params};
    uint32_t const first_block =
        Config::kRagged ? first_unit(queries().start, batch, 64) : batch * params.sequence_blocks;
    return scratch.stats(scratch.block(query.head, first_block + query.token / 64));
  }

  CUTE_DEVICE auto user_mask() const { return UserMask<Traits, 64, Params>{params}; }
  CUTE_DEVICE int kv_head(int head) const { return head / params.group; }
  CUTE_DEVICE Span queries() const { return {mask.sequence.q_start, mask.sequence.queries}; }
  CUTE_DEVICE Span keys() const { return {mask.sequence.k_start, mask.sequence.keys}; }

  Params const& params;
  Memory& memory;
  int batch;
  RowPlace first;
  KeyMask mask;
};

// Under a causal mask a head's last queries and its first keys cost most, so they go first.
template <class Config, class Params>
CUTE_DEVICE void panel_backward(Params const& params) {
  using Kernel = PanelBackward<Config, Params>;
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& memory = *reinterpret_cast<typename Kernel::Memory*>(shared_bytes);
  memory.init(1);
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  wait_for_previous_kernel();
  if constexpr (Config::kRagged && Kernel::kOfDv) clear_outside_sequences<Config::kThreads>(params);
  uint32_t const tiles = gridDim.x / (Kernel::kOfKeys ? params.kv_heads : params.heads), nth = blockIdx.x % tiles;
  SequenceTile const tile =
      Kernel::kOfKeys ? find_tile<Config::kRagged, 64>(params.k_lengths, nth, params.key_tiles)
                      : find_tile<Config::kRagged, 64>(params.q_lengths, tiles - 1 - nth, params.sequence_blocks);
  if (!any_lane(tile.exists)) return;
  Kernel const kernel(params, memory, tile, blockIdx.x / tiles);
  int const warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    if (warp == 0) kernel.load();
  } else if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<kFrontRegisters>();
    kernel.run_front(warp % 4);
  } else if constexpr (Kernel::kPass != PanelPass::kDelta) {
    cutlass::arch::warpgroup_reg_alloc<kBackRegisters>();
    kernel.run_back(warp / 4 - 2, warp % 4);
  }
}

}  // namespace fa3
