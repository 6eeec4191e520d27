"""Launches csrc/cutlass_kernels/append_kv.cuh."""

import ctypes
import functools
from typing import NamedTuple

import torch

from .._jit.launch import Launch
from .._jit.program import Program, make_program
from .common import CPP_TYPES, cache_per_thread
from .rows import Lengths, PerHead, Rows

_VECTOR_CHANNELS = 8


class NewTokens(NamedTuple):
    """K or V, the cache that it goes to, and its descale as the host or else the device knows it."""

    source: torch.Tensor
    cache: torch.Tensor
    host_descale: float
    descale: torch.Tensor | None


class Side(ctypes.Structure):
    """The steps are the bytes between channels."""

    _fields_ = (
        *((name, Rows) for name in ("source", "cache")),
        *((name, ctypes.c_int64) for name in ("source_step", "cache_step")),
        ("descale", PerHead),
        ("host_descale", ctypes.c_float),
        ("channels", ctypes.c_int32),
    )

    @classmethod
    def of(cls, new: NewTokens) -> "Side":
        steps = (tensor.stride(3) * tensor.itemsize for tensor in (new.source, new.cache))
        rows = Rows.of(new.source), Rows.of(new.cache)
        return cls(*rows, *steps, PerHead.of(new.descale), new.host_descale, new.source.shape[3])


class AppendParams(ctypes.Structure):
    _fields_ = (
        *((name, Side) for name in ("k", "v")),
        ("lengths", Lengths),
        *((name, ctypes.c_void_p) for name in ("page_table", "cache_seqlens")),
        *((name, ctypes.c_int64) for name in ("table_stride", "entry_stride", "seqlens_stride")),
        *((name, ctypes.c_int32) for name in ("table_entries", "pages", "page_size", "heads")),
    )


@functools.cache
def append_program(dtype: torch.dtype, cache_dtype: torch.dtype, in_vectors: bool) -> Program:
    return make_program(
        f"the{' strided' * (not in_vectors)} append of {dtype} to a {cache_dtype} cache",
        "csrc/cutlass_kernels/append_kv.cuh",
        "append_kv",
        AppendParams,
        {
            "element": CPP_TYPES[dtype],
            "storage": CPP_TYPES[cache_dtype],
            "channels": _VECTOR_CHANNELS if in_vectors else 1,
        },
        threads=128,
    )


@cache_per_thread
def _plan(dtype: torch.dtype, cache_dtype: torch.dtype, in_vectors: bool, device: int, tokens: int) -> Launch:
    return Launch(append_program(dtype, cache_dtype, in_vectors), device, tokens)


def _splits_into_vectors(tensor: torch.Tensor) -> bool:
    *strides, step = tensor.stride()
    counts = (*strides, tensor.shape[3], tensor.data_ptr() // tensor.itemsize)
    return step == 1 and all(count % _VECTOR_CHANNELS == 0 for count in counts)


def run_append(
    k: NewTokens, v: NewTokens, page_table: torch.Tensor, cache_seqlens: torch.Tensor, offsets: torch.Tensor | None
) -> None:
    batch, tokens, heads, _ = k.source.shape
    in_vectors = all(map(_splits_into_vectors, (k.source, k.cache, v.source, v.cache)))
    launch = _plan(k.source.dtype, k.cache.dtype, in_vectors, k.source.get_device(), batch * tokens)
    params = launch.params
    params.k, params.v, params.heads = Side.of(k), Side.of(v), heads
    params.lengths = Lengths(None if offsets is None else offsets.data_ptr(), tokens, len(page_table))
    params.page_table, params.table_entries = page_table.data_ptr(), page_table.shape[1]
    params.table_stride, params.entry_stride = page_table.stride()
    params.cache_seqlens, params.seqlens_stride = cache_seqlens.data_ptr(), cache_seqlens.stride(0)
    params.pages, params.page_size = k.cache.shape[:2]
    launch()
