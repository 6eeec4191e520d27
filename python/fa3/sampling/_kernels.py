"""Plans csrc/cutlass_kernels/sampling/kernels.cuh."""

import ctypes
import functools

import torch

from .._base.dtypes import CPP_TYPES
from .._base.plan import PlanBuilder
from .._base.spec import Spec, address_of
from .._jit.kernel import Launch
from .._jit.program import Program, make_program

_THREADS, _CLUSTER_SIZES = 1024, (8, 4, 2)
_STEP_TOKENS = 8 * _THREADS  # that a block loads at once


class ProbabilityRows(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("batch_stride", ctypes.c_int64), ("position_stride", ctypes.c_int64))

    @classmethod
    def of(cls, spec: Spec) -> "ProbabilityRows":
        return cls(spec.address, *spec.strides[:-1])


class Setting(ctypes.Structure):
    """One for each row, or else `value`."""

    _fields_ = (("data", ctypes.c_void_p), ("value", ctypes.c_double))


class SamplingParams(ctypes.Structure):
    _fields_ = (
        *((name, ProbabilityRows) for name in ("probs", "draft_probs")),
        *((name, Setting) for name in ("top_k", "top_p")),
        *((name, ctypes.c_void_p) for name in ("uniforms", "draft_tokens", "out")),
        *((name, ctypes.c_int32) for name in ("vocabulary", "drafted", "top_k_is_wide")),
    )


@functools.cache
def sampling_program(function: str, dtype: torch.dtype) -> Program:
    title = f"{'speculative ' * (function == 'verify_chain')}sampling from {dtype}"
    header, options = "csrc/cutlass_kernels/sampling/kernels.cuh", {"element": CPP_TYPES[dtype]}
    return make_program(title, header, function, SamplingParams, options, threads=_THREADS)


def _launch(function: str, probs: Spec, params: SamplingParams, builder: PlanBuilder) -> None:
    """Each row gets a cluster of as many blocks as have work, if all rows still run at once."""
    program, batch, params.vocabulary = sampling_program(function, probs.dtype), probs.shape[0], probs.shape[-1]
    useful = (blocks for blocks in _CLUSTER_SIZES if params.vocabulary > blocks // 2 * _STEP_TOKENS)
    blocks = next((blocks for blocks in useful if batch <= builder.gpu.resident_clusters(program, blocks)), 1)
    params.probs = ProbabilityRows.of(builder.with_contiguous_rows(probs))
    builder.launch(params, Launch(program, batch * blocks, blocks))


def plan_filter(
    probs: Spec, top_k: Spec | int, top_p: Spec | float, uniforms: Spec | None, builder: PlanBuilder
) -> Spec:
    """Draws by the float64 `uniforms`, or renormalises if there are none."""
    batch = probs.shape[0]

    def for_each_row(setting: Spec | float, dtype: torch.dtype | None) -> Setting:
        if not isinstance(setting, Spec):
            return Setting(None, setting)
        by_row = setting if setting.numel() > 1 else setting.viewed((batch,), (0,))
        return Setting(builder.contiguous(by_row, dtype).address)

    out = builder.new(probs.shape, probs.dtype) if uniforms is None else builder.new((batch,), torch.int32)
    params = SamplingParams(top_k=for_each_row(top_k, None), top_p=for_each_row(top_p, torch.float32), out=out.address)
    params.top_k_is_wide = isinstance(top_k, Spec) and top_k.itemsize == 8
    params.uniforms = address_of(uniforms and builder.contiguous(uniforms))
    _launch("filter_rows", probs, params, builder)
    return out


def plan_chain(draft: Spec, tokens: Spec, target: Spec, uniforms: Spec, builder: PlanBuilder) -> Spec:
    out = builder.new(target.shape[:2], torch.int32)
    params = SamplingParams(out=out.address, drafted=draft.shape[1], uniforms=builder.contiguous(uniforms).address)
    params.draft_probs = ProbabilityRows.of(builder.with_contiguous_rows(draft))
    params.draft_tokens = builder.contiguous(tokens, torch.int64).address
    _launch("verify_chain", target, params, builder)
    return out
