"""Launches csrc/cutlass_kernels/transpose_v.cuh."""

import ctypes
import functools

import torch

from .._jit.launch import Launch
from .._jit.program import Program, make_program
from .common import FP8, addressable, cache_per_thread, round_up
from .rows import Lengths, Ragged, Rows, count_tiles


class Transposed(ctypes.Structure):
    """FP8 V as (batch, head, dim, column). Ragged sequences start at multiples of `alignment` columns."""

    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int32) for name in ("heads", "columns", "alignment")))

    @classmethod
    def of(cls, values: torch.Tensor, keys: int, ragged: Ragged | None) -> "Transposed":
        alignment = column_alignment(keys, ragged.sequences if ragged else 1)
        return cls(values.data_ptr(), values.shape[1], values.shape[3], alignment)


class TransposeParams(ctypes.Structure):
    _fields_ = (("v", Rows), ("out", Transposed), ("lengths", Lengths), ("tiles", ctypes.c_uint32))


def column_alignment(keys: int, sequences: int) -> int:
    """Whole cache lines, unless that would waste much."""
    return 128 if keys > 1024 * sequences else 16


def new_transposed(shape: tuple[int, ...], device: torch.device, ragged: Ragged | None = None) -> torch.Tensor:
    """Room for the transpose of a (batch, seq, head, dim) V."""
    batch, keys, heads, value_dim = shape
    alignment = column_alignment(keys, ragged.sequences if ragged else 1)
    columns = round_up(keys, alignment) + (alignment * ragged.sequences if ragged else 0)
    return torch.empty(batch, heads, round_up(value_dim, 16), columns, dtype=FP8, device=device)


@functools.cache
def transpose_program(value_dim: int, ragged: bool = False) -> Program:
    value_dim = round_up(value_dim, 16)
    return make_program(
        f"the{' ragged' * ragged} V transpose for head dim {value_dim}",
        "csrc/cutlass_kernels/transpose_v.cuh",
        "transpose_v",
        TransposeParams,
        {"head_dim": value_dim, "ragged": ragged},
        threads=2 * value_dim,
    )


@cache_per_thread
def _plan(device: int, shape: tuple[int, ...], ragged_sequences: int) -> Launch:
    batch, keys, heads, value_dim = shape
    tiles = count_tiles(keys, ragged_sequences)
    launch = Launch(transpose_program(value_dim, ragged_sequences > 0), device, batch * heads * tiles)
    launch.params.lengths, launch.params.tiles = Lengths(None, keys, ragged_sequences), tiles
    return launch


def run_transpose(v: torch.Tensor, out: torch.Tensor, ragged: Ragged | None = None) -> None:
    v = addressable(v)
    launch = _plan(v.get_device(), v.shape, ragged.sequences if ragged else 0)
    launch.params.v, launch.params.out = Rows.of(v), Transposed.of(out, v.shape[1], ragged)
    if ragged:
        launch.params.lengths.offsets = ragged.k_offsets.data_ptr()
    launch()
