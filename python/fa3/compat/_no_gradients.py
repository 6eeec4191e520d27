"""Upstream runs some calls that it cannot differentiate, also on tensors that require a gradient."""

from collections.abc import Callable
from typing import Any

import torch


class _FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, results: list[torch.Tensor], *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.what = what
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise NotImplementedError(f"fa3 has no gradients for {ctx.what}")


def wanting_gradients(*inputs: Any) -> list[torch.Tensor]:
    return [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad] if torch.is_grad_enabled() else []


def run_without_gradients(run: Callable[[], Any], inputs: list[torch.Tensor], what: str) -> Any:
    """The results stay tied to `inputs`, so that a backward pass raises where it would otherwise leave a part out."""
    with torch.no_grad():
        results = run()
    if isinstance(results, torch.Tensor):
        return _FailsInBackward.apply(what, [results], *inputs)[0]
    return _FailsInBackward.apply(what, list(results), *inputs)
