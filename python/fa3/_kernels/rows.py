"""The structures through which csrc/cutlass_kernels/rows.cuh finds a row."""

import ctypes
from typing import NamedTuple

import torch

from .common import ceil_div

GROUP_ROWS = 64
TILE_ROWS = 2 * GROUP_ROWS
WARP_ROWS = 16
MOST_PACKED_ROWS = 2**30


class Ragged(NamedTuple):
    """The int32 offsets of a ragged batch. Its tensors are passed around as a dense batch of one."""

    q_offsets: torch.Tensor
    k_offsets: torch.Tensor  # over a paged cache, its lengths
    longest_queries: int  # hints for the choice of kernel
    longest_keys: int

    @property
    def sequences(self) -> int:
        return self.q_offsets.shape[0] - 1


class Paged(NamedTuple):
    """A page table whose rows are contiguous, and each request's keys."""

    table: torch.Tensor
    lengths: torch.Tensor
    page_size: int
    most_parts: int  # that a request's keys may be split into


class Rows(ctypes.Structure):
    """A (batch, seq, head, dim) tensor that is accessed without TMA. Strides count bytes."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("batch_stride", ctypes.c_int64),
        ("token_stride", ctypes.c_int64),
        ("head_stride", ctypes.c_int64),
    )

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Rows":
        size, (batch, token, head, _) = tensor.itemsize, tensor.stride()
        return cls(tensor.data_ptr(), batch * size if tensor.shape[0] > 1 else 0, token * size, head * size)


class PerHead(ctypes.Structure):
    """Float32 data by (batch, head). A descale with null `data` is 1."""

    _fields_ = (("data", ctypes.c_void_p), ("batch_stride", ctypes.c_int64), ("head_stride", ctypes.c_int64))

    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> "PerHead":
        if tensor is None:
            return _ABSENT
        return cls(tensor.data_ptr(), *(tensor.stride()[:2] if tensor.numel() > 1 else (0, 0)))


_ABSENT = PerHead()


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
    """How many heads share a stream of rows."""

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
    def of(cls, count: int, size: int) -> "Pages":
        return cls(None, 0, count, size, *reciprocal(size))


def count_tiles(rows: int, ragged_sequences: int, tile_rows: int = TILE_ROWS) -> int:
    """The tiles of one dense sequence, or the most that `find_tile` numbers in a ragged batch."""
    return rows // tile_rows + ragged_sequences if ragged_sequences else ceil_div(rows, tile_rows)


def choose_packing(queries: int, group: int, ragged: bool, windowed: bool, mask_by_head: bool) -> int:
    """How many query heads to pack into the rows of a tile: a KV head's whole group, or one."""
    if group == 1 or queries * group > MOST_PACKED_ROWS:
        return 1
    if mask_by_head and queries > GROUP_ROWS:  # a tile would visit the blocks of all its heads
        return 1
    # A packed tile spans fewer tokens, and so fewer keys around a window.
    fills_better = ceil_div(queries * group, TILE_ROWS) < 0.9 * group * ceil_div(queries, TILE_ROWS)
    return group if ragged or windowed or fills_better else 1
