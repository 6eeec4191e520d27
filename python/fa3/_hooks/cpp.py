"""Writes a score_mod's steps as the C++ that `transform_score` in hopper/score.cuh calls for each score."""

import functools
from typing import NamedTuple

import torch

from .steps import OPERATIONS, STORED_TYPES, Step

_INPUTS = {"score": "score", "batch": "batch", "head": "head", "q_index": "query", "kv_index": "key + column"}
_MOST_LIGHT_STEPS = 12


class Hook(NamedTuple):
    """A score_mod, its slope or a mask function as a C++ struct, and what that reads from the kernel's parameters."""

    source: str
    prefix: str  # of the names of those
    tensors: int
    parameters: tuple[torch.dtype, ...]
    heavy: bool  # it needs more registers than a tiling leaves


def _constant(step: Step) -> str:
    if step.kind != torch.float32:
        return f"{step.detail}ll"
    bits = torch.tensor(float(step.detail), dtype=torch.float32, device="cpu").view(torch.int32).item()
    return f"__int_as_float({bits})"


def _load(step: Step, prefix: str) -> str:
    number, dtype = step.detail
    tensor = f"params.{prefix}captured{number}"
    address = f"static_cast<char const*>({tensor}.data)"
    for axis, index in enumerate(step.operands):
        # The last axis usually follows the key, and 32 bits make its share a single instruction.
        stride = (
            f"uint64_t(uint32_t({tensor}.stride{axis}))" if axis == len(step.operands) - 1 else f"{tensor}.stride{axis}"
        )
        address += f" + ops::bounded(v{index}, {tensor}.size{axis}) * {stride}"
    return f"*reinterpret_cast<{STORED_TYPES[dtype]} const*>({address})"


class _Columns:
    """Follows the integers that are `base + sign * column`, and their magnitudes.

    A thread's columns are constants, so one conversion of the base to float serves the whole row.
    """

    def __init__(self) -> None:
        self._linear: dict[int, tuple[str, int]] = {}
        self.as_float: dict[int, str] = {}

    def follow(self, number: int, step: Step) -> None:
        if step.kind != torch.int32:
            return
        bases, signs = ([self._linear.get(index, (f"v{index}", 0))[part] for index in step.operands] for part in (0, 1))
        if step.detail == "kv_index":
            self._add(number, "key", 1)
        elif step.op == "abs" and step.operands[0] in self.as_float:
            self.as_float[number] = f"fabsf({self.as_float[step.operands[0]]})"
        elif step.op in ("add", "sub", "neg") and any(signs):
            sign = OPERATIONS[step.op].on_cpu(*(torch.tensor(sign, device="cpu") for sign in signs))
            self._add(number, f"({OPERATIONS[step.op].cpp.format(*bases)})", int(sign))

    def _add(self, number: int, base: str, sign: int) -> None:
        self._linear[number] = base, sign
        self.as_float[number] = f"(float({base}) + float({sign} * column))"


def _expression(step: Step, columns: _Columns, prefix: str) -> str:
    operands = [f"v{index}" for index in step.operands]
    if step.op == "input":
        return _INPUTS[step.detail]
    if step.op == "constant":
        return _constant(step)
    if step.op == "parameter":
        return f"params.{prefix}number{step.detail}"
    if step.op == "load":
        return _load(step, prefix)
    if step.op == "cast":
        return columns.as_float.get(step.operands[0], operands[0]) if step.kind == torch.float32 else operands[0]
    return ("{0} ? {1} : {2}" if step.op == "where" else OPERATIONS[step.op].cpp).format(*operands)


def _is_heavy(steps: tuple[Step, ...]) -> bool:
    """Whether it loads, or computes much, for each score and not just for each row."""
    per_score: set[int] = set()
    for number, step in enumerate(steps):
        if step.detail in ("score", "kv_index") or per_score.intersection(step.operands):
            per_score.add(number)
    return len(per_score) > _MOST_LIGHT_STEPS or any(steps[number].op == "load" for number in per_score)


def _struct(name: str, steps: tuple[Step, ...], prefix: str, kind: str, result: str) -> str:
    columns, lines = _Columns(), []
    for number, step in enumerate(steps):
        value = f"{STORED_TYPES[step.kind]}({_expression(step, columns, prefix)})"
        lines.append(f"    [[maybe_unused]] auto const v{number} = {value};\n")
        columns.follow(number, step)
    return (
        f"struct {name} {{\n"
        "  template <class Params>\n"
        f"  static CUTE_DEVICE {kind} apply(Params const& params, float score, int batch, int head, int query,\n"
        "      int key, int column) {\n"
        f"{''.join(lines)}    return {result};\n  }}\n}};\n"
    )


@functools.lru_cache(maxsize=512)
def write_hook(steps: tuple[Step, ...], name: str = "UserScoreMod", prefix: str = "") -> Hook:
    source = _struct(name, steps, prefix, "float", f"v{len(steps) - 1}")
    tensors = len({step.detail[0] for step in steps if step.op == "load"})
    return Hook(source, prefix, tensors, tuple(step.kind for step in steps if step.op == "parameter"), _is_heavy(steps))


def write_element(steps: tuple[Step, ...], load: int) -> str:
    """A struct that tells which element a step of a score_mod reads, counted as in a contiguous tensor."""
    element = "0ull"
    for axis, index in enumerate(steps[load].operands):
        size = f"params.captured{steps[load].detail[0]}.size{axis}"
        element = f"({element}) * {size} + ops::bounded(v{index}, {size})"
    return _struct("UserElement", steps[:load], "", "uint64_t", element)
