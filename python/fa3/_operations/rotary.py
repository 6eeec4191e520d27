"""Rotary position embedding of queries or new keys, for fa3.compat. The kernel is csrc/cutlass_kernels/rotary.cuh."""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import torch

from .._base.checks import check_same_device, check_tensor, reads_values
from .._base.dtypes import CPP_TYPES, FLOATS
from .._base.operation import Operation, Planned
from .._base.plan import PlanBuilder, Results
from .._base.rows import Lengths, Rows
from .._base.spec import Spec, Tensors, address_of
from .._jit.kernel import Launch
from .._jit.program import Program, make_program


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


class RotaryCall(NamedTuple):
    """The caller has checked all but the tables."""

    tokens: torch.Tensor  # dense, or ragged with `offsets`
    rotary_cos: torch.Tensor
    rotary_sin: torch.Tensor
    starts: torch.Tensor  # each sequence's first position
    offsets: torch.Tensor | None
    rising: bool  # or else all of a sequence's tokens take its first position
    interleaved: bool


class Rotary(Operation[RotaryCall]):
    name, call_type = "rotate", RotaryCall

    def check(self, call: Any) -> Any:
        q, cos = call.tokens, call.rotary_cos
        for name, table in (("rotary_cos", cos), ("rotary_sin", call.rotary_sin)):
            check_tensor(name, table)
            check_same_device(name, table.device, q.device)
            if table.dtype not in FLOATS or table.dtype != cos.dtype:
                raise TypeError(f"{name} has dtype {table.dtype}, but both tables must be float32, bfloat16 or float16")
            if table.ndim != 2 or table.shape != cos.shape or table.shape[0] == 0 or 2 * table.shape[1] > q.shape[-1]:
                raise ValueError(
                    f"{name} has shape {tuple(table.shape)}, but both tables must be (positions, rotary_dim / 2), "
                    f"with a rotary_dim of at most {q.shape[-1]}"
                )
        return call

    def plan(self, problem: Any, builder: PlanBuilder) -> tuple[Spec] | None:
        if _rotates_nothing(problem):
            return None
        tokens, offsets = problem.tokens, problem.offsets and builder.contiguous(problem.offsets)
        out, params = builder.new(tokens.shape, tokens.dtype), RotaryParams()
        params.source, params.out = Rows.of(builder.with_contiguous_rows(tokens).with_axes(4)), out.address
        params.lengths = Lengths(address_of(offsets), tokens.shape[-3], problem.starts.shape[0])
        params.cos, params.sin, params.starts = (builder.contiguous(spec).address for spec in problem[1:4])
        (params.heads, params.channels), (params.positions, params.pairs) = tokens.shape[-2:], problem.rotary_cos.shape
        params.rising, params.interleaved = problem.rising, problem.interleaved
        builder.launch(
            params, Launch(rotary_program(tokens.dtype, problem.rotary_cos.dtype), math.prod(tokens.shape[:-2]))
        )
        return (out,)

    def run(self, planned: Planned, call: RotaryCall, tensors: Tensors) -> Results:
        if planned.plan and not reads_values(call.tokens):
            return planned.plan.run(tensors)
        if _rotates_nothing(call):
            return (call.tokens.clone(memory_format=torch.contiguous_format),)
        positions = _positions(call.tokens, call.starts, call.offsets, call.rising)
        least, most = map(int, positions.aminmax())
        if least < 0 or most >= len(call.rotary_cos):
            raise ValueError(f"rotary_cos has {len(call.rotary_cos)} positions, but needs {least} to {most}")
        if planned.plan:
            return planned.plan.run(tensors)
        factors = [table[positions].unsqueeze(-2).float() for table in (call.rotary_cos, call.rotary_sin)]
        return (_rotate_on_cpu(call.tokens, factors, call.interleaved),)

    def fake(self, call: RotaryCall) -> Results:
        return (call.tokens.new_empty(call.tokens.shape),)


ROTARY = Rotary()


def _rotates_nothing(call: RotaryCall) -> bool:
    return 0 in (call.tokens.numel(), call.rotary_cos.numel(), call.starts.numel())


def _positions(tokens: torch.Tensor, starts: torch.Tensor, offsets: torch.Tensor | None, rising: bool) -> torch.Tensor:
    index = torch.arange(tokens.shape[-3], dtype=torch.int32, device=tokens.device)
    if offsets is None:
        return starts[:, None] + index * rising
    owners = torch.searchsorted(offsets[1:-1].contiguous(), index, right=True)
    return (starts[owners] + (index - offsets[owners]) * rising).where((offsets[0] <= index) & (index < offsets[-1]), 0)


def _rotate_on_cpu(tokens: torch.Tensor, factors: list[torch.Tensor], interleaved: bool) -> torch.Tensor:
    (cos, sin), pairs, result = factors, factors[0].shape[-1], tokens.float().contiguous()
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    x, y = result[..., halves[0]], result[..., halves[1]]
    result[..., halves[0]], result[..., halves[1]] = x * cos - y * sin, y * cos + x * sin
    if tokens.itemsize == 1:  # a cast to FP8 does not saturate
        result = result.clamp(torch.finfo(tokens.dtype).min, torch.finfo(tokens.dtype).max)
    return result.to(tokens.dtype)
