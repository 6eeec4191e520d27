"""From an fx graph, with PyTorch's many spellings and its type promotion, to typed steps."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from .._checks import check_dtype, check_same_device, check_tensor
from .._kernels.forward_params import MAX_CAPTURED_DIMS
from .steps import INPUTS, KINDS, OPERATIONS, STORED_TYPES, Rule, Step, Traced, input_kind, kind_of

_MOST_TENSORS = 16
_LARGEST_UNROLLED_POWER = 16
_ALIASES = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **{"floordiv": "floor_divide", "mod": "remainder", "multiply": "mul", "subtract": "sub", "negative": "neg"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
    **{"min": "minimum", "max": "maximum", "clip": "clamp", "absolute": "abs", "type": "to", "type_as": "to"},
}
_CASTS = {"bool": torch.bool, "int": torch.int32, "long": torch.int64}
_CASTS |= dict.fromkeys(("float", "double", "half", "bfloat16"), torch.float32)


class Value(NamedTuple):
    step: int
    kind: torch.dtype


class _Indexed(NamedTuple):
    """A captured tensor with some of its indices."""

    tensor: torch.Tensor
    indices: tuple[Any, ...]


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"score_mod uses {what}, which fa3 cannot compile. It supports indexing a captured tensor down to one element, "
        f"casts, and {', '.join(sorted([*OPERATIONS, 'where', 'masked_fill', 'clamp', 'relu', 'square']))}"
    )


class Lowering:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps = [Step("input", input_kind(name), (), name) for name in INPUTS]
        self.tensors: list[torch.Tensor] = []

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
        raise _unsupported(f"{value!r} as a number")

    def cast(self, value: Any, kind: torch.dtype) -> Value:
        scalar = self.scalar(value)
        return scalar if scalar.kind == kind else self.emit("cast", kind, scalar)

    def promote(self, values: tuple[Any, ...], least: torch.dtype) -> list[Value]:
        scalars = [self.scalar(value) for value in values]
        kind = max(least, *(scalar.kind for scalar in scalars), key=KINDS.index)
        return [self.cast(scalar, kind) for scalar in scalars]

    def load(self, indexed: _Indexed) -> Value:
        tensor, indices = indexed
        if not indices and tensor.numel() == 1:
            tensor = tensor.reshape(()) if tensor.ndim else tensor
        if len(indices) != tensor.ndim:
            raise _unsupported(f"a tensor of shape {tuple(tensor.shape)} with {len(indices)} indices")
        if tensor.ndim == 0 and tensor.device.type == "cpu" != self.device.type:
            check_tensor("a tensor in score_mod", tensor)
            return self.scalar(tensor.item())
        scalars = [self.scalar(index) for index in indices]
        if wrong := [scalar.kind for scalar in scalars if scalar.kind not in (torch.int32, torch.int64)]:
            raise _unsupported(f"an index of dtype {wrong[0]}")
        return self.emit("load", kind_of(tensor.dtype), *scalars, detail=(self.capture(tensor), tensor.dtype))

    def capture(self, tensor: torch.Tensor) -> int:
        for number, known in enumerate(self.tensors):
            if known is tensor:
                return number
        _check_captured(tensor, self.device)
        if len(self.tensors) == _MOST_TENSORS:
            raise ValueError(f"score_mod reads more than {_MOST_TENSORS} tensors, which is the most that it may")
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def operate(self, name: str, *values: Any) -> Value:
        rule = OPERATIONS[name].rule
        if rule is Rule.TRUTHS:
            return self.emit(name, torch.bool, *(self.cast(value, torch.bool) for value in values))
        operands = self.promote(values, {Rule.FLOATS: torch.float32, Rule.BITS: torch.bool}.get(rule, torch.int32))
        kind = operands[0].kind
        if rule is Rule.BITS and kind == torch.float32:
            raise _unsupported(f"{name} on a float")
        if name == "bitwise_not" and kind == torch.bool:
            name = "logical_not"
        return self.emit(name, torch.bool if rule is Rule.COMPARED else kind, *operands)

    def call(self, spelling: str, is_method: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = spelling.strip("_") if spelling.endswith("__") or not is_method else spelling
        name = _ALIASES.get(name, name)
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
            raise _unsupported(f"`{spelling}`")
        raise _unsupported(f"`{spelling}` with {len(args)} arguments{''.join(f' and `{key}`' for key in kwargs)}")

    # The operations that are made of others, with PyTorch's names for their arguments.

    def call_getitem(self, source: Any, index: Any) -> _Indexed:
        if not isinstance(source, _Indexed):
            raise _unsupported("an index into a traced value")
        return _Indexed(source.tensor, source.indices + (index if type(index) is tuple else (index,)))

    def call_getattr(self, source: Any, name: str) -> torch.dtype | torch.device:
        if name not in ("dtype", "device"):
            raise _unsupported(f"`.{name}`")
        return self.scalar(source).kind if name == "dtype" else self.device

    def call_to(self, value: Any, dtype: Any = None, device: Any = None) -> Value:
        if dtype is None or isinstance(dtype, torch.device | str):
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
            raise _unsupported("`relu` in place")
        return self.operate("maximum", input, 0)

    def call_square(self, input: Any) -> Value:
        return self.call_pow(input, 2)

    def call_pos(self, input: Any) -> Any:
        return input

    def call_div(self, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
        if rounding_mode not in (None, "floor"):
            raise _unsupported(f"`div` with rounding_mode={rounding_mode!r}")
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


@functools.cache
def _accepts(function: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _check_captured(tensor: torch.Tensor, device: torch.device) -> None:
    name = "a tensor in score_mod"
    check_tensor(name, tensor)
    check_same_device(name, tensor.device, device)
    check_dtype(name, tensor.dtype, STORED_TYPES)
    if tensor.ndim > MAX_CAPTURED_DIMS or not all(0 < size < 2**31 for size in tensor.shape):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but may have at most {MAX_CAPTURED_DIMS} dimensions, "
            "each of 1 to 2^31 - 1 elements"
        )
    if tensor.ndim and tensor.shape[-1] > 1 and tensor.stride(-1) * tensor.itemsize >= 2**32:
        raise ValueError(f"{name} has strides {tensor.stride()}, but the last must be under 4 GiB")


def lower(graph: fx.Graph, captured: dict[fx.Node, torch.Tensor], result: Any, device: torch.device) -> Traced:
    lowering = Lowering(device)
    values: dict[fx.Node, Any] = {node: _Indexed(tensor, ()) for node, tensor in captured.items()}
    for index, node in enumerate(graph.nodes):
        if index < len(INPUTS):
            values[node] = Value(index, lowering.steps[index].kind)
        elif node not in captured:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            spelling = node.target if isinstance(node.target, str) else node.target.__name__
            values[node] = lowering.call(spelling, node.op == "call_method", args, dict(kwargs))
    if not isinstance(result, fx.Node | int | float):
        raise TypeError(f"score_mod must return a score, got {type(result).__name__}")
    lowering.emit("cast", torch.float32, lowering.scalar(fx.map_arg(result, values.__getitem__)))
    return Traced(tuple(lowering.steps), tuple(lowering.tensors))
