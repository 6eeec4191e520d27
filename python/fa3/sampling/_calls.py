"""The sampling operations: their checks, and their random numbers, which PyTorch draws."""

from typing import Any, NamedTuple

import torch

from .._base.checks import check_device, check_dtype, check_same_device, check_tensor
from .._base.dtypes import FLOATS, INTEGERS
from .._base.operation import Operation, Planned
from .._base.plan import PlanBuilder, Results
from .._base.sharding import Axes
from .._base.spec import Spec, Tensors
from ._cpu import chain_on_cpu, draw_on_cpu, filter_on_cpu
from ._kernels import plan_chain, plan_draw, plan_filter
from ._settings import MOST_TOKENS, NO_TOP_K, NO_TOP_P, Count, Share, by_row, check_settings, check_values_by_row

_MOST_ROWS = 2**27


def draw(call: "DrawCall", generator: Any) -> torch.Tensor:
    if call.seed is None:
        call = call._replace(uniforms=_uniforms(_name_of_values(call), call.values, generator))
    elif generator is not None:
        raise ValueError("generator is given together with seed, but only one of them can make the random numbers")
    return DRAW.execute(call)[0]


def renormalize(probs: Any, top_k: Any, top_p: Any) -> torch.Tensor:
    return FILTER.execute(FilterCall(probs, top_k, top_p))[0]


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


class DrawCall(NamedTuple):
    values: torch.Tensor  # logits if there is a temperature, and otherwise probabilities
    top_k: Count = NO_TOP_K
    top_p: Share = NO_TOP_P
    min_p: Share = 0.0
    filter_apply_order: str = "top_k_first"
    seed: torch.Tensor | None = None
    position: torch.Tensor | None = None
    temperature: float | torch.Tensor | None = None
    uniforms: torch.Tensor | None = None  # where there is no seed


def _name_of_values(call: DrawCall) -> str:
    return "probs" if call.temperature is None else "logits"


class Draw(Operation[DrawCall]):
    name, call_type = "draw_tokens", DrawCall

    def argument_name(self, call: DrawCall, field: str) -> str:
        return _name_of_values(call) if field == "values" else field

    def check(self, call: Any) -> Any:
        _check_probs(_name_of_values(call), call.values, ("batch", "vocabulary"))
        if not isinstance(order := call.filter_apply_order, str) or order not in ("top_k_first", "joint"):
            raise ValueError(f'filter_apply_order is {order!r}, but must be "top_k_first" or "joint"')
        if call.position is not None and call.seed is None:
            raise ValueError("position is given, but means something only together with seed")
        return check_settings(call, _name_of_values(call))

    def plan(self, problem: Any, builder: PlanBuilder) -> tuple[Spec] | None:
        return (plan_draw(problem, builder),) if problem.values.shape[0] else None

    def run(self, planned: Planned, call: DrawCall, tensors: Tensors) -> Results:
        check_values_by_row(call)
        return super().run(planned, call, tensors)

    def in_pytorch(self, problem: Any, call: DrawCall, tensors: Tensors) -> Results:
        return (draw_on_cpu(by_row(problem, call)),) if len(call.values) else self.fake(call)

    def fake(self, call: DrawCall) -> Results:
        return (call.values.new_empty(call.values.shape[0], dtype=torch.int32),)

    def axes(self, call: DrawCall) -> tuple[dict[str, Axes], tuple[Axes, ...]]:
        return dict.fromkeys(call._fields, Axes(-1)) | {"values": Axes(-2)}, (Axes(-1),)


class FilterCall(NamedTuple):
    probs: torch.Tensor
    top_k: Count
    top_p: Share


class Filter(Operation[FilterCall]):
    name, call_type = "filter_probs", FilterCall

    def check(self, call: Any) -> Any:
        _check_probs("probs", call.probs, ("batch", "vocabulary"))
        return check_settings(call, "probs")

    def plan(self, problem: Any, builder: PlanBuilder) -> tuple[Spec] | None:
        return (plan_filter(problem, builder),) if problem.probs.shape[0] else None

    def run(self, planned: Planned, call: FilterCall, tensors: Tensors) -> Results:
        check_values_by_row(call)
        return super().run(planned, call, tensors)

    def in_pytorch(self, problem: Any, call: FilterCall, tensors: Tensors) -> Results:
        return (filter_on_cpu(*by_row(problem, call)),) if len(call.probs) else self.fake(call)

    def fake(self, call: FilterCall) -> Results:
        return (call.probs.new_empty(call.probs.shape),)

    def axes(self, call: FilterCall) -> tuple[dict[str, Axes], tuple[Axes, ...]]:
        return {"probs": Axes(-2), "top_k": Axes(-1), "top_p": Axes(-1)}, (Axes(-2),)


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


DRAW, FILTER, CHAIN = Draw(), Filter(), Chain()


def _check_probs(name: str, probs: Any, axes: tuple[str, ...]) -> None:
    check_tensor(name, probs)
    check_dtype(name, probs.dtype, FLOATS)
    if probs.ndim != len(axes) or not 1 <= probs.shape[-1] <= MOST_TOKENS or max(probs.shape) > _MOST_ROWS:
        raise ValueError(
            f"{name} has shape {tuple(probs.shape)}, but must be ({', '.join(axes)}), "
            f"with 1 to {MOST_TOKENS} tokens and at most {_MOST_ROWS} rows"
        )
    check_device(name, probs.device)
