"""TMA descriptors for (batch, head, row, column) views."""

import ctypes
import functools
from typing import Any, NamedTuple

from cuda.bindings import driver

from .status import checked

TensorMap = ctypes.c_uint8 * 128
ALIGNMENT = 16  # of a tensor's address and of its strides, in bytes
_RAGGED_EXTENT, _RAGGED_REWIND = 2**30, 2**26  # see RaggedOrigin in csrc/cutlass_kernels/tma.cuh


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


Box = tuple[int, int, int]  # heads, rows and columns of a SharedTile


def encode(view: View, box: Box, ragged_axis: int | None = None) -> ctypes.Array[ctypes.c_uint8]:
    """A descriptor of one swizzled panel of the tile, with a placeholder for the address.

    A batch of one may have sequences end to end along `ragged_axis`, to be clipped at any of their ends. That axis
    becomes very long, and a copy takes its far end. One more axis adds the sequence's end (along columns, in units of
    16 bytes), and another takes the long axis off again by wrapping around the address space.
    """
    shape, strides = list(view.shape), view.byte_strides
    if ragged_axis is not None:
        step = (*strides, view.element_bytes)[ragged_axis]
        shape[ragged_axis] = _RAGGED_EXTENT
        shape[:1] = _RAGGED_REWIND + 1, _RAGGED_EXTENT + 1
        strides[:1] = (2**64 - _RAGGED_EXTENT * step) // _RAGGED_REWIND, ALIGNMENT if ragged_axis == 3 else step
    return _encode(tuple(shape), tuple(strides), view.element_bytes, box)


@functools.lru_cache(maxsize=1024)
def _encode(
    shape: tuple[int, ...], byte_strides: tuple[int, ...], element_bytes: int, box: Box
) -> ctypes.Array[ctypes.c_uint8]:
    tile_heads, tile_rows, tile_columns = box
    panel_bytes = 128 if tile_columns * element_bytes % 128 == 0 else 64
    types, swizzles = driver.CUtensorMapDataType, driver.CUtensorMapSwizzle
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            types.CU_TENSOR_MAP_DATA_TYPE_UINT8 if element_bytes == 1 else types.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(shape),
            1 << 20,
            [driver.cuuint64_t(size) for size in reversed(shape)],
            [driver.cuuint64_t(stride) for stride in reversed(byte_strides)],
            [
                driver.cuuint32_t(size)
                for size in (panel_bytes // element_bytes, tile_rows, tile_heads, 1, 1)[: len(shape)]
            ],
            [driver.cuuint32_t(1)] * len(shape),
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
