"""Split-KV: when it pays to split tiles along their keys, and the kernel that merges their parts."""

import enum
import functools
from typing import Any

import torch

from ..._base.dtypes import CPP_TYPES
from ..._base.plan import PlanBuilder
from ..._base.rows import TILE_ROWS
from ..._base.sizes import MAX_SMALL_DIM, ceil_div, round_up
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..problem import Problem
from .params import WorkspaceLayout, forward_params

SLOTS_PER_WORKER = 2
# What a tile and a split cost besides their keys, in the time that a tile takes for one key.
TILE_COST, SPLIT_COST = 192, 512
# Of a batch-invariant prefill. Short parts fill the GPU with a single request, and long ones cost a full GPU less.
FIXED_PART_COST, SHORTEST_FIXED_PART, MOST_FIXED_PARTS = 640, 640, 16


def choose_parts(tiles: int, queries: int, keys: int, window: tuple[int, int], workers: int) -> int:
    """For a dense batch, the number that would end first. hopper/split/split_plan.cuh does it for uneven lengths."""
    most_keys = min(keys, sum(window) + TILE_ROWS)
    mean_keys = min(most_keys, keys - (window[1] == 0) * min(queries, keys) / 2)

    def time(parts: int) -> float:
        longest, waves = round_up(ceil_div(most_keys, parts), 64), ceil_div(tiles * parts, workers)
        merge = SPLIT_COST * max(tiles * parts / workers, 1) * (parts > 1)
        return max(longest + TILE_COST, waves * (mean_keys / parts + TILE_COST)) + merge

    return min(range(1, min(SLOTS_PER_WORKER * workers // tiles, most_keys // TILE_COST) + 1), key=time, default=1)


def choose_most_parts(problem: Problem, tiles: int, workers: int) -> int:
    """That a tile is split into; in a dense batch, exactly so many."""
    inputs, sequences, keys = problem.inputs, problem.sequences, problem.longest_row
    if problem.weights.tracks_maxima:  # the merge does not know them
        return 1
    if not sequences.listed:
        return choose_parts(tiles, inputs.queries, inputs.keys, problem.visibility.window, workers)
    if sequences.batch_invariant:  # `keys` only spares the slots that no request could use
        return max(min(sequences.most_parts, MOST_FIXED_PARTS, (keys + TILE_ROWS) // SHORTEST_FIXED_PART), 1)
    # The tile planner decides, unless even the fewest tiles that there can be would fill the GPU.
    may_pay = keys > 2 * SPLIT_COST and (sequences.paged or tiles < SLOTS_PER_WORKER * workers)
    return sequences.most_parts if may_pay else 1


def count_slots(params: Any, listed: bool) -> int:
    """For the parts. The schedule of a dense batch counts each part as a tile."""
    return SLOTS_PER_WORKER * params.schedule.workers if listed else params.schedule.tiles


class MergeSize(enum.Enum):
    """Of a tile, with the threads of a block that merges it. Each further round of a thread takes a microsecond."""

    SMALL = 128
    LARGE = 512
    WIDE = 256


def merges_wide_rows(value_dim: int) -> bool:
    """That changes the bits, so the decode kernel asks too, for the fixed parts that it merges itself."""
    return value_dim > MAX_SMALL_DIM


@functools.cache
def combine_program(out_dtype: torch.dtype, size: MergeSize, in_order: bool) -> Program:
    title = f"the merge of {size.name.lower()} split tiles{' in order' * in_order}"
    options: dict[str, Any] = {"output": CPP_TYPES[out_dtype], "wide": size == MergeSize.WIDE, "in_order": in_order}
    resident = 1 if in_order else SLOTS_PER_WORKER  # in order, a thread needs too many registers for that
    header = "hopper/split/combine.cuh"
    return make_program(title, header, "combine", forward_params(), options, threads=size.value, min_blocks=resident)


def plan_merge(
    params: Any,
    builder: PlanBuilder,
    out_dtype: torch.dtype,
    slots: int,
    rows: int,
    value_dim: int,
    in_order: bool = False,
) -> Launch:
    """Gives the parts a workspace, and returns the launch that merges them."""
    params.workspace = WorkspaceLayout(None, slots, rows, value_dim // 4)
    params.workspace.data = builder.scratch((params.workspace.bytes,)).address
    size = MergeSize.WIDE if merges_wide_rows(value_dim) else MergeSize.SMALL if rows <= 16 else MergeSize.LARGE
    return Launch(combine_program(out_dtype, size, in_order), slots)
