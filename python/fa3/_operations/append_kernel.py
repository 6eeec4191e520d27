"""Plans csrc/cutlass_kernels/append_kv.cuh."""

import ctypes
import functools
from collections.abc import Collection
from typing import NamedTuple

import torch

from .._base.descales import Factors
from .._base.dtypes import CPP_TYPES
from .._base.plan import PlanBuilder
from .._base.rows import Lengths, PerHead, Rows
from .._base.scaled_rows import SCALED_ROWS, has_scaled_rows
from .._base.spec import Spec, address_of
from .._jit.kernel import Launch
from .._jit.program import Program, make_program

_VECTOR_CHANNELS = 8


class NewTokens(NamedTuple):
    """K or V, as a batch of one if it is ragged, and the cache that it goes to."""

    source: Spec
    cache: Spec
    descale: Factors


class AppendProblem(NamedTuple):
    k: NewTokens
    v: NewTokens
    page_table: Spec | None = None
    cache_seqlens: Spec | None = None
    offsets: Spec | None = None
    slots: Spec | None = None  # in place of those three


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
        steps = (spec.strides[3] * spec.itemsize for spec in (new.source, new.cache))
        rows = Rows.of(new.source), Rows.of(new.cache)
        return cls(*rows, *steps, PerHead.of(new.descale.tensor), new.descale.known, new.source.shape[3])


class AppendParams(ctypes.Structure):
    _fields_ = (
        *((name, Side) for name in ("k", "v")),
        ("lengths", Lengths),
        *((name, ctypes.c_void_p) for name in ("page_table", "cache_seqlens", "slots")),
        *((name, ctypes.c_int64) for name in ("table_stride", "entry_stride", "seqlens_stride", "slots_stride")),
        *((name, ctypes.c_int32) for name in ("table_entries", "pages", "page_size", "heads", "slots_are_wide")),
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
            "storage": "ScaledRow" if cache_dtype == SCALED_ROWS else CPP_TYPES[cache_dtype],
            "channels": _VECTOR_CHANNELS if in_vectors else 1,
        },
        threads=128,
    )


def _splits_into_vectors(spec: Spec) -> bool:
    *strides, step = spec.strides
    counts = (*strides, spec.shape[3], spec.misalignment // spec.itemsize)
    return step == 1 and all(count % _VECTOR_CHANNELS == 0 for count in counts)


def plan_append(problem: AppendProblem, written: Collection[str], builder: PlanBuilder) -> None:
    k, v, table, lengths, offsets, slots = problem
    batch, tokens, heads, _ = k.source.shape
    params = AppendParams(k=Side.of(k), v=Side.of(v), heads=heads)
    for name in {"k_cache", "v_cache"} - set(written):
        getattr(params, name[0]).channels = 0
    if slots:
        params.slots, params.slots_stride, params.slots_are_wide = slots.address, slots.strides[0], slots.itemsize == 8
    elif table and lengths:
        params.lengths = Lengths(address_of(offsets and builder.contiguous(offsets)), tokens, table.shape[0])
        params.page_table, params.table_entries = table.address, table.shape[1]
        params.table_stride, params.entry_stride = table.strides
        params.cache_seqlens, params.seqlens_stride = lengths.address, lengths.strides[0]
    params.pages, params.page_size = k.cache.shape[:2]
    in_vectors = all(map(_splits_into_vectors, (k.source, k.cache, v.source, v.cache)))
    kind = (SCALED_ROWS, False) if has_scaled_rows(k.cache) else (k.cache.dtype, in_vectors)
    builder.launch(params, Launch(append_program(k.source.dtype, *kind), batch * tokens))
