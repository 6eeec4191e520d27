"""Plans csrc/cutlass_kernels/sampling/."""

import ctypes
import functools
from typing import Any

import torch

from .._base.dtypes import CPP_TYPES
from .._base.plan import PlanBuilder
from .._base.sizes import ceil_div
from .._base.spec import Spec, address_of
from .._jit.kernel import Launch
from .._jit.program import Program, make_program

_THREADS, _CLUSTER_SIZES = 1024, (8, 4, 2)
_STEP_TOKENS = 8 * _THREADS  # that a block loads at once
# A drawing block holds so many quads of tokens for each thread, which lets three or two share a multiprocessor.
_DRAW_THREADS, _HELD_QUADS = 512, (8, 12)
_INTEGER_SETTINGS, _FLOAT_SETTINGS = ("top_k", "seed", "position"), ("top_p", "min_p", "temperature")


class ProbabilityRows(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("batch_stride", ctypes.c_int64), ("position_stride", ctypes.c_int64))

    @classmethod
    def of(cls, spec: Spec) -> "ProbabilityRows":
        return cls(spec.address, *spec.strides[:-1])


class Setting(ctypes.Structure):
    """One for each row, or else `value`."""

    _fields_ = (("data", ctypes.c_void_p), ("value", ctypes.c_double), ("is_wide", ctypes.c_int32))


class SamplingParams(ctypes.Structure):
    _fields_ = (
        *((name, ProbabilityRows) for name in ("probs", "draft_probs")),
        *((name, Setting) for name in _INTEGER_SETTINGS + _FLOAT_SETTINGS),
        *((name, ctypes.c_void_p) for name in ("uniforms", "draft_tokens", "out")),
        *((name, ctypes.c_int32) for name in ("vocabulary", "drafted", "joint")),
    )


@functools.cache
def sampling_program(function: str, dtype: torch.dtype) -> Program:
    title = f"{'speculative sampling from' if function == 'verify_chain' else 'the renormalising of'} {dtype}"
    header, options = "csrc/cutlass_kernels/sampling/kernels.cuh", {"element": CPP_TYPES[dtype]}
    return make_program(title, header, function, SamplingParams, options, threads=_THREADS)


def _launch(function: str, probs: Spec, params: SamplingParams, builder: PlanBuilder) -> None:
    """Each row gets a cluster of as many blocks as have work, if all rows still run at once."""
    program, batch, params.vocabulary = sampling_program(function, probs.dtype), probs.shape[0], probs.shape[-1]
    useful = (blocks for blocks in _CLUSTER_SIZES if params.vocabulary > blocks // 2 * _STEP_TOKENS)
    blocks = next((blocks for blocks in useful if batch <= builder.gpu.resident_clusters(program, blocks)), 1)
    params.probs = ProbabilityRows.of(builder.with_contiguous_rows(probs))
    builder.launch(params, Launch(program, batch * blocks, blocks))


def _with_settings(problem: Any, out: Spec, builder: PlanBuilder) -> SamplingParams:
    params = SamplingParams(out=out.address)
    for name in _INTEGER_SETTINGS + _FLOAT_SETTINGS:
        if isinstance(setting := getattr(problem, name, None), Spec):
            by_row = setting if setting.numel() > 1 else setting.viewed(out.shape[:1], (0,))
            by_row = builder.contiguous(by_row, torch.float32 if name in _FLOAT_SETTINGS else None)
            setattr(params, name, Setting(by_row.address, 0, by_row.itemsize == 8))
        elif setting is not None:
            setattr(params, name, Setting(None, setting))
    return params


def plan_filter(problem: Any, builder: PlanBuilder) -> Spec:
    out = builder.new(problem.probs.shape, problem.probs.dtype)
    _launch("filter_rows", problem.probs, _with_settings(problem, out, builder), builder)
    return out


@functools.cache
def draw_program(dtype: torch.dtype, are_logits: bool, held_quads: int) -> Program:
    return make_program(
        f"sampling from {dtype}{' logits' * are_logits}",
        "csrc/cutlass_kernels/sampling/draw.cuh",
        "draw_tokens",
        SamplingParams,
        {"element": CPP_TYPES[dtype], "logits": are_logits, "held_quads": held_quads},
        threads=_DRAW_THREADS,
        shared_bytes=16 * _DRAW_THREADS * held_quads,
        min_blocks=3 if held_quads == _HELD_QUADS[0] else 2,
    )


def plan_draw(problem: Any, builder: PlanBuilder) -> Spec:
    """How a row is shared out follows from the vocabulary alone, so its token does not depend on the batch."""
    (batch, vocabulary), out = problem.values.shape, builder.new(problem.values.shape[:1], torch.int32)
    params = _with_settings(problem, out, builder)
    params.probs, params.vocabulary = ProbabilityRows.of(builder.with_contiguous_rows(problem.values)), vocabulary
    params.uniforms = address_of(problem.uniforms and builder.contiguous(problem.uniforms))
    params.joint = problem.filter_apply_order == "joint"
    quads, (few, many) = ceil_div(vocabulary, 4 * _DRAW_THREADS), _HELD_QUADS
    blocks = next((blocks for blocks in (2, 4) if quads <= blocks * few), 8)  # `st.async` needs at least two
    program = draw_program(problem.values.dtype, problem.temperature is not None, few if quads <= 8 * few else many)
    builder.launch(params, Launch(program, batch * blocks, blocks))
    return out


def plan_chain(draft: Spec, tokens: Spec, target: Spec, uniforms: Spec, builder: PlanBuilder) -> Spec:
    out = builder.new(target.shape[:2], torch.int32)
    params = SamplingParams(out=out.address, drafted=draft.shape[1], uniforms=builder.contiguous(uniforms).address)
    params.draft_probs = ProbabilityRows.of(builder.with_contiguous_rows(draft))
    params.draft_tokens = builder.contiguous(tokens, torch.int64).address
    _launch("verify_chain", target, params, builder)
    return out
