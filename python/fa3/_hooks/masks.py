"""A mask function is recorded and compiled as a hook that ignores the score."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._base.spec import Spec
from .bound import BoundHook, bind
from .cpp import Hook, write_hook
from .record import record
from .steps import INPUTS

MaskMod = Callable[..., Any]
PREFIX = "mask_"  # of its kernel parameters


@contextlib.contextmanager
def _errors_naming_the_mask() -> Iterator[None]:
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        error.args = (str(error).replace("score_mod", "mask").replace("a score", "a boolean"),)
        raise


def record_mask(function: MaskMod, like: Any, listed: tuple[torch.Tensor, ...]) -> tuple[str, tuple[torch.Tensor, ...]]:
    """The tape's text, and the `listed` tensors with those that it adds."""
    with _errors_naming_the_mask():
        return record(lambda _, batch, head, query, key: function(batch, head, query, key), like, listed)


def bind_mask(text: str, listed: tuple[Spec, ...], device: torch.device) -> BoundHook:
    with _errors_naming_the_mask():
        function = bind(text, listed, device)
    if (kind := function.steps[function.steps[-1].operands[0]].kind) != torch.bool:
        raise TypeError(f"mask returns {kind}, but must return a boolean; change scores with score_mod")
    return function


def write_mask(function: BoundHook) -> Hook:
    return write_hook(function.steps, "UserMaskMod", PREFIX)


def reads(function: BoundHook, name: str) -> bool:
    """Whether it uses one of its arguments."""
    return any(INPUTS.index(name) in step.operands for step in function.steps)
