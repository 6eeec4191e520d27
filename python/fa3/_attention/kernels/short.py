"""Plans the kernels of hopper/short/, for batches of many short sequences."""

import dataclasses
import functools
from typing import Any

import torch

from ..._base.dtypes import CPP_TYPES, DTYPE_NAMES, FP8
from ..._base.plan import PlanBuilder
from ..._base.rows import WARP_ROWS, Rows
from ..._base.sizes import ceil_div, round_up
from ..._base.spec import Spec
from ..._hooks.cpp import Hook
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..problem import MOST_PACKED_ROWS, Problem
from .backward_variant import backward_params
from .features import Features, name_dims, shared_features
from .params import SCALE_FIELDS, fill_shared, forward_params

WARPS = 8
SHORT_TOKENS = WARPS * WARP_ROWS
FEW_STREAMS = 128  # which the other kernels finish in one wave, before bandwidth matters
_WIDEST_HEAD = 128
_MOST_FORWARD_CELLS = 128 * 64  # rows of Q and K, times channels
_TERMS_BYTES = 8 * SHORT_TOKENS


@dataclasses.dataclass(frozen=True)
class ShortVariant:
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: Features
    backward: bool
    slope: Hook | None  # of the score_mod

    @property
    def shared_bytes(self) -> int:
        key, value = (SHORT_TOKENS * round_up(2 * dim, 64) for dim in (self.head_dim, self.value_dim))
        return max(key, value) + (2 * (key + value) + _TERMS_BYTES if self.backward else key + value)

    @property
    def resident_blocks(self) -> int:
        """As many as the registers allow."""
        dim = max(self.head_dim, self.value_dim) + 32 * self.features.transforms
        if self.backward:
            return 3 if dim <= 32 else 2 if dim <= 64 else 1
        return 4 if dim <= 32 else 3 if dim <= 64 else 2

    @functools.cached_property
    def program(self) -> Program:
        hooks, name = self.features.hooks, "backward" if self.backward else "forward"
        kind, dims = DTYPE_NAMES[self.dtype] + self.features.names, name_dims(self.head_dim, self.value_dim)
        options: dict[str, Any] = {
            "element": CPP_TYPES[self.dtype],
            "head_dim": self.head_dim,
            "value_dim": self.value_dim,
        }
        return make_program(
            f"the {kind} {name} pass of short sequences for head dim {dims}",
            f"hopper/short/{name}.cuh",
            f"short_{name}",
            (backward_params if self.backward else forward_params)(*hooks),
            options
            | self.features.options(forward=False)
            | {"score_slope": "UserScoreSlope" if self.slope else "void"},
            threads=32 * WARPS,
            shared_bytes=self.shared_bytes,
            min_blocks=self.resident_blocks,
            definitions=[each.source for each in (*hooks, self.slope) if each],
        )


choose_short_variant = functools.lru_cache(maxsize=512)(ShortVariant)


def _fits(problem: Problem) -> bool:
    inputs, sequences = problem.inputs, problem.sequences
    if sequences.paged or inputs.dtype == FP8 or problem.weights.needs_forward_kernel:
        return False
    if max(inputs.head_dim, inputs.value_dim) > _WIDEST_HEAD or inputs.queries * inputs.group > MOST_PACKED_ROWS:
        return False
    bounds = (sequences.longest_queries, sequences.longest_keys)
    # A ragged batch's bounds may be wrong, which its mean length would give away.
    mean = max(inputs.queries, inputs.keys) / sequences.count if sequences.ragged else 0
    return all(length is not None and length <= SHORT_TOKENS for length in (*bounds, mean))


def has_many_streams(problem: Problem) -> bool:
    return problem.sequences.count * problem.inputs.kv_heads > FEW_STREAMS


def prefers_short_forward(problem: Problem) -> bool:
    """The longer the sequences are, the more their tiles gain from the forward kernel's faster multiplies."""
    inputs, count = problem.inputs, problem.sequences.ragged_count or 1
    if not (has_many_streams(problem) and _fits(problem)):
        return False
    rows = min(inputs.queries / count * inputs.group, SHORT_TOKENS) + inputs.keys / count
    return rows * min(max(inputs.head_dim, inputs.value_dim), 64) <= _MOST_FORWARD_CELLS


def prefers_short_backward(problem: Problem) -> bool:
    """It spares two launches, so it also wins with few streams, if it takes a group's rows in one round."""
    if problem.recomputes_row_terms or not _fits(problem):
        return False
    return has_many_streams(problem) or (problem.sequences.longest_queries or 1) * problem.inputs.group <= SHORT_TOKENS


def short_launch(problem: Problem, packing: int, backward: bool) -> Launch:
    """See hopper/short/crew.cuh."""
    inputs, sequences = problem.inputs, problem.sequences
    dims = (round_up(dim, 16) for dim in (inputs.head_dim, inputs.value_dim))
    slope = problem.scores.slope_hook() if backward else None
    variant = choose_short_variant(inputs.dtype, *dims, shared_features(problem.switches()), backward, slope)
    longer = max((sequences.longest_queries or 1) * packing, sequences.longest_keys or 1)
    crews, streams = max(WARPS // ceil_div(longer, WARP_ROWS), 1), inputs.heads // packing
    pools = sequences.count if sequences.ragged else 1
    return Launch(variant.program, pools * ceil_div(sequences.count // pools * streams, crews))


def plan_short(problem: Problem, out: Spec, lse: Spec | None, builder: PlanBuilder) -> None:
    """The forward pass. The inputs are readable."""
    inputs = problem.inputs
    packing = inputs.group if (problem.sequences.longest_queries or 1) * inputs.group <= SHORT_TOKENS else 1
    launch = short_launch(problem, packing, backward=False)
    params: Any = launch.program.params()
    fill_shared(params, problem, out, lse, packing)
    params.k_rows, params.v_rows = Rows.of(inputs.k), Rows.of(inputs.v)
    builder.launch(params, launch, variables=SCALE_FIELDS)
