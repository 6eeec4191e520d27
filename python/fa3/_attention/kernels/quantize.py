"""Plans csrc/cutlass_kernels/quantize.cuh, the pass that `fp8=True` runs before attention."""

import ctypes
import functools

import torch

from ..._base.descales import Factors
from ..._base.dtypes import CPP_TYPES, DTYPE_NAMES, FP8
from ..._base.plan import PlanBuilder
from ..._base.rows import Lengths, Packing, Rows, count_tiles
from ..._base.sizes import ceil_div, round_up
from ..._base.spec import Spec, address_of
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..._operations.transpose import Transposed, transposed_shape
from ..problem import Problem

_REPAIR_BLOCKS = 256  # nearly always they find nothing to do, so they must be few enough to start at once


class QuantizeParams(ctypes.Structure):
    _fields_ = (
        *((name, Rows) for name in ("q", "k", "v")),
        *((name, ctypes.c_void_p) for name in ("q_out", "k_out", "lse")),
        *((name, ctypes.c_void_p) for name in ("q_descales", "kv_descales", "means", "overflows")),
        ("v_out", Transposed),
        *((name, Lengths) for name in ("q_lengths", "k_lengths")),
        ("packing", Packing),
        ("softmax_scale", ctypes.c_float),
        *((name, ctypes.c_uint32) for name in ("heads", "q_streams", "kv_heads", "query_tiles", "key_tiles")),
        *(
            (name, ctypes.c_uint32)
            for name in ("sample_blocks", "kv_blocks", "repair_splits", "centres_keys", "centres_values")
        ),
    )


def rotated_dim(head_dim: int, value_dim: int) -> int:
    """The rotation needs a power of two, and one block of threads serves Q, K and V."""
    return max(1 << (max(head_dim, value_dim) - 1).bit_length(), 64)


def quantize_programs(
    dtype: torch.dtype, head_dim: int, value_dim: int, ragged: bool = False, packed: bool = False
) -> tuple[Program, Program]:
    """The kernel that quantises, and the one that repairs what overflowed."""
    kind = (dtype, round_up(head_dim, 8), round_up(value_dim, 8), ragged)
    return _program(False, *kind, packed or ragged), _program(True, *kind, False)


@functools.cache
def _program(repairs: bool, dtype: torch.dtype, head_dim: int, value_dim: int, ragged: bool, packed: bool) -> Program:
    padded_dim = rotated_dim(head_dim, value_dim)
    resident_threads = 512 if repairs else 1024 if padded_dim == 256 else 768
    kind = f"{DTYPE_NAMES[dtype]}{' ragged' if ragged else ' packed' * packed}"
    dims = {"head_dim": head_dim, "value_dim": value_dim, "padded_dim": padded_dim}
    return make_program(
        f"the {kind} {'overflow repair' if repairs else 'quantiser'} for head dim {head_dim}",
        "csrc/cutlass_kernels/quantize.cuh",
        "repair_overflows" if repairs else "quantize",
        QuantizeParams,
        {"element": CPP_TYPES[dtype], **dims, "ragged": ragged, "packed": packed},
        threads=2 * padded_dim,
        min_blocks=resident_threads // (2 * padded_dim),
    )


def plan_quantize(problem: Problem, packing: int, lse: Spec | None, builder: PlanBuilder) -> Problem:
    """Returns the problem that is left: rotated FP8 inputs with V transposed, and what undoes their scales and shifts.

    The inputs are readable. `lse` is filled with what taking out K's mean takes from it.
    """
    inputs, sequences, params = problem.inputs, problem.sequences, QuantizeParams()
    batch, kv_heads, dim = inputs.batch, inputs.kv_heads, rotated_dim(inputs.head_dim, inputs.value_dim)
    params.q, params.k, params.v = map(Rows.of, inputs[:3])
    params.q_lengths = Lengths(address_of(sequences.q_offsets), inputs.queries, sequences.ragged_count)
    params.k_lengths = Lengths(address_of(sequences.k_offsets), inputs.keys, sequences.ragged_count)
    params.heads, params.q_streams, params.kv_heads = inputs.heads, inputs.heads // packing, kv_heads
    params.query_tiles = count_tiles(inputs.queries * packing, sequences.ragged_count)
    params.key_tiles, params.packing = count_tiles(inputs.keys, sequences.ragged_count), Packing.of(packing)
    params.softmax_scale, (params.centres_keys, params.centres_values) = problem.scores.scale, problem.centred

    q = builder.scratch((batch, inputs.heads, inputs.queries, dim), FP8).transpose(1, 2)
    k = builder.scratch((batch, kv_heads, inputs.keys, dim), FP8).transpose(1, 2)
    v = builder.scratch(transposed_shape(inputs.v.shape, sequences.ragged_count), FP8)
    q_descales = builder.scratch((batch, params.q_streams, params.query_tiles), torch.float32)
    # The third axis of these is K or V.
    kv_descales, overflows = (builder.scratch((sequences.count, kv_heads, 2), torch.float32) for _ in range(2))
    means = builder.scratch((sequences.count, kv_heads, 2, dim), torch.float32)
    params.q_out, params.k_out, params.v_out = (
        q.address,
        k.address,
        Transposed.of(v, inputs.keys, sequences.ragged_count),
    )
    params.q_descales, params.kv_descales, params.means = q_descales.address, kv_descales.address, means.address
    params.overflows, params.lse = overflows.address, address_of(lse)
    _plan_launches(params, problem, builder)

    if sequences.ragged:  # all sequences number their tiles together
        q_descales = q_descales.viewed((sequences.count, *q_descales.shape[1:]), (0, *q_descales.strides[1:]))
    v_descale = Factors(1.0, kv_descales.select(2, 1))
    return problem._replace(
        inputs=inputs._replace(q=q, k=k, v=v, transposed_v=True),
        scores=problem.scores._replace(q_descale=q_descales, k_descale=kv_descales.select(2, 0)),
        weights=problem.weights._replace(v_descale=v_descale, v_means=means.select(2, 1)),
    )


def _plan_launches(params: QuantizeParams, problem: Problem, builder: PlanBuilder) -> None:
    """The first samples K and V for their means and ranges, the second rounds them, and the third mends overflows."""
    inputs, ragged = problem.inputs, problem.sequences.ragged
    quantize, repair = quantize_programs(
        inputs.dtype, inputs.head_dim, inputs.value_dim, ragged, params.packing.heads > 1
    )
    streams = 2 * problem.sequences.count * inputs.kv_heads
    q_blocks = inputs.batch * params.q_streams * params.query_tiles
    kv_blocks = 2 * inputs.batch * inputs.kv_heads * params.key_tiles
    params.repair_splits = min(params.key_tiles, ceil_div(_REPAIR_BLOCKS, streams))
    sampling, rounding = QuantizeParams.from_buffer_copy(params), QuantizeParams.from_buffer_copy(params)
    sampling.sample_blocks, rounding.kv_blocks = streams, kv_blocks
    # Rounding Q hides the sample's latency, unless Q's share of the LSE has to wait for K's mean.
    builder.launch(sampling, Launch(quantize, streams + (0 if params.lse else q_blocks)))
    builder.launch(rounding, Launch(quantize, kv_blocks + (q_blocks if params.lse else 0)))
    builder.launch(params, Launch(repair, streams * params.repair_splits))
