// The test puts the generated `struct Schedule` before this file.
#include "hopper/schedule/tile_order.cuh"

extern "C" void list_tiles(Schedule const* schedule, bool causal, void (*visit)(uint32_t, uint32_t, uint32_t)) {
  for (uint32_t worker = 0; worker < schedule->workers; ++worker) {
    auto report = [&](uint32_t head, uint32_t row_tile) { visit(worker, head, row_tile); };
    causal ? fa3::visit_tiles<true>(*schedule, worker, report) : fa3::visit_tiles<false>(*schedule, worker, report);
  }
}
