// Adds each visit's dQ to the sums in global memory. Consumers leave it in shared memory, and a sender takes it on.
#pragma once

#include "hopper/backward/schedule.cuh"

namespace fa3 {

// A panel has a pair of barriers for even visits and one for odd, as those who wait on them may skip every other visit.
template <class Traits>
CUTE_DEVICE Cursor<2 * Traits::kPanels> panel_at(uint32_t nth, int panel) {
  return {nth % 2 * Traits::kPanels + panel, nth / 2 % 2};
}

// A consumer's side.
template <class Traits, class Params>
struct StagedDq {
  using Sums = Scratch<Traits, Params>;

  typename Traits::Shared& shared;

  // Waits until the panel that had the buffer before has left it.
  CUTE_DEVICE void acquire(uint32_t nth, int panel) const {
    int const last_alike = panel + (Traits::kPanels - 1 - panel) / 2 * 2;
    auto const before = panel >= 2 ? panel_at<Traits>(nth, panel - 2) : panel_at<Traits>(nth - 1, last_alike);
    shared.dq_ring.empty[before.stage].wait(before.phase);
  }

  template <class Values>
  CUTE_DEVICE void stage(uint32_t nth, int panel, Values const& values, int first_row) const {
    write(panel, values, first_row);
    publish_as_warp(full(nth, panel));
  }

  CUTE_DEVICE FullBarrier& full(uint32_t nth, int panel) const {
    return shared.dq_ring.full[panel_at<Traits>(nth, panel).stage];
  }

  template <class Values>
  CUTE_DEVICE void write(int panel, Values const& values, int first_row) const {
    int const lane = lane_index();
    uint32_t const first = cast_smem_ptr_to_uint(shared.dq[panel % 2]) + (first_row + lane / 4) * Sums::kRowBytes +
                           Sums::swizzle(lane / 4) * 32 + lane % 4 * 8;
    CUTE_UNROLL
    for (int i = 0; i < size(values) / 2; ++i) {
      int const r = i % 2, unit = i / 2, swizzled = unit & Sums::kSwizzleMask;
      uint32_t const address = (first ^ swizzled * 32) + (unit - swizzled) * 32 + 8 * r * Sums::kRowBytes;
      *static_cast<float2*>(__cvta_shared_to_generic(address)) = {values(r, 2 * unit), values(r, 2 * unit + 1)};
    }
  }
};

CUTE_DEVICE uint32_t load_acquire(uint32_t const& from) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&from) : "memory");
  return value;
}

// Two warps take turns at the visits, so that one's waits for global memory hide behind the other's visit.
//
// Unless the sums start cleared, the first tile to visit a block stores to them and the others wait for that. With a
// fixed order, each waits for the one before it.
template <class Traits, class Params>
struct DqSender {
  Params const& params;
  typename Traits::Shared& shared;

  CUTE_DEVICE void run(int parity) const {
    for (uint32_t nth = parity;; nth += 2) {
      shared.published[nth % Traits::kVisits].wait(nth / Traits::kVisits % 2);
      Visit const& visit = shared.visits[nth % Traits::kVisits];
      if (visit.ends_work) return;
      bool const follows = !params.starts_cleared && !(Traits::kRagged && sums().counters().offsets_fall);
      uint32_t const before = follows ? tiles_before<Traits>(params, visit) : 0;
      if (elect_one_sync()) send(visit, nth, before);
      __syncwarp();
    }
  }

 private:
  static constexpr int kEvenPanels = (Traits::kPanels + 1) / 2;

  CUTE_DEVICE Scratch<Traits, Params> sums() const { return {params}; }

  CUTE_DEVICE void send(Visit const& visit, uint32_t nth, uint32_t before) const {
    uint32_t& tiles_past = sums().stats(visit.block).tiles_past;
    uint32_t const through = tiles_through<Traits>(params, visit);
    bool const stores = before == 0 && !params.starts_cleared;
    if (before > 0) {
      while (load_acquire(tiles_past) < (Traits::kDeterministic ? before : 1)) continue;
      asm volatile("fence.proxy.async.global;" ::: "memory");
    }
    uint32_t const bytes = ::min(visit.sequence.queries - visit.query, Traits::kQueries) * sums().kRowBytes;
    char* const first = sums().dq(visit.batch, visit.head, 0, visit.sequence.q_start + visit.query);
    CUTE_NO_UNROLL
    for (int sent = 0; sent < Traits::kPanels; ++sent) {
      // Where the odd panels trail, they go last.
      int const panel = !Traits::kDqTrails ? sent : sent < kEvenPanels ? 2 * sent : 2 * (sent - kEvenPanels) + 1;
      char* const to = first + uint64_t(params.q_lengths.tokens) * (panel * sums().kRowBytes);
      auto const at = panel_at<Traits>(nth, panel);
      uint32_t const from = cast_smem_ptr_to_uint(shared.dq[panel % 2]);
      shared.dq_ring.wait(at);
      if (stores) {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
                     : "memory");
      } else {
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
                     "r"(bytes)
                     : "memory");
      }
      tma_store_arrive();
      tma_store_wait<0>();
      shared.dq_ring.empty[at.stage].arrive();
    }
    if (stores) {
      asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
      asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(&tiles_past), "r"(through) : "memory");
    } else if (Traits::kDeterministic) {  // once L2 has made these additions it makes the next after them, unfenced
      asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
      asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(&tiles_past), "r"(through) : "memory");
    }
  }
};

}  // namespace fa3
