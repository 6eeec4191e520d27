"""Runs a hook on stand-ins for its arguments, which note on a tape what is done to them.

A function can come to read other tensors or numbers, so this happens in every call. The stand-ins are therefore light
objects; except under torch.compile, which follows only tensors. Both kinds only pass the calls on to the tape.
"""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from .lower import BINARY_OPERATORS, is_in_place, kind_on_tape
from .steps import INPUTS, UnsupportedError, input_kind, unsupported
from .tape import Tape, Traced

ScoreMod = Callable[..., Any]
_STAND_IN_AXES = (1,) * 7
_WHERE = torch.Tensor.where  # the one method whose arguments are in another order than its function's


def record(score_mod: Any, like: Any, listed: tuple[torch.Tensor, ...] = ()) -> tuple[str, tuple[torch.Tensor, ...]]:
    """The tape's text and its tensors, the `listed` ones first. The hook's arguments have the device of `like`."""
    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function of {INPUTS}, got {type(score_mod).__name__}")
    tape = Tape(like, listed)
    if torch.compiler.is_dynamo_compiling():
        mode = _TensorStandIns(tape)
        with mode:
            score = score_mod(*mode.tensors)
        result = mode.traced(score)
    else:
        try:
            result = score_mod(*_arguments(tape))
        except UnsupportedError:
            raise
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise _explain(score_mod, error) from error
    return tape.text(result), tuple(tape.tensors)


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


def _operands(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    values = (*args, *kwargs.values())
    return [each for value in values for each in (value if isinstance(value, (tuple, list)) else (value,))]


class _Value(Traced):
    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy scalar on the left of an operator leaves it to us

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Value":
        last, result = args[-1] if args else None, _Element()  # most calls index a tensor
        traced = (
            last
            if isinstance(last, _Value)
            else next(x for x in _operands(args, kwargs or {}) if isinstance(x, _Value))
        )
        result.tape, result.text = traced.tape, traced.tape.add(function.__name__, function is _WHERE, args, kwargs)
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise unsupported(f"`.{name}`")

    @property
    def dtype(self) -> torch.dtype:
        tape = self.tape
        return kind_on_tape(tape.text(self), tuple([(tuple(x.shape), x.dtype) for x in tape.tensors]))

    @property
    def device(self) -> torch.device:
        return self.tape.like.device

    def __bool__(self) -> NoReturn:
        raise UnsupportedError(
            "score_mod uses a traced value in `if`, `and`, `or`, `not`, `min`, `max` or a loop. "
            "Use torch.where, &, |, ~, torch.minimum and torch.maximum"
        )

    __iter__ = __bool__


class _Element(_Value):
    """What a torch function returns. Only it can be indexed, as in `table[head][key]`, because PyTorch is slow to rule
    out that an index with `__getitem__` is a sequence."""

    __slots__ = ()


def _arguments(tape: Tape) -> tuple[_Value, ...]:
    """Stand-ins have no `__init__`, which would double their cost."""
    values = score, batch, head, query, key = _Value(), _Value(), _Value(), _Value(), _Value()
    score.tape = batch.tape = head.tape = query.tape = key.tape = tape
    score.text, batch.text, head.text, query.text, key.text = "0", "1", "2", "3", "4"
    return values


def _operator(name: str) -> Callable[[_Value, Any], _Value]:
    def method(self: _Value, other: Any) -> _Value:
        result = _Value()
        result.tape, result.text = self.tape, self.tape.add_operator(name, self, other)
        return result

    return method


def _method(name: str, kind: type[_Value] = _Value) -> Callable[..., _Value]:
    def method(*args: Any, **kwargs: Any) -> _Value:
        tape, result = args[0].tape, kind()
        result.tape, result.text = tape, tape.add(name, True, args, kwargs)
        return result

    return method


setattr(_Element, "__getitem__", _method("__getitem__", _Element))  # noqa: B010
for _name in (
    *(prefix + name for name in BINARY_OPERATORS for prefix in ("", "r", "i")),
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
):
    setattr(_Value, f"__{_name}__", _operator(f"__{_name}__"))
for _name in ("__neg__", "__pos__", "__abs__", "__invert__", *(name for name in dir(torch.Tensor) if name[0] != "_")):
    if callable(getattr(torch.Tensor, _name)):
        setattr(_Value, _name, _method(_name))


class _TensorStandIns(TorchFunctionMode):
    """Empty tensors, one for each number on the tape. Nothing reads them, so torch.compile drops them.

    It runs Python's `abs` and some properties without telling this mode. Their results must not pass for tensors that
    the hook has captured, so a stand-in has more axes than those may have, and its number in its shape.
    """

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape, self.last_in_place = tape, 0
        self.tensors: list[torch.Tensor] = []
        for name in INPUTS:
            self._add(input_kind(name))

    def _add(self, dtype: torch.dtype) -> torch.Tensor:
        scalar = torch.empty((), dtype=dtype, device=self.tape.like.device)
        self.tensors.append(scalar.expand(*_STAND_IN_AXES, len(self.tensors) + 2))
        return self.tensors[-1]

    def _add_abs(self, result: torch.Tensor) -> None:
        """A property gives a view, which keeps the stand-in's stride of 0."""
        if result.shape[:-1] != _STAND_IN_AXES or result.stride(-1) == 0:
            raise unsupported("a property of a traced value")
        if (number := result.shape[-1] - 2) < self.last_in_place:  # which may have changed the operand since
            raise unsupported("`abs(x)` after an operation in place under torch.compile; `x.abs()` is fine")
        self.tape.add("abs", False, (self.traced(self.tensors[number]),))
        self.tensors.append(result)

    def traced(self, value: Any) -> Any:
        """What the tape takes for it."""
        if isinstance(value, tuple):
            return tuple([self.traced(each) for each in value])
        if isinstance(value, torch.Tensor):
            found = [number for number, each in enumerate(self.tensors) if each is value]
            if not found and value.ndim > len(_STAND_IN_AXES):
                self._add_abs(value)
                found = [len(self.tensors) - 1]
            if not found:
                return value
            traced = Traced()
            traced.text = f"{found[-1]}"
            return traced
        if isinstance(value, (int, float)) and not isinstance(value, bool):
            from torch.fx.experimental.symbolic_shapes import guard_scalar

            return guard_scalar(value)
        return value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = f"{function.__name__}", kwargs or {}  # formatted, or torch.compile may not see a string
        tensors = [each for each in _operands(args, kwargs) if isinstance(each, torch.Tensor)]
        if name == "__get__" or not any(isinstance(self.traced(each), Traced) for each in tensors):
            return function(*args, **kwargs)
        # Running it on ones gives the result's dtype.
        result = (
            args[0]
            if name == "__getitem__"
            else function(*[_one(each) for each in args], **{key: _one(each) for key, each in kwargs.items()})
        )
        if not isinstance(result, torch.Tensor):
            raise unsupported(f"`{name}` on a traced value")
        keywords = {key: self.traced(each) for key, each in kwargs.items()}
        self.tape.add(name, function is torch.Tensor.where, self.traced(tuple(args)), keywords)
        if is_in_place(name):
            self.last_in_place = len(self.tensors)
        return self._add(result.dtype)


def _one(value: Any) -> Any:
    return torch.ones((), dtype=value.dtype, device="cpu") if isinstance(value, torch.Tensor) else value
