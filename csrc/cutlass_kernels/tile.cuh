// The shared-memory tile that TMA writes and wgmma reads.
#pragma once

#include "csrc/cutlass_kernels/common.cuh"

namespace fa3 {

// Rows are cut into swizzled panels of at most 128 bytes. Coordinates are (row, 16-byte unit).
template <int Rows, int RowBytes>
struct alignas(1024) SharedTile {
  static constexpr int kPanelBytes = RowBytes % 128 == 0 ? 128 : 64;
  static constexpr int kPanels = RowBytes / kPanelBytes;
  static constexpr int kPanelUnits = kPanelBytes / 16;
  static_assert(Rows % 8 == 0 && RowBytes % 64 == 0);

  using Plain = Layout<Shape<Int<Rows>, Shape<Int<kPanelUnits>, Int<kPanels>>>,
                       Stride<Int<kPanelUnits>, Stride<_1, Int<Rows * kPanelUnits>>>>;
  using Swizzler = Swizzle<kPanelBytes == 128 ? 3 : 2, 0, 3>;

  uint128_t units[Rows * RowBytes / 16];

  CUTE_DEVICE uint128_t& at(int row, int unit) { return units[Swizzler{}(Plain{}(row, unit))]; }
  // Both are of at(row + rows, unit + units), where the latter two are constants. The swizzle repeats with every eight
  // rows and every panel, so most of them becomes an immediate offset.
  CUTE_DEVICE uint128_t& at(int row, int unit, int rows, int units) {
    return (&at(row + rows % 8, unit + units % kPanelUnits))[Plain{}(rows - rows % 8, units - units % kPanelUnits)];
  }
  CUTE_DEVICE uint32_t address(int row, int unit, int rows, int units) {
    return cast_smem_ptr_to_uint(&at(row + rows % 8, unit + units % kPanelUnits)) +
           16 * Plain{}(rows - rows % 8, units - units % kPanelUnits);
  }
  CUTE_DEVICE void* panel(int index, int row = 0) { return units + Plain{}(row, index * kPanelUnits); }

  // The wgmma descriptor of the part that starts at (row, unit). It serves K-major and MN-major operands alike.
  CUTE_DEVICE uint64_t descriptor(int row, int unit) const {
    using SM90::GMMA::LayoutType;
    constexpr auto swizzle = kPanelBytes == 128 ? LayoutType::B128 : LayoutType::B64;
    constexpr uint32_t panel_stride = Rows * kPanelUnits, eight_row_stride = 8 * kPanelUnits;
    // In a cluster the address carries the block's rank in its upper bits.
    uint32_t const start = (cast_smem_ptr_to_uint(units) & 0x3ffff) >> 4;
    GmmaDescriptor result;
    result.reg32_[0] = start + (Plain{}(row, unit) + (panel_stride << 16));
    result.reg32_[1] = eight_row_stride | uint32_t(swizzle) << 30;
    return result;
  }
};

}  // namespace fa3
