// The forward kernel for large heads and for sparse calls. It is persistent, and has a publisher, three loaders, and
// the front and the back of stream.cuh.
#pragma once

#include "hopper/forward/logits.cuh"
#include "hopper/forward/publisher.cuh"
#include "hopper/forward/weights.cuh"
#include "hopper/panels/loader.cuh"
#include "hopper/panels/schedule.cuh"
#include "hopper/panels/widener.cuh"
#include "hopper/split/parts.cuh"

namespace fa3 {

// Its row factors are what the sums so far are multiplied by, and after a tile's last block what the whole ones are.
template <class Traits, class Params>
class ForwardFront {
 public:
  CUTE_DEVICE ForwardFront(Params const& params, typename Traits::Shared& shared, int warp)
      : params(params), shared(shared), front{shared, params.cluster_size}, seat{0, warp}, logits{params, seat} {}

  CUTE_DEVICE void run() {
    for_each_tile<Traits, true, true>(shared, [&](WorkTile const& tile) {
      open_queries();
      logits.open_tile(tile);
      softmax.start_empty(tile.scale.gain);
      softmax.highest = {minus_infinity(), minus_infinity()};
      landed = front.landed(Traits::kKeyPanels);
      bool is_first = true;
      CUTE_NO_UNROLL
      for (int block = warp_uniform(tile.blocks) - 1; block >= 0; --block, is_first = false) {
        step(tile, block, is_first);
      }
      if (kLatePanels > 0) FactorsReady::arrive(1);
      tile_phase ^= 1;
    });
  }

 private:
  using Element = typename Traits::Element;
  using Memory = typename Traits::Memory;
  using Scores = Accumulator<Traits::kKeys>;
  static constexpr int kPassedPanels = Traits::kBlockPanels - Traits::kKeyPanels;

  // The back's second half starts on a block only after so many of the next one's panels. It then keeps the tensor
  // cores busy during the softmax. With both halves late, the ring would run dry. Nor can it be late if the front waits
  // for it to widen those panels.
  static constexpr int kLatePanels = Traits::kWidens && !Traits::kSharesV ? 0 : 2 * Traits::kKeyPanels / 3;

  CUTE_DEVICE void open_queries() {
    int const lane = lane_index();
    CUTE_UNROLL
    for (int step = 0; step < 4 * Traits::kHeldPanels; ++step) {
      Slot const slot = Memory::ahead(front.at, step / 4);
      if (step % 4 == 0) shared.wait(slot);
      SM75_U32x4_LDSM_N::copy(shared.panels[slot.index].at(seat.row() + lane % 16, step % 4 * 2 + lane / 16),
                              q(0, step), q(1, step), q(2, step), q(3, step));
    }
    QueriesHeld::wait();
    CUTE_UNROLL
    for (int nth = 0; nth < Traits::kHeldPanels; ++nth)
      shared.release(Memory::ahead(front.at, nth), params.cluster_size);
    front.at = Memory::ahead(front.at, Traits::kHeldPanels);
    CUTE_UNROLL
    for (int nth = 0; nth < Traits::kResidentPanels; ++nth) shared.wait(Memory::resident(nth, tile_phase));
    tma_store_fence();
  }

  CUTE_DEVICE void step(WorkTile const& tile, int block, bool is_first) {
    Scores scores;
    if constexpr (Traits::kWidens) widener.finish_keys(front.at);
    multiply_scores(scores, tile, block, is_first);
    CUTE_UNROLL
    for (int nth = 0; nth < Traits::kResidentPanels && block == 0; ++nth)
      shared.release(Memory::resident(nth, 0), params.cluster_size);
    logits.transform(scores, tile, block);
    logits.mask_if_needed(scores, tile, block);
    if constexpr (Traits::kSparse) hide_padding(scores);
    Rescale const rescale = follow_maximum(scores);
    weights.begin(scores, softmax);
    bool const answer = front.ask(Traits::kBlockPanels);
    float2 const scales = block == 0 ? float2{finish_row(tile, 0), finish_row(tile, 1)} : float2{};
    if (kPassedPanels > 0) front.pass(kPassedPanels, landed = front.collect(answer));
    front.write(weights.operand, {rescale.factor[0], rescale.factor[1], scales.x, scales.y});
    FactorsReady::arrive(0);
    if (kLatePanels == 0) FactorsReady::arrive(1);
    landed = kPassedPanels > 0 ? landed >> kPassedPanels : front.collect(answer);
  }

  CUTE_DEVICE Rescale follow_maximum(Scores& scores) {
    bool const needs_exact = Traits::kTracksMaxima || softmax.negative_limit;
    if (!any_lane(needs_exact | !softmax.holds(softmax.quick_peaks(scores)))) return {1.f, 1.f};
    Peaks const peaks = softmax.exact_peaks(scores);
    if (Traits::kTracksMaxima) softmax.note(peaks);
    return any_lane(softmax.outgrown_by(peaks)) ? softmax.move_top(scores, peaks, false) : Rescale{1.f, 1.f};
  }

