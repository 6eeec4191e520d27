"""Plans hopper/backward/learned.cuh: the gradient of the bias, or of a tensor that the hook reads."""

import ctypes
import dataclasses
import enum
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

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
_MOST_PARTS = 256
_STEP_COSTS = {128: 1.0, 64: 0.6}  # by their keys
# In steps: what an item costs besides its own, and what adding up parts does; and how many parts one step would add.
_ITEM_COST, _ADDING_COST, _ADDED_ITEMS = 2, 4, 32

_FIELDS = (
    *((name, TensorMap) for name in ("q", "k", "v", "dout")),
    ("result", Rows),
    *((name, ctypes.c_void_p) for name in ("lse", "delta", "largest")),
    *((name, ctypes.c_uint32) for name in ("heads", "group", "summed_axes", "parts", "adding", "rounds")),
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
    step_keys: int = 64
    slope: Hook | None = None  # of the score_mod, by what is learned
    element: str = ""  # the C++ that tells which one a score reads; empty for the bias

    @property
    def padded_dims(self) -> tuple[int, int]:
        return round_up(self.head_dim, 32), round_up(self.value_dim, 32)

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


class _Division(NamedTuple):
    cost: float
    parts: int
    workers: int
    variant: LearnedVariant


_cost = operator.attrgetter("cost")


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
        # Steps of more keys load fewer bytes for each score, but need room.
        summed, variants = [size == 1 for size in bias.shape], [self._variant(64, slope)]
        if slope is None and bias.dtype.itemsize == 2 and sum(variants[0].padded_dims) <= 192:
            variants.append(self._variant(128))
        _, parts, workers, variant = min((self._divide(each, summed, bias.shape[2:]) for each in variants), key=_cost)
        dtype = bias.dtype if parts == 1 and not any(summed[2:]) else torch.float32
        lengths = (TILE_ROWS if summed[2] else bias.shape[2], variant.step_keys if summed[3] else bias.shape[3])
        result = self._builder.new((parts, *bias.shape[:2], *lengths), dtype)
        batches = result.viewed((parts * bias.shape[0], *result.shape[2:]), result.strides[1:])
        params = self._params(variant, summed, parts)
        params.result = Rows.of(self._builder.writable(batches).transpose(1, 2))
        (params.queries, params.keys), params.rounds = lengths, dtype != torch.float32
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
                variant, read = (
                    self._variant(64, slope, write_element(hook.steps, load)),
                    inputs_behind(hook.steps, load),
                )
                summed = [name not in read and "score" not in read for name in INPUTS[1:]]
                _, parts, workers, _ = self._divide(variant, summed, (1, 1))
                params = self._params(variant, summed, parts)
                params.result.data, params.largest, params.adding = sums.address, address_of(largest), adding
                self._launch(params, variant, workers)
        return sums, largest

    def _divide(self, variant: LearnedVariant, summed: list[bool], least: Sequence[int]) -> _Division:
        """Into how many parts each item's steps go, so that the last wave ends first."""
        inputs, sequences, workers = self._problem.inputs, self._problem.sequences, self._builder.gpu.multiprocessors
        queries = max(sequences.longest_queries or inputs.queries, least[0])
        keys = max(sequences.longest_keys or inputs.keys, least[1])
        counts = (sequences.count, inputs.heads, ceil_div(queries, TILE_ROWS), ceil_div(keys, variant.step_keys))
        steps = math.prod(count for count, is_summed in zip(counts, summed, strict=True) if is_summed)
        items = math.prod(counts) // steps

        def division(parts: int) -> _Division:
            cost = ceil_div(items * parts, workers) * (ceil_div(steps, parts) + _ITEM_COST)
            adding = (parts > 1) * (_ADDING_COST + items * parts / _ADDED_ITEMS)
            return _Division(
                (cost + adding) * _STEP_COSTS[variant.step_keys], parts, min(workers, items * parts), variant
            )

        return min(map(division, range(1, min(steps, _MOST_PARTS, ceil_div(4 * workers, items)) + 1)), key=_cost)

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
