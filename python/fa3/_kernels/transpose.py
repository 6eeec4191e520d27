"""Launches csrc/cutlass_kernels/transpose_v.cuh."""

import ctypes
import functools

import torch

from .._jit.launch import Launch
from .._jit.program import Program, make_program
from .common import Rows, addressable, cache_per_thread, ceil_div

_TILE_KEYS = 128


class TransposeParams(ctypes.Structure):
    _fields_ = (
        ("v", Rows),
        ("out", ctypes.c_void_p),
        ("heads", ctypes.c_int32),
        ("keys", ctypes.c_int32),
        ("padded_keys", ctypes.c_int32),
    )


@functools.cache
def transpose_program(head_dim: int) -> Program:
    return make_program(
        f"the V transpose for head dim {head_dim}",
        "csrc/cutlass_kernels/transpose_v.cuh",
        "transpose_v",
        TransposeParams,
        {"head_dim": head_dim},
        threads=2 * head_dim,
    )


@cache_per_thread
def _plan(device: int, keys: int, out_shape: tuple[int, ...]) -> Launch:
    batch, heads, head_dim, padded_keys = out_shape
    launch = Launch(transpose_program(head_dim), device, batch * heads * ceil_div(padded_keys, _TILE_KEYS))
    launch.params.heads, launch.params.keys, launch.params.padded_keys = heads, keys, padded_keys
    return launch


def run_transpose(v: torch.Tensor, out: torch.Tensor) -> None:
    v = addressable(v)
    launch = _plan(v.get_device(), v.shape[1], out.shape)
    launch.params.v, launch.params.out = Rows.of(v), out.data_ptr()
    launch()
