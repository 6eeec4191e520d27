"""TMA descriptors for (batch, head, row, column) views."""

import ctypes
import functools
from typing import Any, NamedTuple

from cuda.bindings import driver

from .status import checked

TensorMap = ctypes.c_uint8 * 128
ALIGNMENT = 16  # of a tensor's address and of its strides, in bytes


class View(NamedTuple):
    """Columns are contiguous, and the other strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_bytes: int

    @property
    def byte_strides(self) -> list[int]:
        """The stride of a dimension of size 1 is never used, so it may be anything."""
        outer = zip(self.shape[:-1], self.strides[:-1], strict=True)
        return [stride * self.element_bytes if size > 1 else ALIGNMENT for size, stride in outer]

    @property
    def addressable(self) -> bool:
        return self.strides[-1] == 1 and all(stride % ALIGNMENT == 0 for stride in self.byte_strides)


@functools.lru_cache(maxsize=1024)
def encode(view: View, tile_rows: int, tile_columns: int) -> ctypes.Array[ctypes.c_uint8]:
    """A descriptor of one swizzled panel of a SharedTile, with a placeholder for the address."""
    panel_bytes = 128 if tile_columns * view.element_bytes % 128 == 0 else 64
    types, swizzles = driver.CUtensorMapDataType, driver.CUtensorMapSwizzle
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            types.CU_TENSOR_MAP_DATA_TYPE_UINT8 if view.element_bytes == 1 else types.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4,
            1 << 20,
            [driver.cuuint64_t(size) for size in reversed(view.shape)],
            [driver.cuuint64_t(stride) for stride in reversed(view.byte_strides)],
            [driver.cuuint32_t(size) for size in (panel_bytes // view.element_bytes, tile_rows, 1, 1)],
            [driver.cuuint32_t(1)] * 4,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles.CU_TENSOR_MAP_SWIZZLE_128B if panel_bytes == 128 else swizzles.CU_TENSOR_MAP_SWIZZLE_64B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return TensorMap.from_buffer_copy(ctypes.string_at(encoded.getPtr(), ctypes.sizeof(TensorMap)))


def handle(storage: ctypes.Array[ctypes.c_uint8]) -> Any:
    """Lets the driver point a descriptor inside a parameter block at another tensor of the same layout."""
    return driver.CUtensorMap(_ptr=ctypes.addressof(storage))
