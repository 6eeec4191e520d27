"""Launches csrc/cutlass_kernels/rotary.cuh."""

import ctypes
import functools

import torch

from .._jit.launch import Launch
from .._jit.program import Program, make_program
from .common import CPP_TYPES, cache_per_thread
from .rows import Lengths, Rows


class RotaryParams(ctypes.Structure):
    _fields_ = (
        ("source", Rows),
        ("lengths", Lengths),
        *((name, ctypes.c_void_p) for name in ("starts", "cos", "sin", "out")),
        *((name, ctypes.c_int32) for name in ("heads", "channels", "positions", "pairs", "rising", "interleaved")),
    )


@functools.cache
def rotary_program(dtype: torch.dtype, table_dtype: torch.dtype) -> Program:
    header, options = "csrc/cutlass_kernels/rotary.cuh", {"element": CPP_TYPES[dtype], "table": CPP_TYPES[table_dtype]}
    return make_program(f"the rotary embedding of {dtype}", header, "rotate", RotaryParams, options, threads=1024)


@cache_per_thread
def _plan(dtype: torch.dtype, table_dtype: torch.dtype, device: int, tokens: int) -> Launch:
    return Launch(rotary_program(dtype, table_dtype), device, tokens)


def run_rotary(
    tokens: torch.Tensor,
    tables: list[torch.Tensor],
    starts: torch.Tensor,
    offsets: torch.Tensor | None,
    rising: bool,
    interleaved: bool,
) -> torch.Tensor:
    """No tensor is empty, and all but `tokens` are contiguous."""
    out, source = tokens.new_empty(tokens.shape), tokens if tokens.stride(-1) == 1 else tokens.contiguous()
    launch = _plan(out.dtype, tables[0].dtype, out.get_device(), out.shape[:-2].numel())
    params = launch.params
    params.source = Rows.of(source if offsets is None else source.unsqueeze(0))
    params.lengths = Lengths(None if offsets is None else offsets.data_ptr(), out.shape[-3], len(starts))
    params.starts, params.cos, params.sin, params.out = (each.data_ptr() for each in (starts, *tables, out))
    (params.heads, params.channels), (params.positions, params.pairs) = out.shape[-2:], tables[0].shape
    params.rising, params.interleaved = rising, interleaved
    launch()
    return out
