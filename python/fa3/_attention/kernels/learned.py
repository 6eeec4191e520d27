"""Plans hopper/backward/learned.cuh: the gradient of the bias, or of a tensor that the hook reads."""

import ctypes
import dataclasses
import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._base.dtypes import CPP_TYPES, DTYPE_NAMES
from ..._base.plan import PlanBuilder
from ..._base.rows import TILE_ROWS, Rows
from ..._base.sizes import ceil_div, round_up
from ..._base.spec import Spec, address_of
from ..._hooks.bound import BoundHook
from ..._hooks.cpp import Hook, write_element, write_hook
from ..._hooks.slope import slope_steps
from ..._hooks.steps import INPUTS, inputs_behind
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..._jit.tensor_map import TensorMap
from ..._jit.wgmma import define_wgmma
from ..problem import Problem
from .backward import tensor_maps
from .features import Features, name_dims, shared_features
from .params import with_policies
from .tiles import SHARED_LIMIT

INTEGER_UNIT = 2**30  # what the largest term counts as, where the sums are integers
_MOST_STAGES, _STATS_BYTES, _BOOKKEEPING_BYTES = 4, 8 * TILE_ROWS, 1024
_ITEM_COST, _MOST_PARTS = 2, 256  # the first in steps

_FIELDS = (
    *((name, TensorMap) for name in ("q", "k", "v", "dout")),
    ("result", Rows),
    *((name, ctypes.c_void_p) for name in ("lse", "delta", "largest")),
    *((name, ctypes.c_uint32) for name in ("heads", "group", "summed_axes", "parts", "adding")),
    *((name, ctypes.c_int32) for name in ("queries", "keys")),  # of a bias's result
)


class _Adding(enum.IntEnum):
    FLOATS, LARGEST, INTEGERS = range(3)


