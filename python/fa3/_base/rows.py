"""The structures through which csrc/cutlass_kernels/rows.cuh and pages.cuh find a row, and the sizes of tiles."""

import ctypes

from .sizes import ceil_div
from .spec import Spec

GROUP_ROWS = 64  # of a warpgroup
TILE_ROWS = 2 * GROUP_ROWS
WARP_ROWS = 16


class Rows(ctypes.Structure):
    """A (batch, seq, head, dim) tensor that is accessed without TMA. Strides count bytes."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("batch_stride", ctypes.c_int64),
        ("token_stride", ctypes.c_int64),
        ("head_stride", ctypes.c_int64),
    )

    @classmethod
    def of(cls, spec: Spec) -> "Rows":
        size, (batch, token, head, _) = spec.dtype.itemsize, spec.strides
        return cls(spec.address, batch * size if spec.shape[0] > 1 else 0, token * size, head * size)


class PerHead(ctypes.Structure):
    """Float32 data by (batch, head). A descale with null `data` is 1."""

    _fields_ = (("data", ctypes.c_void_p), ("batch_stride", ctypes.c_int64), ("head_stride", ctypes.c_int64))

    @classmethod
    def of(cls, spec: Spec | None) -> "PerHead":
        return cls() if spec is None else cls(spec.address, *(spec.strides[:2] if spec.numel() > 1 else ()))


class Lengths(ctypes.Structure):
    """`tokens` is the size of the tensor's token axis. Only a ragged batch has `offsets`.

    A paged cache has each request's length there, and `tokens` is what a row of its table holds.
    """

    _fields_ = (("offsets", ctypes.c_void_p), ("tokens", ctypes.c_int32), ("sequences", ctypes.c_int32))


def reciprocal(divisor: int) -> tuple[int, int]:
    """The multiplier and the shift that divide a number under 2^31."""
    shift = 31 + (divisor - 1).bit_length()
    return ceil_div(2**shift, divisor), shift


class Packing(ctypes.Structure):
    """How many query heads share the rows of a tile (pack-GQA)."""

    _fields_ = (("heads", ctypes.c_uint32), ("multiplier", ctypes.c_uint32), ("shift", ctypes.c_uint32))

    @classmethod
    def of(cls, heads: int) -> "Packing":
        return cls(heads, *reciprocal(heads))


class Pages(ctypes.Structure):
    _fields_ = (
        ("table", ctypes.c_void_p),
        ("row_stride", ctypes.c_int64),
        *((name, ctypes.c_uint32) for name in ("count", "size", "multiplier", "shift")),
    )

    @classmethod
    def of(cls, table: Spec, count: int, size: int) -> "Pages":
        return cls(table.address, table.strides[0], count, size, *reciprocal(size))


def count_tiles(rows: int, ragged_sequences: int, tile_rows: int = TILE_ROWS) -> int:
    """The tiles of one dense sequence, or the most that `find_tile` numbers in a ragged batch."""
    return rows // tile_rows + ragged_sequences if ragged_sequences else ceil_div(rows, tile_rows)
