"""Plans the pass that copies a bias into the squares of hopper/bias.cuh."""

import ctypes
import functools

import torch

from ..._base.dtypes import CPP_TYPES
from ..._base.plan import PlanBuilder
from ..._base.sizes import ceil_div
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..policies.bias import SQUARE, BiasRows
from ..problem import Problem

_WARPS, _WARP_SQUARES = 8, 4
_WIDEST_BLOCK = 192  # of any kernel: so far may it read past the last square


class SquaresParams(ctypes.Structure):
    _fields_ = (
        ("bias", BiasRows),
        ("squares", ctypes.c_void_p),
        *((name, ctypes.c_uint32) for name in ("planes", "heads", "bands", "columns")),  # the last counts warps
    )


@functools.cache
def squares_program(dtype: torch.dtype, transposed: bool) -> Program:
    title = f"the {'transposing ' * transposed}copy of a {dtype} bias"
    options: dict[str, bool | str] = {"bias": CPP_TYPES[dtype], "bias_in_squares": False, "transposed": transposed}
    return make_program(title, "hopper/bias.cuh", "bias_to_squares", SquaresParams, options, threads=32 * _WARPS)


def with_bias_in_squares(problem: Problem, transposed: bool, builder: PlanBuilder) -> Problem:
    """The problem is prepared. If `transposed`, the rows of the squares are keys."""
    bias = problem.scores.bias
    assert bias is not None
    batch, heads, queries, keys = bias.values.shape
    rows, columns = (keys, queries) if transposed else (queries, keys)
    bands, warps = ceil_div(rows, SQUARE), ceil_div(columns, _WARP_SQUARES * SQUARE)
    squares = builder.scratch((batch, heads, bands, warps * _WARP_SQUARES * SQUARE**2), bias.dtype)
    builder.scratch((_WIDEST_BLOCK, SQUARE), bias.dtype)
    params = SquaresParams(bias.rows(), squares.address, batch * heads, heads, bands, warps)
    blocks = ceil_div(batch * heads * bands * warps, _WARPS)
    builder.launch(params, Launch(squares_program(bias.dtype, transposed), blocks))
    return problem._replace(scores=problem.scores._replace(bias=bias._replace(values=squares, in_squares=True)))
