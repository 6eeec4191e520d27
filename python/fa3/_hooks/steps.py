"""A score_mod as a list of typed scalar steps, and what each operation means on the GPU and on the CPU."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

INPUTS = ("score", "batch", "head", "q_index", "kv_index")
KINDS = (torch.bool, torch.int32, torch.int64, torch.float32)  # in the order of promotion


class Step(NamedTuple):
    """`op` is a key of OPERATIONS, whose operands then have one kind, or one of these, with its `detail`:

    input (its name), constant (its repr), parameter (its number), load (the tensor's number and dtype; the operands
    index it), cast, where. A hook's last step is the new score.
    """

    op: str
    kind: torch.dtype
    operands: tuple[int, ...] = ()  # earlier steps
    detail: Any = None

    @property
    def value(self) -> int | float:
        """Of a constant."""
        return float(self.detail) if self.kind.is_floating_point else int(self.detail)


class Rule(enum.Enum):
    """What an operation's operands are promoted to."""

    NUMBERS = enum.auto()
    FLOATS = enum.auto()
    BITS = enum.auto()  # booleans or integers
    TRUTHS = enum.auto()
    COMPARED = enum.auto()  # as NUMBERS, with a boolean result


class Operation(NamedTuple):
    rule: Rule
    cpp: str
    on_cpu: Callable[..., torch.Tensor]

    @property
    def arity(self) -> int:
        return 2 if "{1}" in self.cpp else 1


_FLOAT_FUNCTIONS = {
    **{name: f"{name}f({{0}})" for name in ("exp", "exp2", "expm1", "log1p", "sqrt", "rsqrt", "tanh", "atan", "erf")},
    **{name: f"__nv_{name}f({{0}})" for name in ("log", "log2", "log10")},
    **{name: f"__{name}f(ops::within_a_turn({{0}}))" for name in ("sin", "cos")},
    **{name: f"{name}f({{0}})" for name in ("floor", "ceil", "trunc")},
    "round": "rintf({0})",
    "sigmoid": "1.f / (1.f + expf(-{0}))",
    "reciprocal": "ops::divide(1.f, {0})",
    "div": "ops::divide({0}, {1})",
}
_NUMBER_FUNCTIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "abs": "::abs({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "minimum": "::min({0}, {1})",
    "maximum": "::max({0}, {1})",
    "floor_divide": "ops::floor_divide({0}, {1})",
    "remainder": "ops::remainder({0}, {1})",
    "pow": "ops::power({0}, {1})",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CONNECTIVES = {"and": "&", "or": "|", "xor": "^"}

OPERATIONS = {
    name: Operation(rule, cpp, getattr(torch, name))
    for rule, functions in (
        (Rule.FLOATS, _FLOAT_FUNCTIONS),
        (Rule.NUMBERS, _NUMBER_FUNCTIONS),
        (Rule.COMPARED, {name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()}),
        (Rule.BITS, {f"bitwise_{name}": f"{{0}} {sign} {{1}}" for name, sign in _CONNECTIVES.items()}),
        (Rule.BITS, {"bitwise_left_shift": "{0} << {1}", "bitwise_right_shift": "{0} >> {1}", "bitwise_not": "~{0}"}),
        (Rule.TRUTHS, {f"logical_{name}": f"{{0}} {sign} {{1}}" for name, sign in _CONNECTIVES.items()}),
        (Rule.TRUTHS, {"logical_not": "!{0}"}),
    )
    for name, cpp in functions.items()
}

# The dtypes that a captured tensor may have, with their C++ types.
STORED_TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "half_t",
    torch.bfloat16: "bfloat16_t",
    torch.float32: "float",
    torch.float64: "double",
}


MOST_TENSORS, MOST_AXES = 16, 4  # that a hook reads


class UnsupportedError(NotImplementedError):
    pass


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"score_mod uses {what}, which fa3 cannot compile. It supports indexing a captured tensor down to one element, "
        f"casts, and {', '.join(sorted([*OPERATIONS, 'where', 'masked_fill', 'clamp', 'relu', 'square']))}"
    )


def input_kind(name: str) -> torch.dtype:
    return torch.float32 if name == "score" else torch.int32


def kind_of(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype if dtype in KINDS else torch.int32


def inputs_behind(steps: tuple[Step, ...], number: int) -> set[str]:
    """The names of those that a step's value depends on."""
    found: list[set[str]] = []
    for step in steps[: number + 1]:
        found.append({step.detail} if step.op == "input" else set().union(*(found[index] for index in step.operands)))
    return found[number]


def bounded(index: torch.Tensor, size: int) -> torch.Tensor:
    """As in hopper/score_ops.cuh."""
    wrapped = index.long() + (index < 0) * size
    return wrapped.where((wrapped >= 0) & (wrapped < size), size - 1)


def _load(tensor: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
    return tensor[tuple(map(bounded, indices, tensor.shape))] if indices else tensor.reshape(())


def evaluate(steps: tuple[Step, ...], tensors: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
    """Runs the steps on CPU tensors that broadcast against each other, in the order of INPUTS."""
    values: list[torch.Tensor] = []
    for step in steps:
        operands = [values[index] for index in step.operands]
        if step.op == "input":
            value = inputs[INPUTS.index(step.detail)]
        elif step.op == "constant":
            value = torch.tensor(step.value, dtype=step.kind, device="cpu")
        elif step.op == "load":
            value = _load(tensors[step.detail[0]], operands)
        elif step.op == "cast":
            (value,) = operands
        elif step.op == "where":
            value = operands[1].where(operands[0], operands[2])
        else:
            value = OPERATIONS[step.op].on_cpu(*operands)
        values.append(value.to(step.kind))
    return values[-1]
