"""Launches csrc/cutlass_kernels/quantize.cuh."""

import ctypes
import functools
from typing import NamedTuple

import torch

from .._jit.launch import Launch
from .._jit.program import Program, make_program
from .common import CPP_TYPES, DTYPE_NAMES, FP8, Rows, addressable, cache_per_thread, ceil_div
from .forward_variant import TILE_ROWS

_REPAIR_BLOCKS = 256  # nearly always they find nothing to do, so they must be few enough to start at once


class QuantizeParams(ctypes.Structure):
    _fields_ = (
        *((name, Rows) for name in ("q", "k", "v")),
        *((name, ctypes.c_void_p) for name in ("q_out", "k_out", "v_out", "lse")),
        *((name, ctypes.c_void_p) for name in ("q_descales", "kv_descales", "means", "overflows")),
        ("softmax_scale", ctypes.c_float),
        *((name, ctypes.c_int32) for name in ("queries", "keys", "padded_keys")),
        *((name, ctypes.c_uint32) for name in ("heads", "kv_heads", "query_tiles", "key_tiles")),
        *((name, ctypes.c_uint32) for name in ("sample_blocks", "kv_blocks", "repair_splits")),
    )


class Quantized(NamedTuple):
    """Rotated Q and K as (batch, seq, head, dim), and what undoes the scales and the shifts."""

    q: torch.Tensor
    k: torch.Tensor
    q_descales: torch.Tensor  # (batch, head, tile of 128 rows)
    kv_descales: torch.Tensor  # (batch, kv_head, K or V)
    means: torch.Tensor  # (batch, kv_head, K or V, dim)


@functools.cache
def quantize_programs(dtype: torch.dtype, head_dim: int) -> tuple[Program, Program]:
    """The kernel that quantises, and the one that repairs what overflowed."""
    quantize, repair = (
        make_program(
            f"the {DTYPE_NAMES[dtype]} {title} for head dim {head_dim}",
            "csrc/cutlass_kernels/quantize.cuh",
            function,
            QuantizeParams,
            {"element": CPP_TYPES[dtype], "head_dim": head_dim},
            threads=2 * head_dim,
            min_blocks=resident_threads // (2 * head_dim),
        )
        for title, function, resident_threads in (
            ("quantiser", "quantize", 1024 if head_dim == 256 else 768),
            ("overflow repair", "repair_overflows", 512),
        )
    )
    return quantize, repair


@cache_per_thread
def _plan(
    dtype: torch.dtype, device: int, q_shape: tuple[int, ...], kv_heads: int, keys: int, lse: bool
) -> list[Launch]:
    batch, queries, heads, head_dim = q_shape
    query_tiles, key_tiles = ceil_div(queries, TILE_ROWS), ceil_div(keys, TILE_ROWS)
    streams, q_blocks = 2 * batch * kv_heads, batch * heads * query_tiles
    splits = min(key_tiles, ceil_div(_REPAIR_BLOCKS, streams))
    quantize, repair = quantize_programs(dtype, head_dim)
    # Q hides the sample's latency, unless its share of the LSE needs K's mean.
    launches = [
        Launch(quantize, device, streams + (0 if lse else q_blocks)),
        Launch(quantize, device, streams * key_tiles + (q_blocks if lse else 0)),
        Launch(repair, device, streams * splits),
    ]
    launches[0].params.sample_blocks, launches[1].params.kv_blocks = streams, streams * key_tiles
    for params in (launch.params for launch in launches):
        params.queries, params.keys, params.heads, params.kv_heads = queries, keys, heads, kv_heads
        params.query_tiles, params.key_tiles, params.repair_splits = query_tiles, key_tiles, splits
    return launches


def run_quantize(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, v_out: torch.Tensor, lse: torch.Tensor | None, scale: float
) -> Quantized:
    """Also fills `v_out` with the transposed V, and `lse` with what taking out K's mean takes from it."""
    q, k, v = addressable(q), addressable(k), addressable(v)
    (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = q.shape, k.shape
    result = Quantized(
        q.new_empty((batch, heads, queries, head_dim), dtype=FP8).transpose(1, 2),
        q.new_empty((batch, kv_heads, keys, head_dim), dtype=FP8).transpose(1, 2),
        q.new_empty((batch, heads, ceil_div(queries, TILE_ROWS)), dtype=torch.float32),
        q.new_empty((batch, kv_heads, 2), dtype=torch.float32),
        q.new_empty((batch, kv_heads, 2, head_dim), dtype=torch.float32),
    )
    overflows, sources = torch.empty_like(result.kv_descales), (Rows.of(q), Rows.of(k), Rows.of(v))
    for launch in _plan(q.dtype, q.get_device(), q.shape, kv_heads, keys, lse is not None):
        params = launch.params
        params.q, params.k, params.v = sources
        params.q_out, params.k_out, params.q_descales, params.kv_descales, params.means = (t.data_ptr() for t in result)
        params.v_out, params.padded_keys, params.overflows = v_out.data_ptr(), v_out.shape[3], overflows.data_ptr()
        params.lse, params.softmax_scale = None if lse is None else lse.data_ptr(), scale
        launch()
    return result
