"""Attention over the union of disjoint sets of keys. The kernel is csrc/cutlass_kernels/merge_states.cuh."""

import ctypes
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from .._base.checks import check_device, check_dtype, check_same_device, check_tensor
from .._base.dtypes import CPP_TYPES, FLOATS
from .._base.operation import Operation
from .._base.plan import PlanBuilder, Results
from .._base.rows import Rows
from .._base.sharding import Axes, is_sharded
from .._base.sizes import MAX_LENGTH, ceil_div
from .._base.spec import Operand, Spec, Tensors
from .._jit.kernel import Launch
from .._jit.program import Program, make_program

Parts = torch.Tensor | Sequence[torch.Tensor]
_MOST_SOURCES, _THREADS = 32, 256


def merge_states(outs: Parts, lses: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges what `forward` or `forward_varlen` returned for the same queries and different keys.

    Args:
        outs: outputs in BF16, FP16 or float32, as a list or stacked along a new first dimension.
        lses: their float32 LSEs, likewise. Where one is -inf, that part of the row is ignored, whatever it holds.

    Returns:
        The output and the LSE, in the shapes and dtypes of one part.

    Example:
        >>> q, k, v = torch.randn(3, 1, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> parts = [fa3.forward(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(99), slice(99, None))]
        >>> out, lse = fa3.merge_states(*zip(*parts))
    """
    outs, lses = _check_parts("outs", outs), _check_parts("lses", lses)
    if isinstance(outs, torch.Tensor) and isinstance(lses, torch.Tensor):
        return MERGE.execute(MergeCall(outs, lses))
    if max(len(outs), len(lses)) > _MOST_SOURCES:
        return MERGE.execute(MergeCall(torch.stack(list(outs)), torch.stack(list(lses))))
    outs, lses = tuple(outs), tuple(lses)
    return MERGE.execute(MergeCall(None, None, len(outs), outs + lses))


def _check_parts(name: str, parts: Any) -> Any:
    if not isinstance(parts, (torch.Tensor, list, tuple)):
        raise TypeError(f"{name} must be a list of tensors or a stacked tensor, got {type(parts).__name__}")
    if getattr(parts, "ndim", 1) == 0 or len(parts) == 0:
        raise ValueError(f"{name} has no parts, but must have at least one")
    for index, part in enumerate(() if isinstance(parts, torch.Tensor) else parts):
        check_tensor(f"{name}[{index}]", part, differentiable=True)
        found, first = ((x.shape, x.dtype, x.device) for x in (part, parts[0]))
        if found != first:
            raise ValueError(f"{name}[{index}] has {found}, but must have {name}[0]'s {first}")
    return parts


def check_fit(outs: Sequence[Operand], lses: Sequence[Operand]) -> None:
    """Takes stacks: one of any height, or several of one part each."""
    out, lse = outs[0], lses[0]
    if out.ndim not in (4, 5) or out.shape[-1] == 0 or max(out.shape) > MAX_LENGTH:
        raise ValueError(
            f"outs has parts of shape {tuple(out.shape[1:])}, but they must be (batch, seq, heads, dim) "
            "or (tokens, heads, dim)"
        )
    check_dtype("outs", out.dtype, FLOATS)
    if lse.dtype != torch.float32:
        raise TypeError(f"lses has dtype {lse.dtype}, but must be torch.float32")
    *batch, tokens, heads, _ = out.shape[1:]
    found, wanted = (len(lses) * lse.shape[0], *lse.shape[1:]), (len(outs) * out.shape[0], *batch, heads, tokens)
    if found != wanted:
        raise ValueError(f"lses has parts and shape {found}, but must have {wanted} to match outs")
    check_same_device("lses", lse.device, out.device, "outs")
    check_device("outs", out.device)


class Source(ctypes.Structure):
    _fields_ = (("out", Rows), ("lse", Rows))


class MergeParams(ctypes.Structure):
    """Each source is a stack of `stacked` parts, a step of bytes apart."""

    _fields_ = (
        ("sources", Source * _MOST_SOURCES),
        *((name, ctypes.c_void_p) for name in ("out", "lse")),
        *((name, ctypes.c_int64) for name in ("out_step", "lse_step")),
        *((name, ctypes.c_int32) for name in ("source_count", "stacked", "batch", "tokens", "heads", "units")),
    )


@functools.cache
def merge_program(dtype: torch.dtype) -> Program:
    header, options = "csrc/cutlass_kernels/merge_states.cuh", {"element": CPP_TYPES[dtype]}
    return make_program(f"the merge of {dtype} states", header, "merge_states", MergeParams, options, threads=_THREADS)


class MergeCall(NamedTuple):
    """Two stacks; or `listed` has the outputs of `parts` parts, and then their LSEs."""

    outs: torch.Tensor | None
    lses: torch.Tensor | None
    parts: int = 0
    listed: tuple[torch.Tensor, ...] = ()

    def stacked(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.outs is not None and self.lses is not None:
            return self.outs, self.lses
        return torch.stack(self.listed[: self.parts]), torch.stack(self.listed[self.parts :])


Stacks = tuple[list[Spec], list[Spec]]


class Merge(Operation[MergeCall]):
    name, call_type, result_count, has_gradients = "merge_states", MergeCall, 2, True

    def check(self, call: Any) -> Stacks:
        stacks = [part.with_axes(part.ndim + 1) for part in call.listed]
        outs, lses = (stacks[: call.parts], stacks[call.parts :]) if stacks else ([call.outs], [call.lses])
        check_fit(outs, lses)
        return outs, lses

    def plan(self, problem: Stacks, builder: PlanBuilder) -> tuple[Spec, Spec] | None:
        outs, lses = problem
        if outs[0].numel() == 0:
            return None
        outs = [builder.readable(stack) for stack in outs]
        result, lse = (builder.new(stacks[0].shape[1:], stacks[0].dtype) for stacks in problem)
        out, params = builder.writable(result).with_axes(4), MergeParams()
        for index, (stack, log_sums) in enumerate(zip(outs, lses, strict=True)):
            by_token = log_sums.select(0, 0).with_axes(3).transpose(1, 2)
            one_channel = by_token.viewed((*by_token.shape, 1), (*by_token.strides, 1))
            params.sources[index] = Source(Rows.of(stack.select(0, 0).with_axes(4)), Rows.of(one_channel))
        params.out_step, params.lse_step = (stacks[0].strides[0] * stacks[0].itemsize for stacks in (outs, lses))
        params.source_count, params.stacked = len(outs), outs[0].shape[0]
        params.out, params.lse, params.units = out.address, lse.address, out.shape[3] * out.itemsize // 16
        params.batch, params.tokens, params.heads = out.shape[:3]
        builder.launch(params, Launch(merge_program(out.dtype), ceil_div(lse.numel() * params.units, _THREADS)))
        return result, lse

    def in_pytorch(self, problem: Stacks, call: MergeCall, tensors: Tensors) -> Results:
        outs, lses = (stack.detach() for stack in call.stacked())
        weights, empty = lses.softmax(0).mT[..., None], (lses == -torch.inf).mT[..., None]
        return torch.where(empty, 0, weights * outs).sum(0).to(outs.dtype).contiguous(), lses.logsumexp(0).contiguous()

    def fake(self, call: MergeCall) -> Results:
        return tuple([stack.new_empty(stack.shape[1:]) for stack in call.stacked()])

    def differentiable_fields(self, call: MergeCall) -> Collection[str]:
        return "outs", "lses", "listed"

    def gradients(self, call: MergeCall, results: Results, grads: Results, needs: MergeCall) -> dict[str, Any]:
        (out, lse), (outs, lses) = results, call.stacked()
        dout, dlse = (torch.zeros_like(x) if grad is None else grad for x, grad in zip(results, grads, strict=True))
        present = lses != -torch.inf
        weights = (lses - lse).exp().where(present, 0)
        douts = (weights.mT[..., None] * dout).to(outs.dtype)
        dlses = (weights * (((outs.float() - out) * dout).sum(-1).mT + dlse)).where(present, 0)
        return {"listed": (*douts, *dlses)} if call.listed else {"outs": douts, "lses": dlses}

    def axes(self, call: MergeCall) -> tuple[dict[str, Axes], tuple[Axes, ...]]:
        is_dense = call.listed[0].ndim == 4 if call.outs is None else call.outs.ndim == 5
        out, lse = Axes(-4 if is_dense else None, -2), Axes(-3 if is_dense else None, -2)
        return {"outs": out, "lses": lse}, (out, lse)

    def through_operator(self, call: MergeCall) -> Results:
        """Only stacks can be sharded, as listed tensors have no axes of their own."""
        return self.operator(MergeCall(*call.stacked()) if any(is_sharded(x) for x in call.listed) else call)


MERGE = Merge()
