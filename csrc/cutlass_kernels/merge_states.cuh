// Merges the outputs and LSEs of attention over disjoint sets of keys. A thread has 16 bytes of a row.
#pragma once

#include "csrc/cutlass_kernels/channels.cuh"
#include "csrc/cutlass_kernels/fragment.cuh"
#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

template <class Config, class Params>
CUTE_DEVICE void merge_states(Params const& params) {
  using Element = typename Config::Element;
  constexpr int count = 16 / sizeof(Element);
  using Unit = Channels<Element, count>;
  int64_t const index = int64_t(blockIdx.x) * Config::kThreads + threadIdx.x, row = index / params.units;
  int const unit = index % params.units, head = row % params.heads;
  int const token = row / params.heads % params.tokens, batch = row / params.heads / params.tokens;
  wait_for_previous_kernel();
  if (batch >= params.batch) return;

  auto for_each_part = [&](auto visit) {
    for (int source = 0; source < params.source_count; ++source) {
      auto const& stack = params.sources[source];
      char const *out = row_address(stack.out, batch, token, head), *lse = row_address(stack.lse, batch, token, head);
      for (int part = 0; part < params.stacked; ++part, out += params.out_step, lse += params.lse_step) {
        visit(*reinterpret_cast<float const*>(lse), reinterpret_cast<Unit const*>(out) + unit);
      }
    }
  };
  float top = -kLargestFloat, total = 0.f, sums[count] = {};
  for_each_part([&](float lse, Unit const*) { top = fmaxf(top, lse); });
  for_each_part([&](float lse, Unit const* from) {
    if (lse == minus_infinity()) return;  // its output may hold anything
    float const weight = __expf(lse - top);
    Unit const part = *from;
    total += weight;
    CUTE_UNROLL
    for (int i = 0; i < count; ++i) sums[i] = fmaf(weight, float(part.values[i]), sums[i]);
  });

  Unit merged;
  CUTE_UNROLL
  for (int i = 0; i < count; ++i) merged.values[i] = Element(total == 0.f ? 0.f : sums[i] / total);
  static_cast<Unit*>(params.out)[index] = merged;
  if (unit == 0) {
    static_cast<float*>(params.lse)[(int64_t(batch) * params.heads + head) * params.tokens + token] =
        top + __logf(total);
  }
}

}  // namespace fa3
