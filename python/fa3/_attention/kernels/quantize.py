"""Plans csrc/cutlass_kernels/quantize/, the pass that `int8=True` and `fp8=True` run before attention."""

import ctypes
import functools
from typing import Any

import torch

from ..._base.descales import Factors
from ..._base.dtypes import CPP_TYPES, DTYPE_NAMES, FP8
from ..._base.plan import PlanBuilder
from ..._base.rows import Lengths, Rows, count_tiles
from ..._base.sizes import ceil_div, round_up
from ..._base.spec import address_of
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..._operations.transpose import Transposed, transposed_shape
from ..problem import Problem
from .features import name_dims
from .seen_keys import plan_seen_keys

ROTATED_CHANNELS = 64  # Q and K are padded to a multiple
_REPAIR_BLOCKS = 256  # nearly always they find nothing to do, so they must be few enough to start at once
_KERNELS = {
    "sample": ("sample", "sampler of means"),
    "round_tiles": ("round", "quantiser"),
    "repair_overflows": ("round", "overflow repair"),
}


class QuantizeParams(ctypes.Structure):
    _fields_ = (
        *((name, Rows) for name in ("k", "v")),
        *((name, ctypes.c_void_p) for name in ("k_out", "k_sizes", "k_means", "v_units", "v_means", "overflows")),
        ("v_out", Transposed),
        ("k_lengths", Lengths),
        ("seen", ctypes.c_void_p),  # null where all keys are
        ("seen_head_words", ctypes.c_int64),
        *((name, ctypes.c_uint32) for name in ("key_tiles", "value_tiles", "tiles")),  # the last is the larger of them
        *((name, ctypes.c_uint32) for name in ("kv_heads", "repair_splits", "centres_keys", "centres_values")),
    )


def quantize_programs(
    dtype: torch.dtype, head_dim: int, value_dim: int, block_keys: int, ragged: bool = False
) -> list[Program]:
    """In the order in which they run. `value_dim` is 0 if V stays as it is."""
    kind = dtype, round_up(head_dim, 8), round_up(value_dim, 8), ragged
    programs = [_program("sample", *kind), _program("round_tiles", *kind, block_keys)]
    return [*programs, _program("repair_overflows", *kind)] if value_dim else programs


@functools.cache
def _program(
    function: str, dtype: torch.dtype, head_dim: int, value_dim: int, ragged: bool, block_keys: int = 0
) -> Program:
    (header, name), threads = _KERNELS[function], 2 * round_up(max(head_dim, value_dim), ROTATED_CHANNELS)
    sides = f"K and V of head dim {name_dims(head_dim, value_dim)}" if value_dim else f"K of head dim {head_dim}"
    resident_threads = 512 if block_keys > 128 or dtype == torch.float16 else 768  # those need more registers
    options: dict[str, Any] = {"element": CPP_TYPES[dtype], "ragged": ragged, "rounds_v": value_dim > 0}
    return make_program(
        f"the {DTYPE_NAMES[dtype]}{' ragged' * ragged} {name} for {sides}",
        f"csrc/cutlass_kernels/quantize/{header}.cuh",
        function,
        QuantizeParams,
        options | {"head_dim": head_dim, "value_dim": value_dim, "block_keys": block_keys},
        threads=threads,
        min_blocks=ceil_div(resident_threads, threads) if block_keys else 1,
    )


def plan_quantize(problem: Problem, block_keys: int, builder: PlanBuilder) -> Problem:
    """Returns the problem that is left: a rotated INT8 K, perhaps a transposed FP8 V, and their units and means.

    The inputs are readable, and `block_keys` is the attention kernel's.
    """
    inputs, sequences, params = problem.inputs, problem.sequences, QuantizeParams()
    value_dim = inputs.value_dim if problem.weights.rounds_v else 0
    sample, rounding, *repair = quantize_programs(
        inputs.dtype, inputs.head_dim, value_dim, block_keys, sequences.ragged
    )
    params.k, params.k_lengths = (
        Rows.of(inputs.k),
        Lengths(address_of(sequences.k_offsets), inputs.keys, sequences.ragged_count),
    )
    params.kv_heads, (params.centres_keys, params.centres_values) = inputs.kv_heads, problem.centred
    params.key_tiles = count_tiles(inputs.keys, sequences.ragged_count, block_keys)
    params.value_tiles = count_tiles(inputs.keys, sequences.ragged_count)
    params.tiles = max(params.key_tiles, params.value_tiles) if repair else params.key_tiles
    if seen := plan_seen_keys(problem, builder):
        params.seen, params.seen_head_words = seen.address, seen.strides[0] * (seen.shape[0] > 1)

    channels, heads, sides = sample.threads // 2, sequences.count * inputs.kv_heads, 1 + len(repair)
    problem = _with_rounded_keys(problem, params, channels, builder)
    launches = [Launch(sample, sides * heads), Launch(rounding, sides * inputs.batch * inputs.kv_heads * params.tiles)]
    if repair:
        problem = _with_rounded_values(problem, params, channels, builder)
        params.repair_splits = min(params.value_tiles, ceil_div(_REPAIR_BLOCKS, heads))
        launches.append(Launch(repair[0], heads * params.repair_splits))
    builder.launch(params, *launches)
    return problem


def _with_rounded_keys(problem: Problem, params: QuantizeParams, channels: int, builder: PlanBuilder) -> Problem:
    inputs, sequences = problem.inputs, problem.sequences
    heads = inputs.batch, inputs.kv_heads
    k = builder.scratch((*heads, inputs.keys, round_up(inputs.head_dim, ROTATED_CHANNELS)), torch.int8).transpose(1, 2)
    sizes = builder.scratch((*heads, 2 * params.key_tiles), torch.float32)  # a unit and a length for each block
    means = builder.scratch((sequences.count, inputs.kv_heads, channels // 2), torch.float32)  # as pairs of 16 bits
    params.k_out, params.k_sizes, params.k_means = k.address, sizes.address, means.address
    if sequences.ragged:  # all sequences number their blocks together
        sizes = sizes.viewed((sequences.count, *sizes.shape[1:]), (0, *sizes.strides[1:]))
    return problem._replace(inputs=inputs._replace(k=k), scores=problem.scores._replace(k_descale=sizes, k_means=means))


def _with_rounded_values(problem: Problem, params: QuantizeParams, channels: int, builder: PlanBuilder) -> Problem:
    inputs, sequences = problem.inputs, problem.sequences
    heads = sequences.count, inputs.kv_heads
    v = builder.scratch(transposed_shape(inputs.v.shape, sequences.ragged_count), FP8)
    units, overflows = (builder.scratch(heads, torch.float32) for _ in range(2))
    means = builder.scratch((*heads, channels), torch.float32)
    params.v, params.v_out = Rows.of(inputs.v), Transposed.of(v, inputs.keys, sequences.ragged_count)
    params.v_units, params.overflows, params.v_means = units.address, overflows.address, means.address
    weights = problem.weights._replace(v_descale=Factors(1.0, units), v_means=means)
    return problem._replace(inputs=inputs._replace(v=v, transposed_v=True), weights=weights)
