// Where a request's tokens lie in a paged cache. Whatever the table and the lengths hold, nothing leaves the cache.
#pragma once

#include "csrc/cutlass_kernels/rows.cuh"

namespace fa3 {

// `lengths.tokens` is what a row of the table can hold.
template <class Lengths>
CUTE_DEVICE int cached_tokens(Lengths const& lengths, int batch) {
  return ::min(::max(static_cast<int const*>(lengths.offsets)[batch], 0), lengths.tokens);
}

// The table's entry for a position that it covers.
template <class Pages>
CUTE_DEVICE int const* page_entry(Pages const& pages, int batch, uint32_t position) {
  return static_cast<int const*>(pages.table) + batch * pages.row_stride + quotient(position, pages);
}

template <class Pages>
CUTE_DEVICE uint32_t slot_in_page(Pages const& pages, uint32_t position) {
  return position - quotient(position, pages) * pages.size;
}

// Null if the page is outside the cache.
template <class Pages, class Cache>
CUTE_DEVICE char const* cached_row(Pages const& pages, Cache const& cache, int page, uint32_t position, int head) {
  return uint32_t(page) < pages.count ? row_address(cache, page, slot_in_page(pages, position), head) : nullptr;
}

}  // namespace fa3
