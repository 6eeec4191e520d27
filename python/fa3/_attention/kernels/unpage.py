"""Plans csrc/cutlass_kernels/unpage.cuh, which spares a long prefill from gathering or widening a key many times."""

import ctypes
import functools
from typing import Any

import torch

from ..._base.dtypes import CPP_TYPES, STORAGE_NAMES
from ..._base.plan import PlanBuilder
from ..._base.rows import Lengths, Pages, Rows
from ..._base.sizes import ceil_div
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..problem import Problem

_BLOCK_TOKENS = 16
_MARGIN_TOKENS = 400  # over two of the largest blocks of keys
# The rows that must see a key for its copy to pay. Above head dim 128 there are no warps to spare for the alternative.
_FEWEST_ROWS, _FEWEST_WIDE_ROWS = 3000, 400
_MOST_OUTPUTS = 4  # the copy has room for full rows of the page table, and may be so many times as large as the output


class Side(ctypes.Structure):
    _fields_ = (("cache", Rows), ("copy", Rows), ("channels", ctypes.c_int32))


class UnpageParams(ctypes.Structure):
    _fields_ = (
        *((name, Side) for name in ("k", "v")),
        *((name, Lengths) for name in ("q_lengths", "k_lengths")),
        ("pages", Pages),
        *((name, ctypes.c_uint32) for name in ("heads", "request_blocks")),
        *((name, ctypes.c_int32) for name in ("decode_queries", "window_left", "capacity")),
    )


@functools.cache
def unpage_program(storage: torch.dtype, dtype: torch.dtype) -> Program:
    title = f"the copy of {STORAGE_NAMES[storage]} pages to {STORAGE_NAMES[dtype]} rows"
    options: dict[str, Any] = {
        "storage": CPP_TYPES[storage],
        "element": CPP_TYPES[dtype],
        "tokens": _BLOCK_TOKENS,
        "margin": _MARGIN_TOKENS,
    }
    return make_program(title, "csrc/cutlass_kernels/unpage.cuh", "unpage", UnpageParams, options, threads=256)


def unpaging_pays(problem: Problem) -> bool:
    inputs, sequences = problem.inputs, problem.sequences
    queries = inputs.batch * inputs.queries / sequences.count
    left, right = problem.visibility.window
    hidden = min(queries / inputs.keys, 1) / 2 if right == 0 else 0
    rows = min(queries * (1 - hidden), left + right + 1) * inputs.group
    fits = (
        inputs.keys * (inputs.head_dim + inputs.value_dim) <= _MOST_OUTPUTS * queries * inputs.group * inputs.value_dim
    )
    is_dear = rows >= (_FEWEST_ROWS if inputs.value_dim <= 128 else _FEWEST_WIDE_ROWS)
    return is_dear and fits and not sequences.batch_invariant


def plan_unpage(problem: Problem, dtype: torch.dtype, decode_queries: int, builder: PlanBuilder) -> Problem:
    """The cache is readable. Returns the same problem over the copy."""
    inputs, sequences, params = problem.inputs, problem.sequences, UnpageParams()
    k, v = (builder.scratch((sequences.count, inputs.keys, *cache.shape[2:]), dtype) for cache in (inputs.k, inputs.v))
    sequences.fill(params, inputs)
    params.k, params.v = (Side(Rows.of(old), Rows.of(new), new.shape[3]) for old, new in ((inputs.k, k), (inputs.v, v)))
    params.heads, params.decode_queries, params.capacity = inputs.kv_heads, decode_queries, inputs.keys
    params.request_blocks, params.window_left = ceil_div(inputs.keys, _BLOCK_TOKENS), problem.visibility.window[0]
    builder.launch(params, Launch(unpage_program(inputs.k.dtype, dtype), sequences.count * params.request_blocks))
    return problem._replace(inputs=inputs._replace(k=k, v=v))
