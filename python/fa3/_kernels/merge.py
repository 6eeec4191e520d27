"""Launches csrc/cutlass_kernels/merge_states.cuh."""

import ctypes
import functools

import torch

from .._jit.launch import Launch
from .._jit.program import Program, make_program
from .common import CPP_TYPES, addressable, cache_per_thread, ceil_div
from .rows import Rows

MOST_SOURCES = 32
_THREADS = 256


class Source(ctypes.Structure):
    _fields_ = (("out", Rows), ("lse", Rows))


class MergeParams(ctypes.Structure):
    """Each source is a stack of `stacked` parts, a step of bytes apart."""

    _fields_ = (
        ("sources", Source * MOST_SOURCES),
        *((name, ctypes.c_void_p) for name in ("out", "lse")),
        *((name, ctypes.c_int64) for name in ("out_step", "lse_step")),
        *((name, ctypes.c_int32) for name in ("source_count", "stacked", "batch", "tokens", "heads", "units")),
    )


@functools.cache
def merge_program(dtype: torch.dtype) -> Program:
    header, options = "csrc/cutlass_kernels/merge_states.cuh", {"element": CPP_TYPES[dtype]}
    return make_program(f"the merge of {dtype} states", header, "merge_states", MergeParams, options, threads=_THREADS)


@cache_per_thread
def _plan(dtype: torch.dtype, device: int, shape: tuple[int, ...]) -> Launch:
    batch, tokens, heads, channels = shape
    units = channels * dtype.itemsize // 16
    launch = Launch(merge_program(dtype), device, ceil_div(batch * tokens * heads * units, _THREADS))
    launch.params.batch, launch.params.tokens, launch.params.heads, launch.params.units = batch, tokens, heads, units
    return launch


def run_merge(outs: list[torch.Tensor], lses: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes stacks of dense states: one of any height, or several of one part each. The output's rows may be padded."""
    outs = [addressable(stack) for stack in outs]
    out, lse = outs[0].new_empty(outs[0].shape[1:]), lses[0].new_empty(lses[0].shape[1:])
    launch = _plan(out.dtype, out.get_device(), out.shape)
    params = launch.params
    for index, (stack, log_sums) in enumerate(zip(outs, lses, strict=True)):
        params.sources[index] = Source(Rows.of(stack[0]), Rows.of(log_sums[0].mT.unsqueeze(3)))
    params.out_step, params.lse_step = (stacks[0].stride(0) * stacks[0].itemsize for stacks in (outs, lses))
    params.source_count, params.stacked, params.out, params.lse = (
        len(outs),
        len(outs[0]),
        out.data_ptr(),
        lse.data_ptr(),
    )
    launch()
    return out, lse
