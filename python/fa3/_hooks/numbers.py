"""Turns a hook's numbers into kernel parameters once they are seen to change.

A compiled-in number is faster, most of all as a divisor or a bound. But one that changes in every call must not
mean a new kernel each time.
"""

import functools

from .steps import Step

Number = int | float


@functools.lru_cache(maxsize=1024)
def _history(shape: tuple[Step, ...]) -> dict[int, str | None]:
    """For the hooks that differ only in their numbers: by step, the one number seen there, or None after a second."""
    return {}


def with_parameters(steps: tuple[Step, ...]) -> tuple[tuple[Step, ...], tuple[Number, ...]]:
    """The steps to compile, and the values of their parameters."""
    history = _history(tuple(Step(step.op, step.kind) if step.op == "constant" else step for step in steps))
    compiled: list[Step] = list(steps)
    values: list[Number] = []
    for place, step in enumerate(steps):
        if step.op == "constant" and history.setdefault(place, step.detail) != step.detail:
            history[place] = None
            compiled[place] = Step("parameter", step.kind, (), len(values))
            values.append(step.value)
    return tuple(compiled), tuple(values)
