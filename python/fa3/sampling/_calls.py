"""The two sampling operations: their checks, and their random numbers, which PyTorch draws."""

from typing import Any, NamedTuple

import torch

from .._base.checks import (
    check_device,
    check_dtype,
    check_same_device,
    check_scale,
    check_tensor,
    is_integer,
    reads_values,
    type_name,
)
from .._base.dtypes import FLOATS, INTEGERS
from .._base.operation import Operation, Planned
from .._base.plan import PlanBuilder, Results
from .._base.sharding import Axes
from .._base.spec import Spec, Tensors
from ._cpu import chain_on_cpu, filter_on_cpu
from ._kernels import plan_chain, plan_filter

TopK = int | torch.Tensor
TopP = float | torch.Tensor
NO_TOP_K, NO_TOP_P = 0, 1.0
_MOST_TOKENS, _MOST_ROWS = 2**24, 2**27


def draw(probs: Any, top_k: Any, top_p: Any, generator: Any) -> torch.Tensor:
    return FILTER.execute(FilterCall(probs, top_k, top_p, _uniforms("probs", probs, generator)))[0]


def renormalize(probs: Any, top_k: Any, top_p: Any) -> torch.Tensor:
    return FILTER.execute(FilterCall(probs, top_k, top_p, None))[0]


def verify_chain(draft: Any, tokens: Any, target: Any, generator: Any) -> torch.Tensor:
    return CHAIN.execute(ChainCall(draft, tokens, target, _uniforms("target_probs", target, generator)))[0]


