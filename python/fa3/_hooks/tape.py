"""The tape: a hook's operations as text, and the tensors that it reads. What the operations mean is left to lower.py.

The text is a Python literal, `calls, result`. A call is `(name, is_method, arguments, keywords)`. An integer there is
one of the hook's five arguments or the result of an earlier call, and a list tags a number, a dtype or a tensor.
Text is quick to write and to compare, and an operator can take it.
"""

import numbers
from typing import Any

import torch

from .steps import INPUTS, unsupported


class Traced:
    """One of the hook's arguments, or something that it made of them."""

    __slots__ = ("tape", "text")
    tape: "Tape"
    text: str  # its number


class Tape:
    """torch.compile can follow all of it."""

    __slots__ = ("calls", "like", "tensors")

    def __init__(self, like: Any, listed: tuple[torch.Tensor, ...]) -> None:
        self.like = like  # a tensor on the hook's device
        self.calls: list[str] = []
        self.tensors: list[torch.Tensor] = [*listed]

    def add(self, name: str, is_method: bool, arguments: Any, keywords: Any = None) -> str:
        """Returns the number of the call's result."""
        named = "".join([f"'{key}':{self.write(each)}," for key, each in keywords.items()]) if keywords else ""
        written = ""
        for each in arguments:
            written += f"{each.text if isinstance(each, Traced) else self.write(each)},"
        self.calls.append(f"('{name}',{is_method},({written}),{{{named}}}),")
        return f"{_LAST_INPUT + len(self.calls)}"

    def add_operator(self, name: str, first: Traced, second: Any) -> str:
        """`add` for the most common calls, in less time."""
        self.calls.append(f"('{name}',True,({first.text},{self.write(second)}),{{}}),")
        return f"{_LAST_INPUT + len(self.calls)}"

    def text(self, result: Any) -> str:
        if not isinstance(result, _SCORES):
            raise TypeError(f"score_mod must return a score, got {type(result).__name__}")
        return f"({''.join(self.calls)}),{self.write(result)}"

    def write(self, value: Any) -> str:
        if isinstance(value, Traced):
            return value.text
        if isinstance(value, torch.Tensor):
            for number, known in enumerate(self.tensors):
                if known is value:
                    return _write_tensor(number)
            self.tensors.append(value)
            return _write_tensor(len(self.tensors) - 1)
        if isinstance(value, tuple):
            return "(" + "".join([f"{self.write(each)}," for each in value]) + ")"
        if value is None or isinstance(value, bool):
            return f"{value}"
        if isinstance(value, (int, float, numbers.Real)):
            return _write_number(value)
        if isinstance(value, torch.dtype):
            return f"['dtype','{value}']"
        if isinstance(value, (str, torch.device)):
            return repr(f"{value}")
        raise unsupported(f"a {type(value).__name__}")


_LAST_INPUT = len(INPUTS) - 1
_SCORES = (Traced, torch.Tensor, int, float, numbers.Real)


def _write_tensor(number: int) -> str:
    return f"['tensor',{number}]"


def _write_number(value: Any) -> str:
    if isinstance(value, bool):
        return f"{value}"
    if isinstance(value, (int, numbers.Integral)):
        return f"['int',{int(value)}]"
    return f"['float','{float(value)}']"


def is_host_scalar(tensor: torch.Tensor) -> bool:
    """One that needs a gradient stays a tensor, which the checks then refuse."""
    is_learned = tensor.requires_grad and torch.is_grad_enabled()
    return tensor.ndim == 0 and tensor.is_cpu and not tensor.is_complex() and not is_learned


def with_host_scalars_read(text: str, tensors: tuple[torch.Tensor, ...]) -> tuple[str, tuple[torch.Tensor, ...]]:
    """PyTorch lets a CPU tensor with no axes meet CUDA tensors. No kernel could read one, so it becomes a number."""
    kept: list[torch.Tensor] = []
    for number, tensor in enumerate(tensors):
        is_number = is_host_scalar(tensor)
        text = text.replace(
            _write_tensor(number), _write_number(tensor.item()) if is_number else _write_tensor(len(kept))
        )
        kept += [] if is_number else [tensor]
    return text, tuple(kept)


def shifted(text: str, first_batch: int, first_head: int) -> str:
    """For a shard, whose hook must see the indices of the whole."""
    return f"{text},{first_batch},{first_head}"