@dataclasses.dataclass(frozen=True)
class LearnedVariant:
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: Features
    slope: Hook | None = None  # of the score_mod, by what is learned
    element: str = ""  # the C++ that tells which one a score reads; empty for the bias
    result: torch.dtype = torch.float32

    @property
    def padded_dims(self) -> tuple[int, int]:
        return round_up(self.head_dim, 32), round_up(self.value_dim, 32)

    @property
    def step_keys(self) -> int:
        """More keys load fewer bytes for each score, but need room."""
        has_registers = self.slope is None and self.features.bias != torch.float32
        return 128 if has_registers and sum(self.padded_dims) <= 192 else 64

    @functools.cached_property
    def program(self) -> Program:
        element, hooks = CPP_TYPES[self.dtype], self.features.hooks
        stage_bytes = 2 * sum(self.padded_dims) * (TILE_ROWS + self.step_keys) + _STATS_BYTES
        stages = min((SHARED_LIMIT - _BOOKKEEPING_BYTES) // stage_bytes, _MOST_STAGES)
        kind, dims = DTYPE_NAMES[self.dtype] + self.features.names, name_dims(self.head_dim, self.value_dim)
        return make_program(
            f"the gradient of a {'tensor in score_mod' if self.element else 'bias'} in {kind} for head dim {dims}",
            "hopper/backward/learned.cuh",
            "learned_gradient",
            with_policies("LearnedParams", _FIELDS, *hooks),
            {
                "element": element,
                "result": CPP_TYPES[self.result],
                "target": "UserElement" if self.element else "void",
                "score_slope": "UserScoreSlope" if self.slope else "void",
                "head_dim": self.head_dim,
                "value_dim": self.value_dim,
                "padded_head_dim": self.padded_dims[0],
                "padded_value_dim": self.padded_dims[1],
                "step_keys": self.step_keys,
                "stages": stages,
                **self.features.options(forward=False),
            },
            threads=384,
            shared_bytes=stages * stage_bytes + _BOOKKEEPING_BYTES,
            definitions=[
                define_wgmma(element, 64, False),
                *(each.source for each in (*hooks, self.slope) if each),
                self.element,
            ],
        )


_variant = functools.lru_cache(maxsize=512)(LearnedVariant)


class LearnedPlanner:
    """The problem is prepared. `delta` is as the backward pass left it, and `lse` the one that it used."""

    def __init__(self, problem: Problem, dout: Spec, lse: Spec, delta: Spec, builder: PlanBuilder) -> None:
        inputs = problem.inputs
        self._problem, self._builder = problem, builder
        self._operands = [builder.readable(spec) for spec in (*inputs[:3], dout)]
        self._lse, self._delta = builder.contiguous(lse), builder.contiguous(delta)
        dims = round_up(inputs.head_dim, 16), round_up(inputs.value_dim, 16)
        self._variant = functools.partial(_variant, inputs.dtype, *dims, shared_features(problem.switches()))

    def of_bias(self) -> Spec:
        """It has a first axis of parts, and is yet to be summed to the bias's size."""
        bias, slope = self._problem.scores.bias, self._problem.scores.slope_hook()
        assert bias is not None
        summed, variant = [size == 1 for size in bias.shape], self._variant(slope)
        parts, workers = self._divide(variant, summed, bias.shape[2:])
        if parts == 1 and not any(summed[2:]):
            variant = self._variant(slope, "", bias.dtype)
        lengths = (TILE_ROWS if summed[2] else bias.shape[2], variant.step_keys if summed[3] else bias.shape[3])
        result = self._builder.new((parts, *bias.shape[:2], *lengths), variant.result)
        batches = result.viewed((parts * bias.shape[0], *result.shape[2:]), result.strides[1:])
        params = self._params(variant, summed, parts)
        params.result = Rows.of(self._builder.writable(batches).transpose(1, 2))
        params.queries, params.keys = lengths
        self._launch(params, variant, workers)
        return result

    def of_captured(self, hook: BoundHook, number: int) -> tuple[Spec, Spec | None]:
        """The flat sums. If their order is fixed they are integers, and come with the float that INTEGER_UNIT means."""
        in_integers, size = self._problem.deterministic, hook.captured[number].numel()
        sums = self._builder.zeros(size, torch.int64 if in_integers else torch.float32)
        largest = self._builder.zeros(1, torch.float32) if in_integers else None
        for adding in (_Adding.LARGEST, _Adding.INTEGERS) if in_integers else (_Adding.FLOATS,):
            for load in hook.loads_of(number):
                slope = write_hook(slope_steps(hook.steps, load), "UserScoreSlope")
                variant, read = self._variant(slope, write_element(hook.steps, load)), inputs_behind(hook.steps, load)
                summed = [name not in read and "score" not in read for name in INPUTS[1:]]
                parts, workers = self._divide(variant, summed, (1, 1))
                params = self._params(variant, summed, parts)
                params.result.data, params.largest, params.adding = sums.address, address_of(largest), adding
                self._launch(params, variant, workers)
        return sums, largest

    def _divide(self, variant: LearnedVariant, summed: list[bool], least: Sequence[int]) -> tuple[int, int]:
        """Into how many parts each item's steps go, so that the last wave ends first; and the number of workers."""
        inputs, sequences, workers = self._problem.inputs, self._problem.sequences, self._builder.gpu.multiprocessors
        queries, keys = (
            max(sequences.longest_queries or inputs.queries, least[0]),
            max(sequences.longest_keys or inputs.keys, least[1]),
        )
        counts = (sequences.count, inputs.heads, ceil_div(queries, TILE_ROWS), ceil_div(keys, variant.step_keys))
        steps = math.prod(count for count, is_summed in zip(counts, summed, strict=True) if is_summed)
        items = math.prod(counts) // steps
        choices = range(1, min(steps, _MOST_PARTS, ceil_div(4 * workers, items)) + 1)
        parts = min(choices, key=lambda each: ceil_div(items * each, workers) * (ceil_div(steps, each) + _ITEM_COST))
        return parts, min(workers, items * parts)

    def _params(self, variant: LearnedVariant, summed: list[bool], parts: int) -> Any:
        params, inputs = variant.program.params(), self._problem.inputs
        self._problem.fill(params)
        params.lse, params.delta = self._lse.address, self._delta.address
        params.heads, params.group, params.parts = inputs.heads, inputs.group, parts
        params.summed_axes = sum(is_summed << axis for axis, is_summed in enumerate(summed))
        return params

    def _launch(self, params: Any, variant: LearnedVariant, workers: int) -> None:
        maps = tensor_maps(self._problem, variant.padded_dims, self._operands, TILE_ROWS, variant.step_keys)
        self._builder.launch(params, Launch(variant.program, workers), **maps)