def _uniforms(name: str, probs: Any, generator: Any) -> torch.Tensor:
    """One for each row, of 53 bits: with 24, the rarest tokens of a large vocabulary would never come."""
    check_tensor(name, probs)
    if generator is None:
        return torch.rand(probs.shape[:-1], dtype=torch.float64, device=probs.device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {type(generator).__name__}")
    if generator.device.type != probs.device.type:
        raise ValueError(
            f"generator is on {generator.device}, but must be on the probabilities' device, {probs.device}"
        )
    return torch.rand(probs.shape[:-1], dtype=torch.float64, device=probs.device, generator=generator)


class FilterCall(NamedTuple):
    probs: torch.Tensor
    top_k: TopK
    top_p: TopP
    uniforms: torch.Tensor | None  # to draw with; without them the result is the renormalised probabilities


class Filter(Operation[FilterCall]):
    name, call_type = "filter_probs", FilterCall

    def check(self, call: Any) -> Any:
        probs, top_k, top_p, uniforms = call
        _check_probs("probs", probs, ("batch", "vocabulary"))
        if isinstance(top_k, Spec):
            _check_per_row("top_k", top_k, probs, INTEGERS)
        elif is_integer(top_k):
            top_k = min(int(top_k), _MOST_TOKENS)
            _check_values("", top_k, NO_TOP_P)
        else:
            raise TypeError(f"top_k must be an integer or a tensor, got {type_name(top_k)}")
        if isinstance(top_p, Spec):
            _check_per_row("top_p", top_p, probs, (*FLOATS, torch.float64))
        else:
            top_p = check_scale("top_p", top_p)
            _check_values("", NO_TOP_K, top_p)
        return FilterCall(probs, top_k, top_p, uniforms)

    def plan(self, problem: Any, builder: PlanBuilder) -> tuple[Spec] | None:
        probs, top_k, top_p, uniforms = problem
        return (plan_filter(probs, top_k, top_p, uniforms, builder),) if probs.shape[0] else None

    def run(self, planned: Planned, call: FilterCall, tensors: Tensors) -> Results:
        by_row = isinstance(call.top_k, torch.Tensor) or isinstance(call.top_p, torch.Tensor)
        if by_row and reads_values(call.probs):
            top_k, top_p = (x.expand(len(call.probs)).tolist() for x in _as_tensors(planned.problem, tensors))
            for row, values in enumerate(zip(top_k, top_p, strict=True)):
                _check_values(f"[{row}]", *values)
        return super().run(planned, call, tensors)

    def in_pytorch(self, problem: Any, call: FilterCall, tensors: Tensors) -> Results:
        top_k, top_p = _as_tensors(problem, tensors)
        return (filter_on_cpu(call.probs, top_k, top_p, call.uniforms),) if len(call.probs) else self.fake(call)

    def fake(self, call: FilterCall) -> Results:
        probs = call.probs
        return (
            probs.new_empty(probs.shape)
            if call.uniforms is None
            else probs.new_empty(probs.shape[0], dtype=torch.int32),
        )

    def axes(self, call: FilterCall) -> tuple[dict[str, Axes], tuple[Axes, ...]]:
        by_row = dict.fromkeys(("top_k", "top_p", "uniforms"), Axes(-1))
        return {"probs": Axes(-2), **by_row}, (Axes(-2 if call.uniforms is None else -1),)


class ChainCall(NamedTuple):
    draft_probs: torch.Tensor
    draft_token_ids: torch.Tensor
    target_probs: torch.Tensor
    uniforms: torch.Tensor


class Chain(Operation[ChainCall]):
    name, call_type = "verify_chain", ChainCall

    def check(self, call: Any) -> Any:
        draft, tokens, target, _ = call
        _check_probs("draft_probs", draft, ("batch", "n", "vocabulary"))
        _check_probs("target_probs", target, ("batch", "n + 1", "vocabulary"))
        check_tensor("draft_token_ids", tokens)
        batch, drafted, vocabulary = draft.shape
        for name, tensor, shape, dtypes in (
            ("draft_token_ids", tokens, (batch, drafted), INTEGERS),
            ("target_probs", target, (batch, drafted + 1, vocabulary), (draft.dtype,)),
        ):
            check_same_device(name, tensor.device, draft.device, "draft_probs")
            if tensor.dtype not in dtypes:
                raise TypeError(f"{name} has dtype {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
            if tensor.shape != shape:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be {shape} to match draft_probs")
        return call

    def plan(self, problem: Any, builder: PlanBuilder) -> tuple[Spec] | None:
        draft, tokens, target, uniforms = problem
        return (plan_chain(draft, tokens, target, uniforms, builder),) if target.shape[0] else None

    def in_pytorch(self, problem: Any, call: ChainCall, tensors: Tensors) -> Results:
        return (chain_on_cpu(*call),) if len(call.target_probs) else self.fake(call)

    def fake(self, call: ChainCall) -> Results:
        return (call.target_probs.new_empty(call.target_probs.shape[:2], dtype=torch.int32),)


FILTER, CHAIN = Filter(), Chain()


def _as_tensors(problem: Any, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """Top-k and top-p, as the kernel reads them."""
    top_k, top_p = (x.bind(tensors) if isinstance(x, Spec) else x for x in problem[1:3])
    return torch.as_tensor(top_k, dtype=torch.int64, device="cpu"), torch.as_tensor(
        top_p, dtype=torch.float32, device="cpu"
    )


def _check_probs(name: str, probs: Any, axes: tuple[str, ...]) -> None:
    check_tensor(name, probs)
    check_dtype(name, probs.dtype, FLOATS)
    if probs.ndim != len(axes) or not 1 <= probs.shape[-1] <= _MOST_TOKENS or max(probs.shape) > _MOST_ROWS:
        raise ValueError(
            f"{name} has shape {tuple(probs.shape)}, but must be ({', '.join(axes)}), "
            f"with 1 to {_MOST_TOKENS} tokens and at most {_MOST_ROWS} rows"
        )
    check_device(name, probs.device)


def _check_per_row(name: str, setting: Spec, probs: Spec, dtypes: tuple[Any, ...]) -> None:
    check_same_device(name, setting.device, probs.device, "probs")
    check_dtype(name, setting.dtype, dtypes)
    if setting.shape not in ((), (1,), probs.shape[:1]):
        raise ValueError(
            f"{name} has shape {tuple(setting.shape)}, but must be a scalar or (batch,) = ({probs.shape[0]},)"
        )


def _check_values(place: str, top_k: int, top_p: float) -> None:
    if top_k < -1:
        raise ValueError(f"top_k{place} is {top_k}, but must be positive, or 0 or -1 to keep all tokens")
    if not 0 <= top_p <= 1:
        raise ValueError(f"top_p{place} is {top_p}, but must be from 0 to 1")
