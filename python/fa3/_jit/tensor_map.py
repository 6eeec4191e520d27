"""TMA descriptors (tensor maps) for (batch, head, row, column) views."""

import ctypes
import functools
from typing import NamedTuple

from .driver import check, cuda

TensorMap = ctypes.c_uint8 * 128
ALIGNMENT = 16  # of a tensor's address and of its strides, in bytes
_RAGGED_EXTENT, _RAGGED_REWIND = 2**30, 2**26  # see RaggedOrigin in csrc/cutlass_kernels/tma.cuh
_SOME_ADDRESS = ctypes.c_void_p(1 << 20)

# The driver's codes.
_DATA_TYPES, _SWIZZLES = {1: 0, 2: 1}, {64: 2, 128: 3}  # by bytes
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0

Box = tuple[int, int, int]  # heads, rows and columns of a SharedTile


class Encoding(NamedTuple):
    """Columns are contiguous, and `byte_strides` are those of the other axes."""

    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    element_bytes: int
    box: Box


def describe(
    shape: tuple[int, ...], strides: tuple[int, ...], element_bytes: int, box: Box, ragged_axis: int | None = None
) -> Encoding:
    """A map that copies one swizzled panel of the tile at a time.

    A batch of one may have sequences end to end along `ragged_axis`. TMA clips only at a tensor's edge, so to clip at a
    sequence's end that axis is made very long, and copies address its far end. A further axis moves that end to the
    sequence's (along columns, in units of 16 bytes), and another cancels the long axis by wrapping around the address
    space.
    """
    sizes = list(shape)
    # The stride of an axis of size 1 is never used, but must be valid.
    steps = [strides[axis] * element_bytes if shape[axis] > 1 else ALIGNMENT for axis in range(3)]
    if ragged_axis is not None:
        step = (*steps, element_bytes)[ragged_axis]
        sizes[ragged_axis] = _RAGGED_EXTENT
        sizes[:1] = _RAGGED_REWIND + 1, _RAGGED_EXTENT + 1
        steps[:1] = (2**64 - _RAGGED_EXTENT * step) // _RAGGED_REWIND, ALIGNMENT if ragged_axis == 3 else step
    return Encoding(tuple(sizes), tuple(steps), element_bytes, box)


@functools.lru_cache(maxsize=1024)
def encode(encoding: Encoding) -> bytes:
    """The first 8 bytes are the tensor's address, where Hopper's TMA unit reads it. A launch writes its own there."""
    shape, byte_strides, element_bytes, (tile_heads, tile_rows, tile_columns) = encoding
    panel_bytes = 128 if tile_columns * element_bytes % 128 == 0 else 64
    storage = ctypes.create_string_buffer(2 * ctypes.sizeof(TensorMap))
    result = TensorMap.from_buffer(storage, -ctypes.addressof(storage) % ctypes.sizeof(TensorMap))
    check(
        cuda.cuTensorMapEncodeTiled(
            result,
            _DATA_TYPES[element_bytes],
            len(shape),
            _SOME_ADDRESS,
            (ctypes.c_uint64 * 5)(*shape[::-1]),
            (ctypes.c_uint64 * 4)(*byte_strides[::-1]),
            (ctypes.c_uint32 * 5)(panel_bytes // element_bytes, tile_rows, tile_heads, 1, 1),
            (ctypes.c_uint32 * 5)(1, 1, 1, 1, 1),
            _NO_INTERLEAVE,
            _SWIZZLES[panel_bytes],
            _PROMOTE_128_BYTES,
            _FILL_WITH_ZEROS,
        )
    )
    return bytes(result)