  CUTE_DEVICE void multiply_scores(Scores& scores, WorkTile const& tile, int block, bool is_first) {
    if constexpr (Traits::kMasked) shared.wait(front.at), logits.open_block(shared.visits[front.at.index]);
    logits.template fetch_bias<0, Scores>(tile, block);
    CUTE_UNROLL
    for (int half = 0; Traits::kSparse && half < 2; ++half) {
      slots[half] = listed_slot(params, tile, key_of<Traits>(tile, block) + 32 * half + lane_index());
    }
    auto issue = [&](int nth, uint64_t keys) {
      nth < Traits::kHeldPanels
          ? issue_panel_dots<Element>(scores, &q(0, 4 * nth), keys, nth == 0)
          : issue_panel_dots<Element>(scores, shared.descriptor(Memory::resident(nth - Traits::kHeldPanels, 0)), keys,
                                      false);
      if (nth + 1 == kLatePanels && !is_first) FactorsReady::arrive(1);
    };
    front.template multiply<Traits::kKeyPanels, Traits::kSharesV ? Traits::kValuePanels : 0>(
        scores, Traits::kWidens ? kAllLanes : landed, issue, [&] {
          logits.fetch_mask(tile);
          logits.template draw_dropout<0, Scores>(weights.kept, tile, block);
        });
  }

  CUTE_DEVICE void hide_padding(Scores& scores) const {
    if (!any_lane((slots[0] | slots[1]) < 0)) return;
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t const hidden = __ballot_sync(kAllLanes, slots[half] < 0) >> lane_index() % 4 * 2;
      CUTE_UNROLL
      for (int c = 0; c < 8; ++c) {
        if (hidden >> (c / 2 * 8 + c % 2) & 1) scores(0, 8 * half + c) = scores(1, 8 * half + c) = minus_infinity();
      }
    }
  }

  // Stores all but its sums, and returns their factor.
  CUTE_DEVICE float finish_row(WorkTile const& tile, int r) const {
    int const row = seat.row() + fragment_row(r), rows = rows_in<Traits>(tile, params);
    RowWeight const weight = softmax.weight(r, softmax.row_total(r));
    float const scale = tile.out_scale * softmax.kUnit,
                largest = Traits::kTracksMaxima ? softmax.largest_score(r) : 0.f;
    bool const stores = row < rows && lane_index() % 4 == 0;
    if (Traits::kSplit && any_lane(tile.split.parts > 1)) {
      if (stores && row == 0) workspace_of(params).describe(tile, rows);
      if (stores) workspace_of(params).weight(tile.split.slot(), row) = weight;
      return scale;
    }
    RowPlace const place = place_in<Traits>(tile, params, row);
    RowFinish const end(params, weight, place.head);
    if (stores && params.lse != nullptr) {
      float& lse = stored_lse(params, Traits::kRagged, tile.batch, tile.sequence.q_start, place) = end.lse;
      if (Traits::kTracksMaxima) maximum_beside(params, lse) = largest;
    }
    return scale * end.scale;
  }

  Params const& params;
  typename Traits::Shared& shared;
  Front<Memory, Traits::kGathered && !Traits::kWidens> front;
  Widener<Traits> widener{shared};
  Seat seat;
  Logits<Traits, Params> logits;
  typename Traits::RowSoftmax softmax;
  Weights<Traits> weights;
  Operand<4 * Traits::kHeldPanels> q;
  int slots[2];  // of a sparse block: lane n has keys n and n + 32
  uint32_t tile_phase = 0;
  uint32_t landed;  // a bit for each of the next block's panels, as far as is known
};

template <class Traits, class Params>
class ForwardBack {
 public:
  CUTE_DEVICE ForwardBack(Params const& params, typename Traits::Shared& shared, int group)
      : params(params), shared(shared), back{shared, params.cluster_size}, group(group) {}

  CUTE_DEVICE void run() {
    constexpr int first_value_panel = Traits::kSharesV ? 0 : Traits::kKeyPanels;
    Slot at;  // of a block's first panel
    Widener<Traits> widener{shared};
    FactorsFree::arrive();
    for_each_tile<Traits, true, true>(shared, [&](WorkTile const& tile) {
      at = Memory::ahead(at, Traits::kHeldPanels);
      bool keep = false;
      if constexpr (Traits::kWidens) widener.begin_keys(at, group, true);
      CUTE_NO_UNROLL
      for (int left = warp_uniform(tile.blocks);; FactorsFree::arrive()) {
        Slot const values = Memory::ahead(at, first_value_panel + group * kPanels);
        at = Memory::ahead(at, Traits::kBlockPanels);
        if constexpr (Traits::kWidens && Traits::kSharesV) {
          if (left > 1) widener.begin_keys(at, group);
        } else if constexpr (Traits::kWidens) {
          widener.widen_values(values, kPanels);
        }
        FactorsReady::wait(group);
        float4 const& factors = back.row_factors();
        if (keep && any_lane(factors.x != 1.f || factors.y != 1.f)) scale(factors.x, factors.y);
        back.multiply(values, keep);
        keep = true;
        if (--left == 0) break;
        if constexpr (Traits::kWidens && !Traits::kSharesV) widener.begin_keys(at, group);
      }
      float4 const factors = back.row_factors();
      FactorsFree::arrive();
      store(tile, 0, factors.z), store(tile, 1, factors.w);
    });
  }

