"""Plans hopper/panels/forward.cuh, for large heads and for sparse calls."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._base.dtypes import CPP_TYPES, FP8, STORAGE_NAMES
from ..._base.plan import PlanBuilder
from ..._base.rows import GROUP_ROWS, Rows, count_tiles
from ..._base.sizes import ceil_div, round_up
from ..._base.spec import Spec
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..._jit.wgmma import define_wgmma
from ..problem import Problem
from .bias_squares import with_bias_in_squares
from .features import Features, name_dims
from .params import fill_q_tail, fill_shared, forward_params
from .persistent import launch_persistent, plan_workers
from .split import SLOTS_PER_WORKER, choose_most_parts, count_slots, plan_merge
from .tile_queue import plan_queue
from .tiles import SHARED_LIMIT, has_small_pages

PANEL, PANEL_THREADS = 64, 512  # tokens, and channels
# With more queries, a request's tiles differ too much in their keys. With more waves, the queue balances as well.
_MOST_STRETCH_QUERIES, _MOST_STRETCH_WAVES = 512, 8
_LARGEST_TEAM = 12
_MOST_UNCUT_KEYS = 512  # no cut would pay, and even a merge with nothing to do takes 2 µs


def wgmma_shapes(dtype: torch.dtype) -> list[str]:
    return [define_wgmma(CPP_TYPES[dtype], PANEL, mn_major) for mn_major in (False, True)]


@dataclasses.dataclass(frozen=True)
class PanelVariant:
    dtype: torch.dtype  # that is multiplied
    storage: torch.dtype  # of K and V
    out_dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: Features
    shares_v: bool = False  # V is the first channels of K
    scaled_rows: bool = False
    sparse: bool = False

    @property
    def held_panels(self) -> int:
        """Of Q, in registers. That spares shared memory's room and its bandwidth."""
        features = self.features
        others = features.transforms + features.dropout + (features.bias.itemsize // 2 if features.bias else 0)
        is_heavy = features.score_mod is not None and features.score_mod.heavy
        return min(max(4 - others - is_heavy, 1), self.head_dim // PANEL)

    @functools.cached_property
    def program(self) -> Program:
        own = {"shares_v": self.shares_v, "scaled_rows": self.scaled_rows, "sparse": self.sparse}
        kind = " on ".join(dict.fromkeys(STORAGE_NAMES[dtype] for dtype in (self.dtype, self.storage)))
        kind += self.features.names + "".join(f" {name.replace('_', '-')}" for name in own if own[name])
        types = {"element": self.dtype, "storage": self.storage, "output": self.out_dtype}
        return make_program(
            f"{kind} attention in panels for head dim {name_dims(self.head_dim, self.value_dim)}",
            "hopper/panels/forward.cuh",
            "panel_forward",
            forward_params(*self.features.hooks, shares_v=self.shares_v),
            {
                **{name: CPP_TYPES[dtype] for name, dtype in types.items()},
                "head_dim": self.head_dim,
                "value_dim": self.value_dim,
                "held_panels": self.held_panels,
                "queued": self.features.queued,
                **self.features.options(forward=True),
                **own,
            },
            threads=PANEL_THREADS,
            shared_bytes=SHARED_LIMIT,
            definitions=[*wgmma_shapes(self.dtype), *(hook.source for hook in self.features.hooks)],
        )


_variant = functools.lru_cache(maxsize=512)(PanelVariant)


def _choose_variant(problem: Problem, split: bool) -> PanelVariant:
    """FP8 is multiplied in 16 bits. The kernel widens a cache, and other inputs are copied."""
    inputs, sequences = problem.inputs, problem.sequences
    dtype = torch.float16 if inputs.dtype.itemsize == 1 else inputs.dtype
    storage = FP8 if inputs.scaled_rows else inputs.k.dtype if sequences.reads_cache else dtype
    lacks_boxes = has_small_pages(inputs.k.shape[1], inputs.keys) or storage != dtype
    gathered = sequences.sparse or (sequences.paged and lacks_boxes)
    features = Features(
        **problem.switches(), bias_in_squares=problem.copies_bias, packed=True, split=split, gathered=gathered
    )
    dims = round_up(inputs.head_dim, PANEL), round_up(inputs.value_dim, 2 * PANEL)
    layout = inputs.v_in_k and dims[1] <= dims[0], inputs.scaled_rows, sequences.sparse
    return _variant(dtype, storage, inputs.out_dtype, *dims, features, *layout)


class PanelChoice(NamedTuple):
    variant: PanelVariant
    most_parts: int  # that a tile is split into; in a dense batch, exactly so many
    decode_queries: int  # requests with at most so many are left to the decode kernel
    team_size: int = 0  # unless 0, hopper/panels/schedule.cuh shares out the work, with no planner


def _choose_team_size(row_tiles: int, workers: int) -> int:
    """Memory cannot keep up with a lone worker. But a large team may leave some of its members, or of the GPU, idle."""

    def time(size: int) -> float:
        return ceil_div(row_tiles, size) / (workers // size) * (1 + 0.6 / size**2)

    return min(range(1, min(_LARGEST_TEAM, workers) + 1), key=time)


def _suits_stretches(problem: Problem, tiles: int, workers: int) -> bool:
    """Decoding and short chunks, where the requests have about as many queries each."""
    sequences, queries = problem.sequences, problem.longest_queries
    if sequences.sparse and round_up(tiles, workers) <= 1.1 * tiles:  # all are alike, and fill their waves
        return False
    may_split = sequences.most_parts > 1 and not sequences.batch_invariant and not problem.weights.tracks_maxima
    is_even = not sequences.ragged or problem.inputs.queries >= 0.75 * sequences.count * queries
    is_small = queries <= _MOST_STRETCH_QUERIES and tiles <= _MOST_STRETCH_WAVES * workers
    # The kernel counts blocks in 32 bits. With bad offsets, each request may have all of the tiles.
    fits = max(sequences.ragged_count, 1) * tiles * (problem.inputs.keys // PANEL + 8) < 2**31
    return sequences.reads_cache and not problem.visibility.masked and may_split and is_even and is_small and fits


def choose_panels(problem: Problem, decode_queries: int, workers: int) -> PanelChoice:
    inputs, sequences, packing = problem.inputs, problem.sequences, problem.packing
    tiles = inputs.batch * inputs.heads // packing * ceil_div(inputs.queries * packing, GROUP_ROWS)
    if _suits_stretches(problem, tiles, workers):
        team_size = _choose_team_size(ceil_div(problem.longest_queries * packing, GROUP_ROWS), workers)
        parts = sequences.most_parts if problem.longest_row > _MOST_UNCUT_KEYS else 1
        return PanelChoice(_choose_variant(problem, True), parts, 0, team_size)
    parts = 1 if sequences.batch_invariant else choose_most_parts(problem, tiles, workers)
    return PanelChoice(_choose_variant(problem, parts > 1 or sequences.reads_cache), parts, decode_queries)


def plan_panels(
    problem: Problem,
    choice: PanelChoice,
    out: Spec,
    lse: Spec | None,
    builder: PlanBuilder,
    beside: Callable[[], None] | None,
) -> None:
    """The problem is prepared. `beside` launches the decode kernel of a mixed batch."""
    inputs, sequences, packing, (variant, parts, *_) = problem.inputs, problem.sequences, problem.packing, choice
    streams, rows = inputs.batch * inputs.heads // packing, inputs.queries * packing
    features, params = variant.features, variant.program.params()
    storage = None if sequences.reads_cache else variant.storage
    q, k = builder.readable(inputs.q, variant.dtype), builder.readable(inputs.k, storage)
    v = k if variant.shares_v else builder.readable(inputs.v, storage)
    problem = problem._replace(inputs=inputs._replace(q=q, k=k, v=v))
    if features.bias_in_squares:
        problem = with_bias_in_squares(problem, False, builder)

    # A tile has so few rows that L2 could not keep up with each block's own loads.
    row_tiles = count_tiles(rows, sequences.ragged_count, GROUP_ROWS)
    cluster_size = 2 if not (features.queued or features.split) and (row_tiles % 2 == 0 or row_tiles > 8) else 1
    params.reads_keys_once = rows <= GROUP_ROWS * max(sequences.ragged_count, 1) and packing == inputs.group
    fill_shared(params, problem, out, lse, packing)
    if variant.shares_v:
        fill_q_tail(params, problem.inputs, variant.value_dim)
    params.most_parts, params.cluster_size, params.decode_queries = parts, cluster_size, choice.decode_queries
    params.k_rows, params.v_rows = Rows.of(k), Rows.of(v)
    maps = _describe_keys(params, features, problem)
    if choice.team_size:
        params.team_size = choice.team_size
        main = Launch(variant.program, builder.gpu.multiprocessors // choice.team_size * choice.team_size)
        queue, slots = [], SLOTS_PER_WORKER * main.blocks
    else:
        main = plan_workers(params, builder, variant, streams, row_tiles, k.itemsize)
        unsplit = sequences._replace(batch_invariant=False)  # needs no fixed parts
        queue = [plan_queue(params, builder, unsplit, GROUP_ROWS)] if features.queued else []
        slots = count_slots(params, features.listed)
    merge = [plan_merge(params, builder, out.dtype, slots, GROUP_ROWS, variant.value_dim)] if parts > 1 else []
    launch_persistent(params, builder, queue, beside, [main, *merge], maps)


def _describe_keys(params: Any, features: Features, problem: Problem) -> dict[str, Any]:
    """The tensor maps of K and V. A box must lie in one page."""
    _, k, v = problem.inputs[:3]
    crosses_pages = features.paged and problem.inputs.keys > k.shape[1]
    params.box_keys = math.gcd(k.shape[1], PANEL) if crosses_pages else PANEL // params.cluster_size
    ragged_axis = 2 if features.ragged and not features.paged else None
    sides = {} if features.gathered else {"k": k, "v": v}
    return {name: x.transpose(1, 2).tensor_map((1, params.box_keys, PANEL), ragged_axis) for name, x in sides.items()}
