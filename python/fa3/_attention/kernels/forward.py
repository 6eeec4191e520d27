"""Plans hopper/forward/kernel.cuh, with the tile planner before it and the merge after it where they are needed."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._base.dtypes import FP8
from ..._base.plan import PlanBuilder
from ..._base.rows import GROUP_ROWS, TILE_ROWS, WARP_ROWS, Rows, count_tiles
from ..._base.sizes import ceil_div, round_up
from ..._base.spec import Spec
from ..._jit.kernel import Launch
from ..._operations.transpose import column_alignment
from ..inputs import Inputs
from ..problem import Problem
from .forward_variant import ForwardVariant
from .params import fill_shared
from .persistent import launch_persistent, plan_workers
from .schedule import choose_cluster_size
from .split import count_slots, plan_merge
from .tile_queue import plan_queue


class ForwardChoice(NamedTuple):
    variant: ForwardVariant
    packing: int = 1  # the query heads that share a tile's rows
    most_parts: int = 1  # that a tile is split into; in a dense batch, exactly so many
    decode_queries: int = 0  # requests with at most so many are left to the decode kernel
    unpages: bool = False  # it reads a copy of the paged cache


def plan_forward(
    problem: Problem,
    choice: ForwardChoice,
    out: Spec,
    lse: Spec | None,
    builder: PlanBuilder,
    beside: Callable[[], None] | None = None,
) -> None:
    """The inputs are readable and have the variant's dtypes. An FP8 V is transposed, unless the kernel does that.

    `beside` launches the decode kernel of a mixed batch.
    """
    inputs, sequences, (variant, packing, parts, *_) = problem.inputs, problem.sequences, choice
    features, params = variant.features, variant.program.params()
    streams = inputs.batch * inputs.heads // packing
    row_tiles = count_tiles(inputs.queries * packing, sequences.ragged_count)
    params.reads_keys_once = row_tiles == 1 and packing == inputs.group
    key_bytes, may_share = inputs.k.shape[3] * inputs.k.itemsize, not (features.queued or features.split)
    params.cluster_size = choose_cluster_size(row_tiles, features.causal, key_bytes) if may_share else 1
    fill_shared(params, problem, out, lse, packing)
    params.most_parts, params.decode_queries = parts, choice.decode_queries
    main = plan_workers(params, builder, variant, streams, row_tiles, inputs.k.itemsize)
    params.v_alignment = column_alignment(inputs.k.shape[1], sequences.ragged_count)
    if features.paged:
        params.k_rows, params.v_rows = Rows.of(inputs.k), Rows.of(inputs.v)
    maps = _describe_rows(params, variant, inputs.q, out) | _describe_keys(params, variant, inputs)

    queue = [plan_queue(params, builder, sequences)] if features.queued else []
    merge = [_plan_parts(params, builder, variant, out)] if parts > 1 else []
    launch_persistent(params, builder, queue, beside, [main, *merge], maps)


def _plan_parts(params: Any, builder: PlanBuilder, variant: ForwardVariant, out: Spec) -> Launch:
    features, workers, tiles = variant.features, params.schedule.workers, params.schedule.tiles
    slots = count_slots(params, features.listed)
    if features.invariant:  # once the slots are used up, a worker folds a tile's parts in memory of its own
        slots = params.most_parts * min(workers, tiles)
        params.folded = builder.scratch((workers, TILE_ROWS, variant.value_dim + 8), torch.float32).address
    return plan_merge(params, builder, out.dtype, slots, TILE_ROWS, variant.value_dim, features.invariant)


def _describe_rows(params: Any, variant: ForwardVariant, q: Spec, out: Spec) -> dict[str, Any]:
    """The tensor maps of Q and the output. A TMA box can run through packed heads only if they are a power of two."""
    features, packing = variant.features, params.packing.heads

    def describe(spec: Spec, rows: int, dim: int) -> Any:
        if not features.packed:
            return spec.transpose(1, 2).tensor_map((1, rows, round_up(dim, 64)))
        box = (ceil_div(rows, packing), min(rows, packing), round_up(dim, 64))
        return spec.tensor_map(box, 1 if features.ragged else None)

    params.in_boxes = packing.bit_count() == 1
    if not params.in_boxes:
        return {}
    return {"q": describe(q, GROUP_ROWS, variant.head_dim), "out": describe(out, WARP_ROWS, variant.value_dim)}


def _describe_keys(params: Any, variant: ForwardVariant, inputs: Inputs) -> dict[str, Any]:
    """The tensor maps of K and V. Each block of a cluster loads its share of a block of keys."""
    k, v = inputs.k, inputs.v
    features, block_keys, share = variant.features, variant.tiling.block_keys, params.cluster_size

    def describe(spec: Spec, rows: int, columns: int, key_axis: int = 2) -> Any:
        return spec.tensor_map((1, rows, columns), key_axis if features.ragged and not features.paged else None)

    params.box_keys = block_keys // share
    # A box must lie in one page, and a window's blocks start at multiples of 16.
    if features.paged and not features.unpaged and inputs.keys > k.shape[1]:
        params.box_keys = math.gcd(k.shape[1], 16 if features.windowed else block_keys)
    if features.gathered:
        return {}
    key_columns = round_up(variant.head_dim, 128 if variant.storage != variant.dtype else 64)
    keys = describe(k.transpose(1, 2), params.box_keys, key_columns)
    if variant.dtype == FP8 and not features.transposes_v:
        return {"k": keys, "v": describe(v, variant.value_dim // share, block_keys, 3)}
    value_columns = round_up(variant.value_dim, 128 // variant.storage.itemsize)
    return {"k": keys, "v": describe(v.transpose(1, 2), params.box_keys, value_columns)}
