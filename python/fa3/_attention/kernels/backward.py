"""Plans the kernels of hopper/backward/."""

import functools
from typing import Any, NamedTuple

import torch

from ..._base.plan import PlanBuilder
from ..._base.rows import TILE_ROWS, WARP_ROWS, Packing, Rows, count_tiles
from ..._base.sizes import ceil_div
from ..._base.spec import Spec, address_of
from ..._jit.kernel import Launch
from ..._jit.program import Program
from ..problem import Problem
from .backward_schedule import divide_work, mirrors
from .backward_variant import (
    PASS_THREADS,
    ROW_TERMS_KEYS,
    BackwardTiling,
    BackwardVariant,
    Gradient,
    Phase,
    choose_backward_variant,
    surrounding_passes,
)
from .bias_squares import with_bias_in_squares
from .features import shared_features
from .panels import PANEL
from .panels_backward import PanelPass, panel_backward_program, panel_tiling
from .short import prefers_short_backward, short_launch

_LOG2_E = 1.4426950408889634
_COUNTER_BYTES = 16


class Upstream(NamedTuple):
    """The forward pass's results and their gradients, as batches with tokens first."""

    dout: Spec
    out: Spec
    lse: Spec
    dlse: Spec | None


def plan_backward(
    problem: Problem,
    upstream: Upstream,
    gradients: list[Spec],
    exact_lse: Spec | None,
    delta: Spec | None,
    builder: PlanBuilder,
) -> None:
    """The problem is prepared. Writes dQ, dK and dV; and a recomputed LSE and the delta, if they have places."""
    inputs, slope = problem.inputs, problem.scores.slope_hook()
    operands = [builder.readable(spec) for spec in (*inputs[:3], upstream.dout)]
    if inputs.has_large_heads:
        return _plan_in_panels(problem, upstream, operands, gradients, delta, builder)
    if prefers_short_backward(problem):
        launch = short_launch(problem, inputs.group, backward=True)
        params = _shared_params(problem, launch.program, WARP_ROWS)
        params.q_rows, params.k_rows, params.v_rows = map(Rows.of, operands[:3])
        _fill_saved(params, upstream, operands[3], builder)
        _fill_results(params, upstream, gradients, delta, builder)
        return builder.launch(params, launch)
    features = shared_features(problem.switches() | {"bias_in_squares": problem.copies_bias})
    variant = choose_backward_variant(
        inputs.dtype, inputs.head_dim, inputs.value_dim, features, slope, problem.deterministic
    )
    tiling = variant.tiling
    main = with_bias_in_squares(problem, not tiling.wide, builder) if problem.copies_bias else problem
    params = _shared_params(main, variant.program, tiling.block_queries)
    if problem.recomputes_row_terms:
        params.lse, params.exact_delta = _plan_row_terms(problem, variant, operands, exact_lse, builder)
    else:
        _fill_saved(params, upstream, operands[3], builder)
    _fill_results(params, upstream, gradients, delta, builder)
    # Under a mask, the tile that is first in order may reach a block long after the others.
    params.starts_cleared = features.masked and not problem.deterministic
    workers = _fill_phases(params, problem, tiling, builder.gpu.multiprocessors)

    blocks = inputs.heads * params.query_blocks
    params.dq_sums = builder.scratch((*inputs.q.shape[:3], tiling.dq_channels), torch.float32).address
    params.tile_sums = builder.scratch((params.divided_tiles, params.tile_slots, tiling.tile_sums_bytes)).address
    params.stats = builder.scratch((blocks, tiling.stats_bytes)).address
    params.counters = builder.scratch((_COUNTER_BYTES,)).address
    prepare, finish = variant.passes
    builder.launch(
        params,
        Launch(prepare, max(blocks, 2 * params.divided_tiles)),
        Launch(variant.program, workers),
        Launch(finish, blocks + ceil_div(128 * params.divided_tiles * tiling.pieces, PASS_THREADS)),
        **tensor_maps(problem, tiling.padded_dims, operands, tiling.block_queries, tiling.tile_keys),
    )


