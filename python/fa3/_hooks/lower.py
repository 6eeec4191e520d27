"""From a tape, with PyTorch's many spellings, its type promotion and its in-place operations, to typed steps."""

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .steps import INPUTS, KINDS, OPERATIONS, Rule, Step, input_kind, kind_of, unsupported

BINARY_OPERATORS = (
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
TensorType = tuple[tuple[int, ...], torch.dtype]  # a captured tensor's shape and dtype
_LARGEST_UNROLLED_POWER = 16
_ALIASES = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **{"floordiv": "floor_divide", "mod": "remainder", "multiply": "mul", "subtract": "sub", "negative": "neg"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
    **{
        "min": "minimum",
        "max": "maximum",
        "clip": "clamp",
        "absolute": "abs",
        "positive": "pos",
        "type": "to",
        "type_as": "to",
    },
}
_CASTS = {"bool": torch.bool, "int": torch.int32, "long": torch.int64}
_CASTS |= dict.fromkeys(("float", "double", "half", "bfloat16"), torch.float32)


class Value(NamedTuple):
    step: int
    kind: torch.dtype


class _Indexed(NamedTuple):
    """A captured tensor with some of its indices."""

    number: int  # on the tape
    shape: tuple[int, ...]
    dtype: torch.dtype
    indices: tuple[Any, ...] = ()


class Lowered(NamedTuple):
    steps: tuple[Step, ...]
    tensors: tuple[int, ...]  # the tape's numbers for those that the steps load


class Lowering:
    def __init__(self) -> None:
        self.steps = [Step("input", input_kind(name), (), name) for name in INPUTS]
        self.tensors: list[int] = []

    def emit(self, op: str, kind: torch.dtype, *operands: Value, detail: Any = None) -> Value:
        self.steps.append(Step(op, kind, tuple(operand.step for operand in operands), detail))
        return Value(len(self.steps) - 1, kind)

    def scalar(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        if isinstance(value, _Indexed):
            return self.load(value)
        if isinstance(value, float):
            return self.emit("constant", torch.float32, detail=repr(float(value)))
        if isinstance(value, int) and abs(value) < 2**63:
            kind = torch.bool if isinstance(value, bool) else torch.int32 if abs(value) < 2**31 else torch.int64
            return self.emit("constant", kind, detail=repr(int(value)))
        raise unsupported(f"{value!r} as a number")

    def cast(self, value: Any, kind: torch.dtype) -> Value:
        scalar = self.scalar(value)
        return scalar if scalar.kind == kind else self.emit("cast", kind, scalar)

    def promote(self, values: tuple[Any, ...], least: torch.dtype) -> list[Value]:
        scalars = [self.scalar(value) for value in values]
        kind = max(least, *(scalar.kind for scalar in scalars), key=KINDS.index)
        return [self.cast(scalar, kind) for scalar in scalars]

    def load(self, indexed: _Indexed) -> Value:
        number, shape, dtype, indices = indexed
        if len(indices) != len(shape) and (indices or any(size != 1 for size in shape)):
            raise unsupported(f"a tensor of shape {shape} with {len(indices)} indices")
        scalars = [self.scalar(index) for index in indices]
        if wrong := [scalar.kind for scalar in scalars if scalar.kind not in (torch.int32, torch.int64)]:
            raise unsupported(f"an index of dtype {wrong[0]}")
        if number not in self.tensors:
            self.tensors.append(number)
        return self.emit("load", kind_of(dtype), *scalars, detail=(self.tensors.index(number), dtype))

    def operate(self, name: str, *values: Any) -> Value:
        rule = OPERATIONS[name].rule
        if rule is Rule.TRUTHS:
            return self.emit(name, torch.bool, *(self.cast(value, torch.bool) for value in values))
        operands = self.promote(values, {Rule.FLOATS: torch.float32, Rule.BITS: torch.bool}.get(rule, torch.int32))
        kind = operands[0].kind
        if rule is Rule.BITS and kind == torch.float32:
            raise unsupported(f"{name} on a float")
        if name == "bitwise_not" and kind == torch.bool:
            name = "logical_not"
        return self.emit(name, torch.bool if rule is Rule.COMPARED else kind, *operands)

    def call(self, spelling: str, is_method: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = _ALIASES.get(spelling, spelling)
        if name == "where" and is_method and len(args) > 1:
            args = (args[1], args[0], *args[2:])
        if composite := getattr(Lowering, f"call_{name}", None):
            if _accepts(composite, 1 + len(args), tuple(kwargs)):
                return composite(self, *args, **kwargs)
        elif name in _CASTS and len(args) == 1 and not kwargs:
            return self.cast(args[0], _CASTS[name])
        elif name in OPERATIONS and len(args) == OPERATIONS[name].arity and not kwargs:
            # With a number, torch.min and torch.max reduce a dimension.
            if spelling not in ("min", "max") or not isinstance(args[1], int):
                return self.operate(name, *args)
        elif name not in OPERATIONS:
            raise unsupported(f"`{spelling}`")
        raise unsupported(f"`{spelling}` with {len(args)} arguments{''.join(f' and `{key}`' for key in kwargs)}")

    # The operations that are made of others, with PyTorch's names for their arguments.

    def call_getitem(self, source: Any, index: Any) -> _Indexed:
        if not isinstance(source, _Indexed):
            raise unsupported("an index into a traced value")
        return source._replace(indices=source.indices + (index if type(index) is tuple else (index,)))

    def call_to(self, value: Any, dtype: Any = None, device: Any = None) -> Value:
        dtype = device if isinstance(dtype, str) else dtype  # as in `to(device, dtype)`
        if dtype is None:
            return self.scalar(value)
        return self.cast(value, kind_of(dtype) if isinstance(dtype, torch.dtype) else self.scalar(dtype).kind)

    def call_where(self, condition: Any, input: Any, other: Any) -> Value:
        choices = self.promote((input, other), torch.bool)
        return self.emit("where", choices[0].kind, self.cast(condition, torch.bool), *choices)

    def call_masked_fill(self, input: Any, mask: Any, value: Any) -> Value:
        return self.call_where(mask, self.call_to(value, input), input)

    def call_clamp(self, input: Any, min: Any = None, max: Any = None) -> Any:
        raised = input if min is None else self.operate("maximum", input, min)
        return raised if max is None else self.operate("minimum", raised, max)

    def call_clamp_min(self, input: Any, min: Any) -> Any:
        return self.call_clamp(input, min)

    def call_clamp_max(self, input: Any, max: Any) -> Any:
        return self.call_clamp(input, max=max)

    def call_relu(self, input: Any, inplace: bool = False) -> Value:
        if inplace:
            raise unsupported("`relu` in place")
        return self.operate("maximum", input, 0)

    def call_log_sigmoid(self, input: Any) -> Value:
        """Neither branch overflows, and each has the right slope at zero, which `abs` would not."""
        is_positive = self.operate("gt", input, 0.0)
        exponent = self.call_where(is_positive, self.operate("neg", input), input)
        rest = self.operate("log1p", self.operate("exp", exponent))
        return self.operate("sub", self.call_where(is_positive, 0.0, input), rest)

    def call_softplus(self, input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
        scaled = self.operate("mul", input, beta)
        smooth = self.operate("div", self.call_log_sigmoid(self.operate("neg", scaled)), self.operate("neg", beta))
        return self.call_where(self.operate("gt", scaled, threshold), input, smooth)

    def call_square(self, input: Any) -> Value:
        return self.call_pow(input, 2)

    def call_pos(self, input: Any) -> Any:
        return input

    def call_div(self, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
        if rounding_mode not in (None, "floor"):
            raise unsupported(f"`div` with rounding_mode={rounding_mode!r}")
        return self.operate("floor_divide" if rounding_mode else "div", input, other)

    def call_pow(self, input: Any, exponent: Any) -> Value:
        if not isinstance(exponent, int | float) or exponent not in range(1, _LARGEST_UNROLLED_POWER + 1):
            return self.operate("pow", input, exponent)
        result = base = self.promote((input, exponent), torch.int32)[0]
        for _ in range(int(exponent) - 1):
            result = self.operate("mul", result, base)
        return result

    def call_full_like(self, input: Any, fill_value: Any, *, dtype: Any = None) -> Value:
        return self.call_to(fill_value, input if dtype is None else dtype)

    def call_zeros_like(self, input: Any, *, dtype: Any = None) -> Value:
        return self.call_full_like(input, 0, dtype=dtype)

    def call_ones_like(self, input: Any, *, dtype: Any = None) -> Value:
        return self.call_full_like(input, 1, dtype=dtype)

    def call_new_full(self, input: Any, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Value:
        if size != ():
            raise unsupported(f"a new tensor of size {size}")
        return self.call_full_like(input, fill_value, dtype=dtype)

    def call_new_zeros(self, input: Any, size: Any, *, dtype: Any = None, device: Any = None) -> Value:
        return self.call_new_full(input, size, 0, dtype=dtype)

    def call_new_ones(self, input: Any, size: Any, *, dtype: Any = None, device: Any = None) -> Value:
        return self.call_new_full(input, size, 1, dtype=dtype)


@functools.cache
def _accepts(function: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _read_name(spelling: str) -> tuple[str, bool, bool]:
    """The operation's name, whether its operands are swapped, as in `__rsub__`, and whether it is in place."""
    name = spelling.strip("_")
    if name[0] in "ri" and name[1:] in BINARY_OPERATORS:
        return name[1:], name[0] == "r", name[0] == "i"
    return name, False, spelling.endswith("_") and not spelling.endswith("__")


def is_in_place(spelling: str) -> bool:
    return _read_name(spelling)[2]


class _Player:
    """Goes through a tape. Each tensor of the hook is a cell, whose value an in-place operation replaces."""

    def __init__(self, text: str, tensors: tuple[TensorType, ...]) -> None:
        calls, result, *first_indices = ast.literal_eval(text)
        self.lowering, self._tensors = Lowering(), tensors
        self._cells: list[list[Any]] = [[Value(number, input_kind(name))] for number, name in enumerate(INPUTS)]
        for cell, first in zip(self._cells[1:], first_indices, strict=False):
            cell[0] = self.lowering.operate("add", cell[0], first)
        for call in calls:
            self._cells.append(self._play(*call))
        self.result = self.lowering.scalar(self._read(result))

    def _play(self, spelling: str, is_method: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        name, swapped, in_place = _read_name(spelling)
        operands = self._read(args[::-1] if swapped else args)
        result = self.lowering.call(name, is_method, operands, {key: self._read(each) for key, each in kwargs.items()})
        own = self._cells[args[0]] if args and type(args[0]) is int else None
        if not in_place:  # a cast to a tensor's own dtype returns that very tensor
            return own if own and result is own[0] and _ALIASES.get(name, name) in (*_CASTS, "to", "pos") else [result]
        if own is None:
            raise unsupported(f"`{spelling}` to change a captured tensor")
        kind, found = self.lowering.scalar(own[0]).kind, self.lowering.scalar(result).kind
        if not torch.can_cast(found, kind):
            raise unsupported(f"`{spelling}` to put a {found} in a {kind}")
        own[0] = self.lowering.cast(result, kind)
        return own

    def _read(self, literal: Any) -> Any:
        match literal:
            case bool():
                return literal
            case int():
                return self._cells[literal][0]
            case tuple():
                return tuple(map(self._read, literal))
            case ["tensor", number]:
                return _Indexed(number, *self._tensors[number])
            case ["dtype", name]:
                return getattr(torch, name.removeprefix("torch."))
            case [tag, number]:
                return float(number) if tag == "float" else number
        return literal


@functools.lru_cache(maxsize=512)
def lower(text: str, tensors: tuple[TensorType, ...]) -> Lowered:
    player = _Player(text, tensors)
    player.lowering.emit("cast", torch.float32, player.result)
    return Lowered(tuple(player.lowering.steps), tuple(player.lowering.tensors))


@functools.lru_cache(maxsize=512)
def kind_on_tape(text: str, tensors: tuple[TensorType, ...]) -> torch.dtype:
    """The dtype of the result of a tape that is still being written."""
    return _Player(text, tensors).result.kind
