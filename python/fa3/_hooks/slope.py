"""The derivative of a score_mod by its score or by an element that it loads, as more steps."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .lower import Lowering, Value
from .steps import Step

Formula = Callable[..., Any]  # of a function that applies an operation, the result, and the operands

# The derivatives of operations with one operand x and the result y.
_SLOPES: dict[str, Formula] = {
    "neg": lambda op, y, x: -1.0,
    "abs": lambda op, y, x: op("sign", x),
    "exp": lambda op, y, x: y,
    "exp2": lambda op, y, x: op("mul", y, math.log(2)),
    "expm1": lambda op, y, x: op("add", y, 1.0),
    "log": lambda op, y, x: op("reciprocal", x),
    "log2": lambda op, y, x: op("div", 1 / math.log(2), x),
    "log10": lambda op, y, x: op("div", 1 / math.log(10), x),
    "log1p": lambda op, y, x: op("reciprocal", op("add", x, 1.0)),
    "sqrt": lambda op, y, x: op("div", 0.5, y),
    "rsqrt": lambda op, y, x: op("div", op("mul", y, -0.5), x),
    "reciprocal": lambda op, y, x: op("neg", op("mul", y, y)),
    "tanh": lambda op, y, x: op("sub", 1.0, op("mul", y, y)),
    "sigmoid": lambda op, y, x: op("mul", y, op("sub", 1.0, y)),
    "atan": lambda op, y, x: op("reciprocal", op("add", op("mul", x, x), 1.0)),
    "erf": lambda op, y, x: op("mul", op("exp", op("neg", op("mul", x, x))), 2 / math.sqrt(math.pi)),
    "sin": lambda op, y, x: op("cos", x),
    "cos": lambda op, y, x: op("neg", op("sin", x)),
}

# By a, and by b.
_PARTIAL_SLOPES: dict[str, tuple[Formula, Formula]] = {
    "add": (lambda op, y, a, b: 1.0, lambda op, y, a, b: 1.0),
    "sub": (lambda op, y, a, b: 1.0, lambda op, y, a, b: -1.0),
    "mul": (lambda op, y, a, b: b, lambda op, y, a, b: a),
    "div": (lambda op, y, a, b: op("reciprocal", b), lambda op, y, a, b: op("neg", op("div", y, b))),
    "remainder": (lambda op, y, a, b: 1.0, lambda op, y, a, b: op("neg", op("floor_divide", a, b))),
    "pow": (
        lambda op, y, a, b: op("mul", b, op("pow", a, op("sub", b, op("ne", b, 0.0)))),
        lambda op, y, a, b: op("mul", y, op("log", op("add", a, op("eq", a, 0.0)))),
    ),
}
_CHOICES = {"minimum": "le", "maximum": "ge"}
FLAT = ("floor", "ceil", "trunc", "round", "sign", "floor_divide")


def _slope_of(lowering: Lowering, step: Step, result: Value, operands: list[Value], slopes: list[Any]) -> Any:
    op = lowering.operate
    if step.op == "cast":
        return slopes[0]
    # A choice, and no product with 0, so that what is not chosen may be NaN.
    if step.op == "where" or step.op in _CHOICES:
        condition = operands[0] if step.op == "where" else op(_CHOICES[step.op], *operands)
        return lowering.call_where(condition, *(0.0 if slope is None else slope for slope in slopes[-2:]))
    formulas = _PARTIAL_SLOPES[step.op] if len(operands) == 2 else (_SLOPES[step.op],)
    terms = [
        op("mul", formula(op, result, *operands), slope)
        for formula, slope in zip(formulas, slopes, strict=True)
        if slope is not None
    ]
    return terms[0] if len(terms) == 1 else op("add", *terms)


@functools.lru_cache(maxsize=512)
def slope_steps(steps: tuple[Step, ...], by: int = 0) -> tuple[Step, ...]:
    """By the value of a step. They read the same tensors, and the last is the slope."""
    lowering, slopes = Lowering(), {}
    lowering.steps = list(steps)
    slopes[by] = lowering.scalar(1.0)
    for number, step in enumerate(steps):
        if step.kind == torch.float32 and step.op not in FLAT and any(index in slopes for index in step.operands):
            operands = [Value(index, steps[index].kind) for index in step.operands]
            known = [slopes.get(index) for index in step.operands]
            slopes[number] = _slope_of(lowering, step, Value(number, step.kind), operands, known)
    lowering.emit("cast", torch.float32, lowering.scalar(slopes.get(len(steps) - 1, 0.0)))
    return tuple(lowering.steps)
