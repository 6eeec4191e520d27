// Which tiles a worker (a block of threads, or a cluster) computes, in which order.
//
// The order is a closed form of the worker's index. With no counter in memory there is nothing to reset, and nothing
// for streams or graph replays to share. python/fa3/_attention/kernels/schedule.py fills in the Schedule.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// Tiles of equal cost: neighbouring workers take neighbouring tiles, and so read the same keys at the same time.
template <class Schedule, class Visit>
CUTE_DEVICE void visit_even_tiles(Schedule const& schedule, uint32_t worker, Visit visit) {
  for (uint32_t tile = worker; tile < schedule.tiles; tile += schedule.workers) {
    visit(tile / schedule.row_tiles, tile % schedule.row_tiles);
  }
}

// Tiles whose cost grows with the row. A section is one head, or two if that makes its tile count even, and its tiles
// are ranked longest first. Ranks i and n - 1 - i make a pair, and all pairs cost the same. Whole waves of pairs are
// dealt in order, which keeps a few heads at a time in L2. The rest goes longest first, back and forth over the
// workers.
template <class Schedule, class Visit>
CUTE_DEVICE void visit_causal_tiles(Schedule const& schedule, uint32_t worker, Visit visit) {
  uint32_t const twin = schedule.twin_heads;
  auto visit_rank = [&](uint32_t section, uint32_t rank) {
    visit((section << twin) + (rank & twin), schedule.row_tiles - 1 - (rank >> twin));
  };

  for (uint32_t half = 2 * worker; half < 2 * schedule.dealt_pairs; half += half % 2 ? 2 * schedule.workers - 1 : 1) {
    uint32_t const longer = half / 2 % schedule.section_pairs, shorter = schedule.section_tiles - 1 - longer;
    if (half % 2 == 0 || shorter != longer) visit_rank(half / 2 / schedule.section_pairs, half % 2 ? shorter : longer);
  }

  // Of the sections that are left, the first has only its middle ranks, and the others are whole.
  for (uint32_t wave = 0;; ++wave) {
    uint32_t const tile = wave * schedule.workers + (wave % 2 ? schedule.workers - 1 - worker : worker);
    if (tile >= schedule.middle_begin + schedule.middle_end) return;
    bool const middle = schedule.middle_begin <= tile && tile < schedule.middle_end;
    uint32_t const sections = schedule.whole_sections + middle;
    // The place it would have if every rank had that many sections.
    uint32_t const place = tile < schedule.middle_begin ? tile
                           : middle                     ? tile + schedule.dealt_ranks
                                                        : tile - (schedule.section_tiles - 2 * schedule.dealt_ranks);
    visit_rank(schedule.first_section + !middle + place % sections, place / sections);
  }
}

// Calls visit(batch * heads + head, row tile) for each tile of this worker.
template <bool Causal, class Schedule, class Visit>
CUTE_DEVICE void visit_tiles(Schedule const& schedule, uint32_t worker, Visit visit) {
  if constexpr (Causal) {
    visit_causal_tiles(schedule, worker, visit);
  } else {
    visit_even_tiles(schedule, worker, visit);
  }
}

}  // namespace fa3