def _plan_in_panels(
    problem: Problem,
    upstream: Upstream,
    operands: list[Spec],
    gradients: list[Spec],
    delta: Spec | None,
    builder: PlanBuilder,
) -> None:
    inputs, features = problem.inputs, shared_features(problem.switches())
    tiling = panel_tiling(inputs.head_dim, inputs.value_dim)
    program = functools.partial(panel_backward_program, inputs.dtype, tiling, features, problem.scores.slope_hook())
    params = _shared_params(problem, program(PanelPass.DQ), PANEL)
    _fill_saved(params, upstream, operands[3], builder)
    _fill_results(params, upstream, gradients, delta, builder)
    params.key_tiles = count_tiles(inputs.keys, problem.sequences.ragged_count, PANEL)
    of_queries, of_keys = inputs.heads * params.query_blocks, inputs.kv_heads * inputs.batch * params.key_tiles
    params.stats = builder.scratch((of_queries, tiling.stats_bytes)).address
    params.counters = builder.scratch((_COUNTER_BYTES,)).address
    builder.launch(params, Launch(surrounding_passes(inputs.dtype, tiling, features.ragged)[0], of_queries))
    passes = list(PanelPass)[not problem.recomputes_row_terms :]
    launches = (Launch(program(each), of_keys if each >= PanelPass.DK else of_queries) for each in passes)
    builder.launch(params, *launches, **tensor_maps(problem, (PANEL, PANEL), operands, PANEL, PANEL))


def _fill_saved(params: Any, upstream: Upstream, dout: Spec, builder: PlanBuilder) -> None:
    """What each row's LSE and delta come from, unless they are recomputed."""
    params.lse = builder.contiguous(upstream.lse).address
    params.out_rows, params.dout_rows = Rows.of(builder.readable(upstream.out)), Rows.of(dout)


def _fill_results(
    params: Any, upstream: Upstream, gradients: list[Spec], delta: Spec | None, builder: PlanBuilder
) -> None:
    params.dq, params.dk, params.dv = (Gradient(Rows.of(x), x.shape[3]) for x in map(builder.writable, gradients))
    params.dlse, params.delta = upstream.dlse and builder.contiguous(upstream.dlse).address, address_of(delta)


def _shared_params(problem: Problem, program: Program, block_queries: int) -> Any:
    inputs, params = problem.inputs, program.params()
    problem.fill(params)
    params.score_gain = problem.scores.scale * _LOG2_E
    params.heads, params.kv_heads, params.group = inputs.heads, inputs.kv_heads, inputs.group
    params.packing = Packing.of(inputs.group)
    params.sequence_blocks = count_tiles(inputs.queries, problem.sequences.ragged_count, block_queries)
    params.query_blocks = inputs.batch * params.sequence_blocks
    return params


def tensor_maps(problem: Problem, dims: tuple[int, int], operands: list[Spec], queries: int, keys: int) -> Any:
    (dim, value_dim), ragged_axis = dims, 2 if problem.sequences.ragged else None
    boxes = {"q": (queries, dim), "k": (keys, dim), "v": (keys, value_dim), "dout": (queries, value_dim)}
    return {
        name: spec.transpose(1, 2).tensor_map((1, *box), ragged_axis)
        for (name, box), spec in zip(boxes.items(), operands, strict=True)
    }


def _plan_row_terms(
    problem: Problem, variant: BackwardVariant, operands: list[Spec], lse: Spec | None, builder: PlanBuilder
) -> tuple[int, int]:
    """Returns where the LSE and the delta will be."""
    params = _shared_params(problem, variant.program, TILE_ROWS)
    params.lse, params.exact_delta = (
        (given or builder.scratch(problem.lse_shape, torch.float32)).address for given in (lse, None)
    )
    maps = tensor_maps(problem, variant.tiling.padded_dims, operands, TILE_ROWS, ROW_TERMS_KEYS)
    builder.launch(params, Launch(variant.row_terms, params.heads * params.query_blocks), **maps)
    return params.lse, params.exact_delta


def _fill_phases(params: Any, problem: Problem, tiling: BackwardTiling, multiprocessors: int) -> int:
    """Returns the number of workers."""
    body, tail = divide_work(problem, tiling, multiprocessors)
    for index, (streams, parts, section) in enumerate((body, tail)):
        params.phases[index] = Phase(index * body.streams, parts, streams * parts, min(section, streams * parts))
    params.key_tiles = count_tiles(problem.inputs.keys, problem.sequences.ragged_count, tiling.tile_keys)
    params.mirrored_streams = body.streams * mirrors(problem, tiling, multiprocessors)
    params.first_divided = body.streams * (body.parts == 1)
    params.tile_slots = tail.parts if problem.deterministic else 1
    params.divided_tiles = params.key_tiles * sum(each.streams for each in (body, tail) if each.parts > 1)
    return min(multiprocessors, params.key_tiles * sum(each.streams * each.parts for each in (body, tail)))