 private:
  using Memory = typename Traits::Memory;
  static constexpr int kPanels = Traits::kValuePanels / 2;

  CUTE_DEVICE void scale(float upper, float lower) {
    CUTE_UNROLL
    for (int i = 0; i < 32 * kPanels; ++i) back.sums[i / 32](i % 32) *= i % 2 ? lower : upper;
  }

  // Neighbours swap words, to write whole sectors.
  CUTE_DEVICE void store(WorkTile const& tile, int r, float factor) const {
    int const lane = lane_index(), row = threadIdx.x / 32 % 4 * 16 + fragment_row(r), first = 64 * kPanels * group;
    bool const present = row < rows_in<Traits>(tile, params);
    auto pair = [&](int nth) {
      return float2{back.sums[nth / 8](r, nth % 8 * 2) * factor, back.sums[nth / 8](r, nth % 8 * 2 + 1) * factor};
    };
    if (Traits::kSplit && any_lane(tile.split.parts > 1)) {
      float4* const to = workspace_of(params).sums(tile.split.slot(), row) + first / 4 + lane % 2 * 2 + lane % 4 / 2;
      CUTE_UNROLL
      for (int nth = 0; nth < 8 * kPanels; nth += 2) {
        float2 const low = pair(nth), high = pair(nth + 1), given = lane % 2 ? low : high;
        float2 const theirs{__shfl_xor_sync(kAllLanes, given.x, 1), __shfl_xor_sync(kAllLanes, given.y, 1)};
        if (present)
          to[2 * nth] =
              lane % 2 ? float4{theirs.x, theirs.y, high.x, high.y} : float4{low.x, low.y, theirs.x, theirs.y};
      }
      return;
    }
    RowPlace const place = place_in<Traits>(tile, params, row);
    int const channel = first + lane % 2 * 8 + lane % 4 / 2 * 4,
              channels_left = present ? 8 * params.out_units - channel : 0;
    auto* const to = reinterpret_cast<uint2*>(
        row_address(params.out_rows, tile.batch, tile.sequence.q_start + place.token, place.head) + 2 * channel);
    auto word = [&](int nth) { return pack_pair<typename Traits::Output>(pair(nth).x, pair(nth).y); };
    CUTE_UNROLL
    for (int nth = 0; nth < 8 * kPanels; nth += 2) {
      uint32_t const low = word(nth), high = word(nth + 1),
                     theirs = __shfl_xor_sync(kAllLanes, lane % 2 ? low : high, 1);
      if (8 * nth < channels_left) to[2 * nth] = lane % 2 ? uint2{theirs, high} : uint2{low, theirs};
    }
  }

  Params const& params;
  typename Traits::Shared& shared;
  Back<typename Traits::Element, kPanels, Memory> back;
  int group;
};

template <class Config, class Params>
CUTE_DEVICE void panel_forward(Params const& params) {
  using Traits = PanelTraits<Config>;
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Traits::Shared*>(shared_bytes);
  shared.init(params.cluster_size);
  if (threadIdx.x == 64) {
    shared.work_ring.init(kPanelThreads / 32 - 1), shared.run_ring.init(Traits::kLoaders);
    shared.blocks_loaded = 0;
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  if (params.cluster_size > 1) cluster_arrive_relaxed(), cluster_wait();
  bool const is_beside_decoding = runs_beside_decoding<Traits>(params);  // which has waited for all before it
  is_beside_decoding ? (__threadfence(), let_next_kernel_start()) : wait_for_previous_kernel();

  int const warp = warp_uniform(threadIdx.x / 32);
  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
    if (warp > 0) {
      PanelLoader<Traits, Params>(params, shared, warp - 1).run();
    } else if (in_stretches<Traits>(params)) {
      Publisher<Traits, Params>(params, shared).follow(PanelSchedule<Traits, Params>(params));
    } else {
      Publisher<Traits, Params>(params, shared).run();
    }
    // Later kernels wait only for this one, so it must not end before the decode kernel.
    if (is_beside_decoding && warp == 0) wait_for_previous_kernel();
  } else if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<kFrontRegisters>();
    ForwardFront<Traits, Params>(params, shared, warp % 4).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<kBackRegisters>();
    if (Traits::kRagged && in_stretches<Traits>(params)) clear_unused_tokens<256>(params, blockIdx.x, gridDim.x);
    ForwardBack<Traits, Params>(params, shared, warp / 4 - 2).run();
  }
}

}  // namespace fa3
