"""Launches csrc/cutlass_kernels/quantize.cuh."""

import ctypes
import functools
from typing import NamedTuple

import torch

from .._jit.launch import Launch
from .._jit.program import Program, make_program
from .common import CPP_TYPES, DTYPE_NAMES, FP8, addressable, cache_per_thread, ceil_div, round_up
from .rows import Lengths, Packing, Ragged, Rows, count_tiles
from .transpose import Transposed, new_transposed

_REPAIR_BLOCKS = 256  # nearly always they find nothing to do, so they must be few enough to start at once
Sizes = tuple[int, ...]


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
        *((name, ctypes.c_uint32) for name in ("sample_blocks", "kv_blocks", "repair_splits", "centres_keys")),
    )


class Quantized(NamedTuple):
    """Rotated Q and K as (batch, seq, head, dim), what undoes the scales and the shifts, and the transposed V."""

    q: torch.Tensor
    k: torch.Tensor
    q_descales: torch.Tensor  # (sequence, stream, tile of 128 rows)
    kv_descales: torch.Tensor  # (sequence, kv_head, K or V)
    means: torch.Tensor  # (sequence, kv_head, K or V, dim)
    values: torch.Tensor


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


@cache_per_thread
def _plan(
    dtype: torch.dtype, device: int, q_shape: Sizes, v_shape: Sizes, ragged_sequences: int, packing: int, lse: bool
) -> list[Launch]:
    (batch, queries, heads, head_dim), (_, keys, kv_heads, value_dim) = q_shape, v_shape
    query_tiles, key_tiles = count_tiles(queries * packing, ragged_sequences), count_tiles(keys, ragged_sequences)
    streams = 2 * (ragged_sequences or batch) * kv_heads
    q_blocks, kv_blocks = batch * heads // packing * query_tiles, 2 * batch * kv_heads * key_tiles
    splits = min(key_tiles, ceil_div(_REPAIR_BLOCKS, streams))
    quantize, repair = quantize_programs(dtype, head_dim, value_dim, ragged_sequences > 0, packing > 1)
    # Q hides the sample's latency, unless its share of the LSE needs K's mean.
    launches = [
        Launch(quantize, device, streams + (0 if lse else q_blocks)),
        Launch(quantize, device, kv_blocks + (q_blocks if lse else 0)),
        Launch(repair, device, streams * splits),
    ]
    launches[0].params.sample_blocks, launches[1].params.kv_blocks = streams, kv_blocks
    for params in (launch.params for launch in launches):
        params.q_lengths, params.k_lengths = (Lengths(None, tokens, ragged_sequences) for tokens in (queries, keys))
        params.heads, params.q_streams, params.kv_heads = heads, heads // packing, kv_heads
        params.query_tiles, params.key_tiles, params.repair_splits = query_tiles, key_tiles, splits
        params.packing = Packing.of(packing)
    return launches


def run_quantize(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lse: torch.Tensor | None,
    scale: float,
    ragged: Ragged | None = None,
    packing: int = 1,
    centres_keys: bool = True,
) -> Quantized:
    """Also fills `lse` with what taking out K's mean takes from it."""
    q, k, v = addressable(q), addressable(k), addressable(v)
    (batch, queries, heads, head_dim), (_, keys, kv_heads, value_dim) = q.shape, v.shape
    dim, ragged_sequences = rotated_dim(head_dim, value_dim), ragged.sequences if ragged else 0
    launches = _plan(q.dtype, q.get_device(), q.shape, v.shape, ragged_sequences, packing, lse is not None)
    q_descales = q.new_empty((batch, heads // packing, launches[0].params.query_tiles), dtype=torch.float32)
    result = Quantized(
        q.new_empty((batch, heads, queries, dim), dtype=FP8).transpose(1, 2),
        q.new_empty((batch, kv_heads, keys, dim), dtype=FP8).transpose(1, 2),
        q_descales.expand(ragged_sequences, -1, -1) if ragged else q_descales,
        q.new_empty((ragged_sequences or batch, kv_heads, 2), dtype=torch.float32),
        q.new_empty((ragged_sequences or batch, kv_heads, 2, dim), dtype=torch.float32),
        new_transposed(v.shape, v.device, ragged),
    )
    overflows, sources = torch.empty_like(result.kv_descales), (Rows.of(q), Rows.of(k), Rows.of(v))
    addresses, v_out = [tensor.data_ptr() for tensor in result[:-1]], Transposed.of(result.values, keys, ragged)
    for launch in launches:
        params = launch.params
        params.q, params.k, params.v = sources
        params.q_out, params.k_out, params.q_descales, params.kv_descales, params.means = addresses
        params.v_out, params.overflows, params.centres_keys = v_out, overflows.data_ptr(), centres_keys
        params.lse, params.softmax_scale = None if lse is None else lse.data_ptr(), scale
        if ragged:
            params.q_lengths.offsets, params.k_lengths.offsets = (
                ragged.q_offsets.data_ptr(),
                ragged.k_offsets.data_ptr(),
            )
        launch()
    return result
