"""Traces a score_mod with torch.fx."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.proxy import GraphAppendingTracer, TraceError

from .lower import lower
from .record import Recorded, replay
from .steps import INPUTS, Traced, input_kind

ScoreMod = Callable[..., Any]


class _Tracer(GraphAppendingTracer):
    """Unlike fx.symbolic_trace it patches nothing, so it is quick enough for every call, and safe in threads."""

    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.tensors: dict[fx.Node, torch.Tensor] = {}

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, numbers.Real) and not isinstance(a, int | float):  # NumPy's scalars
            return int(a) if isinstance(a, numbers.Integral) else float(a)
        if not isinstance(a, torch.Tensor):
            return super().create_arg(a)
        node = next((node for node, tensor in self.tensors.items() if tensor is a), None)
        if node is None:
            node = self.graph.placeholder("captured")
            self.tensors[node] = a
        return node


def trace(score_mod: Any, device: torch.device) -> Traced:
    """A function can come to read other tensors or numbers, so nothing about it is remembered."""
    if isinstance(score_mod, Recorded):
        return replay(score_mod, device)
    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function of {INPUTS}, got {type(score_mod).__name__}")
    tracer = _Tracer()
    inputs = [fx.Proxy(tracer.graph.placeholder(name), tracer) for name in INPUTS]
    for name, proxy in zip(INPUTS, inputs, strict=True):  # real ones, for torch.finfo and torch.tensor
        vars(proxy).update(dtype=input_kind(name), device=device)
    try:
        result = tracer.create_arg(score_mod(*inputs))
    except TraceError as error:
        raise NotImplementedError(
            "score_mod uses a traced value in `if`, `and`, `or`, `not`, `min`, `max` or a loop. "
            "Use torch.where, &, |, ~, torch.minimum and torch.maximum"
        ) from error
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise _explain(score_mod, error) from error
    return lower(tracer.graph, tracer.tensors, result, device)


def _explain(score_mod: ScoreMod, error: Exception) -> Exception:
    try:
        inspect.signature(score_mod).bind(*INPUTS)
    except (TypeError, ValueError):
        return TypeError(f"score_mod must take the five arguments {INPUTS}, but: {error}")
    lines = [frame.code_context[0].strip() for frame in inspect.trace()[1:2] if frame.code_context]
    return NotImplementedError(
        f"score_mod could not be traced{''.join(f' at `{line}`' for line in lines)}: {error}. "
        "Its arguments stand for tensors, so use torch's functions on them, not those of math or NumPy"
    )
