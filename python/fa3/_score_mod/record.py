"""A score_mod as text and a list of tensors, which an operator can take. torch.compile can follow all of `record`."""

import ast
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from .lower import lower
from .steps import INPUTS, Traced, input_kind

_BINARY = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


class Recorded(NamedTuple):
    text: str
    tensors: list[torch.Tensor]


class _Recorder(TorchFunctionMode):
    """Empty scalars stand for the function's arguments, and for what it makes of them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.values = [torch.empty((), dtype=input_kind(name), device=device) for name in INPUTS]
        self.calls: list[str] = []
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = f"{function.__name__}", kwargs or {}  # formatted, or torch.compile may not see a string
        operands = [
            each for value in (*args, *kwargs.values()) for each in (value if isinstance(value, tuple) else (value,))
        ]
        if name == "__get__" or all(self.number_of(each) < 0 for each in operands):
            return function(*args, **kwargs)
        # Running it on ones gives the result's dtype.
        result = (
            args[0]
            if name == "__getitem__"
            else function(*[_one(each) for each in args], **{key: _one(each) for key, each in kwargs.items()})
        )
        if not isinstance(result, torch.Tensor):
            raise NotImplementedError(f"score_mod uses `{name}` on a traced value, which fa3 cannot compile")
        spelling = name.strip("_")
        in_place = (name.endswith("_") and not name.endswith("__")) or (spelling[0] == "i" and spelling[1:] in _BINARY)
        if spelling[0] in "ir" and spelling[1:] in _BINARY:
            spelling, args = spelling[1:], args[::-1] if spelling[0] == "r" else args
        named = "".join([f"'{key}': {self.write(each)}," for key, each in kwargs.items()])
        self.calls.append(f"('{spelling}', {function is torch.Tensor.where}, {self.write(tuple(args))}, {{{named}}}),")
        self.values.append(args[0] if in_place else torch.empty((), dtype=result.dtype, device=self.device))
        return self.values[-1]

    def number_of(self, value: Any) -> int:
        found = (
            [number for number, each in enumerate(self.values) if each is value]
            if isinstance(value, torch.Tensor)
            else []
        )
        return found[-1] if found else -1

    def write(self, value: Any) -> str:
        """A Python literal, in which a list tags what is none."""
        if self.number_of(value) >= 0:
            return f"['value', {self.number_of(value)}]"
        if isinstance(value, torch.Tensor):
            known = [index for index, tensor in enumerate(self.tensors) if tensor is value]
            if not known:
                self.tensors.append(value)
            return f"['tensor', {known[0] if known else len(self.tensors) - 1}]"
        if isinstance(value, tuple):
            return "(" + "".join([self.write(each) + "," for each in value]) + ")"
        if isinstance(value, torch.dtype):
            return f"['dtype', '{value}']"
        if value is None or isinstance(value, bool):
            return f"{value}"
        if isinstance(value, (str, torch.device)):
            return f"'{value}'"
        if isinstance(value, (int, numbers.Integral)):
            return f"{guard_scalar(int(value))}"
        if isinstance(value, (float, numbers.Real)):
            return f"['float', '{guard_scalar(float(value))}']"
        raise NotImplementedError(f"score_mod uses a {type(value).__name__}, which fa3 cannot compile")


def _one(value: Any) -> Any:
    return torch.ones((), dtype=value.dtype, device="cpu") if isinstance(value, torch.Tensor) else value


def record(score_mod: Callable[..., Any], device: torch.device) -> Recorded:
    recorder = _Recorder(device)
    with recorder:
        score = score_mod(*recorder.values)
    result = recorder.write(score)
    return Recorded("((" + "".join(recorder.calls) + f"), {result})", recorder.tensors)


@functools.lru_cache(maxsize=512)
def _graph_of(text: str, tensors: int) -> tuple[fx.Graph, list[fx.Node], Any]:
    graph, (calls, result) = fx.Graph(), ast.literal_eval(text)
    values, captured = (
        [graph.placeholder(name) for name in INPUTS],
        [graph.placeholder("captured") for _ in range(tensors)],
    )
    readers: dict[str, Callable[[Any], Any]] = {
        "value": values.__getitem__,
        "tensor": captured.__getitem__,
        "float": float,
    }
    readers["dtype"] = lambda name: getattr(torch, name.removeprefix("torch."))

    def read(value: Any) -> Any:
        if isinstance(value, list):
            return readers[value[0]](value[1])
        return tuple(map(read, value)) if isinstance(value, tuple) else value

    for spelling, is_method, args, kwargs in calls:
        target: Any = spelling if is_method else type(spelling, (), {})  # only its name is read
        kind, named = (
            "call_method" if is_method else "call_function",
            {name: read(each) for name, each in kwargs.items()},
        )
        values.append(graph.create_node(kind, target, read(args), named))
    return graph, captured, read(result)


def replay(recorded: Recorded, device: torch.device) -> Traced:
    graph, captured, result = _graph_of(recorded.text, len(recorded.tensors))
    return lower(graph, dict(zip(captured, recorded.tensors, strict=True)), result, device)
