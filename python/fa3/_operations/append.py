"""Writes new keys and values into a paged cache. The kernel is csrc/cutlass_kernels/append_kv.cuh."""

import ctypes
import functools
import math
from typing import Any, ClassVar, NamedTuple

import torch

from .._base.checks import (
    check_device,
    check_dtype,
    check_same_device,
    check_shape,
    check_tensor,
    check_writable,
    reads_values,
)
from .._base.descales import Descale, Factors, check_descale, read_host_descales
from .._base.dtypes import CPP_TYPES, FP8_STORAGE, SIXTEEN_BITS, as_bits
from .._base.memory import overlaps_inputs, share_elements
from .._base.offsets import check_offset_tensor, check_offset_values
from .._base.operation import Operation, Planned
from .._base.pages import channels_of, check_cache, find_slots
from .._base.plan import PlanBuilder, Results
from .._base.rows import Lengths, PerHead, Rows
from .._base.scaled_rows import CHANNELS, LATENT, has_scaled_rows, pack_rows
from .._base.sharding import Axes, is_sharded
from .._base.signature import changed
from .._base.spec import Spec, Tensors, address_of
from .._base.torch_private import pin_storage_offset, share_storage
from .._jit.kernel import Launch
from .._jit.program import Program, make_program

_VECTOR_CHANNELS = 8


def append_kv(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    *,
    cu_seqlens: torch.Tensor | None = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
) -> None:
    """Writes each request's new tokens after those that it has in the cache. `cache_seqlens` is left as it is.

    Args:
        k, v: `(batch, new, kv_heads, dim)`, or `(tokens, kv_heads, dim)` with `cu_seqlens`. They have the cache's
            dtype, or are BF16 or FP16 for an FP8 cache.
        k_cache, v_cache: `(pages, page_size, kv_heads, dim)` with any strides, in BF16, FP16, e4m3 or e5m2. For
            MLA they may be one cache, as in `forward_paged`, whose first channels then get `v`.
        page_table: int32 `(batch, max_pages)`.
        cache_seqlens: int32 `(batch,)`: how many tokens each request has already.
        cu_seqlens: int32 `(batch + 1,)` offsets of the requests' new tokens.
        k_descale, v_descale: what 16-bit tokens are divided by before they are rounded to FP8: a float, or a float32
            tensor that is a scalar or `(batch, kv_heads)`.

    Returns:
        Nothing: the caches are changed in place.

    Example:
        >>> k_cache, v_cache = torch.zeros(2, 8, 16, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> page_table = torch.arange(8, device="cuda", dtype=torch.int32).view(2, 4)
        >>> lengths = torch.zeros(2, device="cuda", dtype=torch.int32)
        >>> k, v = torch.randn(2, 2, 20, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> fa3.append_kv(k, v, k_cache, v_cache, page_table, lengths)
        >>> lengths += 20
    """
    APPEND.execute(AppendCall(k_cache, v_cache, k, v, page_table, cache_seqlens, cu_seqlens, k_descale, v_descale))


class AppendCall(NamedTuple):
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    page_table: torch.Tensor
    cache_seqlens: torch.Tensor
    cu_seqlens: torch.Tensor | None = None
    k_descale: Descale = None
    v_descale: Descale = None


class NewTokens(NamedTuple):
    """K or V, as a batch of one if it is ragged, and the cache that it goes to."""

    source: Spec
    cache: Spec
    descale: Factors


class AppendProblem(NamedTuple):
    k: NewTokens
    v: NewTokens
    page_table: Spec
    cache_seqlens: Spec
    offsets: Spec | None


class Append(Operation[AppendCall]):
    name, call_type, result_count = "append_kv", AppendCall, 0
    written: ClassVar[tuple[str, ...]] = ("k_cache", "v_cache")

    def check(self, call: Any) -> AppendProblem:
        check_cache(call.k_cache, call.v_cache, call.page_table, call.cache_seqlens)
        check_device("k_cache", call.k_cache.device)
        batch, ragged = call.page_table.shape[0], call.cu_seqlens is not None
        k = _check_new("k", call.k, call.k_cache, call.k_descale, batch, ragged)
        v = _check_new("v", call.v, call.v_cache, call.v_descale, batch, ragged)
        if (v.source.shape[1], v.source.dtype) != (k.source.shape[1], k.source.dtype):
            raise ValueError(
                f"v has {v.source.shape[1]} tokens of {v.source.dtype}, "
                f"but must have k's {k.source.shape[1]} of {k.source.dtype}"
            )
        if ragged:
            check_offset_tensor("cu_seqlens", call.cu_seqlens, call.k, "k", batch)
        return AppendProblem(k, v, call.page_table, call.cache_seqlens, call.cu_seqlens)

    def plan(self, problem: AppendProblem, builder: PlanBuilder) -> tuple[()] | None:
        k, v, table, lengths, offsets = problem
        batch, tokens, heads, _ = k.source.shape
        if table.shape[0] == 0 or k.source.numel() == 0:
            return None
        params = AppendParams(k=Side.of(k), v=Side.of(v), heads=heads)
        for name in {"k_cache", "v_cache"} - set(self.written):
            getattr(params, name[0]).channels = 0
        params.lengths = Lengths(address_of(offsets and builder.contiguous(offsets)), tokens, table.shape[0])
        params.page_table, params.table_entries = table.address, table.shape[1]
        params.table_stride, params.entry_stride = table.strides
        params.cache_seqlens, params.seqlens_stride = lengths.address, lengths.strides[0]
        params.pages, params.page_size = k.cache.shape[:2]
        in_vectors = all(map(_splits_into_vectors, (k.source, k.cache, v.source, v.cache)))
        kind = (torch.uint8, False) if has_scaled_rows(k.cache) else (k.cache.dtype, in_vectors)
        builder.launch(params, Launch(append_program(k.source.dtype, *kind), batch * tokens))
        return ()

    def run(self, planned: Planned, call: AppendCall, tensors: Tensors) -> Results:
        problem, plan, _ = planned
        _check_caches_apart(problem, call)
        slots = _find_slots(problem, call) if reads_values(call.k_cache) else None
        torch.autograd.graph.increment_version([getattr(call, name) for name in self.written])
        if plan and overlaps_inputs(tensors[:4], (0, 1), plan.spans):  # the tokens come out of the cache itself
            return self.execute(changed(call, k=call.k.clone(), v=call.v.clone()), True)
        if plan:
            return plan.run(tensors)
        if slots and call.k.numel():
            places = tuple(torch.tensor(slots[0], dtype=torch.long, device="cpu").view(-1, 2).T)
            rows = {name: _converted(getattr(problem, name[0]), tensors, *slots[1:]) for name in self.written}
            for name, new in rows.items():
                as_bits(getattr(call, name).detach())[..., : new.shape[-1]][places] = new
        return ()

    def through_operator(self, call: AppendCall) -> Results:
        """If an operator writes two tensors of one storage, Inductor copies one whole. So each gets an operator."""
        are_tensors = all(
            isinstance(each, torch.Tensor) and not is_sharded(each)
            for each in (call.k_cache, call.v_cache, call.k, call.v)
        )
        if torch.compiler.is_compiling() and are_tensors and len(_if_shared(call.k_cache, call.v_cache)):
            call = changed(call, v=call.v.clone())  # in case it lies in k_cache
            return _APPEND_K.operator(call) + _APPEND_V.operator(call)
        return self.operator(call)

    def tidied(self, call: AppendCall) -> AppendCall:
        descales = read_host_descales(call, ("k_descale", "v_descale"))
        return changed(call, **descales) if descales else call

    def fake(self, call: AppendCall) -> Results:
        for cache in call[:2]:
            pin_storage_offset(cache)
        return ()

    def axes(self, call: AppendCall) -> tuple[dict[str, Axes], tuple[Axes, ...]]:
        rows, descales = dict.fromkeys(("k_cache", "v_cache", "k", "v"), Axes(None, -2)), ("k_descale", "v_descale")
        return {**rows, **dict.fromkeys(descales, Axes(None, -1))}, ()


class _AppendK(Append):
    name, written = "append_k", ("k_cache",)


class _AppendV(Append):
    name, written = "append_v", ("v_cache",)


APPEND, _APPEND_K, _APPEND_V = Append(), _AppendK(), _AppendV()


def _sharing(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """torch.compile cannot ask about storages, but sees the size of an operator's result: 1 if they share one."""
    return first.new_empty(int(share_storage(first, second)))


torch.library.custom_op("fa3::if_shared", _sharing, mutates_args=()).register_fake(_sharing)
_if_shared = torch.ops.fa3.if_shared.default


def _check_new(name: str, source: Any, cache: Spec, descale: Any, batch: int, ragged: bool) -> NewTokens:
    check_tensor(name, source)
    check_shape(name, source.shape, ragged)
    check_same_device(name, source.device, cache.device, "k_cache")
    sizes = cache.shape[2], channels_of(cache, CHANNELS if name == "k" else LATENT)
    if source.shape[-2:] != sizes or (not ragged and source.shape[0] != batch):
        raise ValueError(
            f"{name} has shape {tuple(source.shape)}, but must have {name}_cache's heads and dim, "
            f"{sizes}, and page_table's batch of {batch}"
        )
    if math.prod(source.shape[:-2]) >= 2**31:
        raise ValueError(f"{name} has {math.prod(source.shape[:-2])} tokens; fewer than 2^31 are supported")
    quantizes = cache.dtype in FP8_STORAGE and source.dtype in SIXTEEN_BITS
    if has_scaled_rows(cache):
        check_dtype(name, source.dtype, SIXTEEN_BITS)
        if descale is not None:
            raise ValueError(f"{name}_descale is given, but the rows of {name}_cache have scales of their own")
    elif source.dtype != cache.dtype and not quantizes:
        raise TypeError(
            f"{name} has dtype {source.dtype}, but must have {name}_cache's, {cache.dtype}, or 16 bits for an FP8 cache"
        )
    if descale is not None and not quantizes:
        raise ValueError(f"{name}_descale is only for 16-bit tokens and an FP8 cache, but both are {cache.dtype}")
    check_writable(f"{name}_cache", cache.shape, cache.strides)
    factors = check_descale(f"{name}_descale", descale, cache, batch)
    if abs(factors.known) < 1e-30:
        raise ValueError(f"{name}_descale is {factors.known}, but must be at least 1e-30 in size")
    return NewTokens(source.with_axes(4), cache, factors)


def _check_caches_apart(problem: AppendProblem, call: AppendCall) -> None:
    """They may share memory only where V is the first channels of K, so that both write the same values."""
    k, v, distance = problem.k, problem.v, call.v_cache.data_ptr() - call.k_cache.data_ptr()
    if not share_elements(k.cache[:2], v.cache[:2], k.cache.itemsize, distance):
        return
    same_tokens = call.k.data_ptr() == call.v.data_ptr() and k.source[:2] == v.source[:2]
    if distance or k.cache.strides != v.cache.strides or not (v.source.shape[3] < k.source.shape[3] or same_tokens):
        raise ValueError(
            "v_cache shares memory with k_cache, so V would overwrite K. "
            "They must lie apart, unless v_cache is a view of the first channels of k_cache"
        )


def _find_slots(problem: AppendProblem, call: AppendCall) -> tuple[list[tuple[int, int]], int, list[int]]:
    """Reads and checks the values. Returns each token's page and slot, the first token, and each request's count."""
    (batch, tokens), requests = problem.k.source.shape[:2], range(len(call.page_table) + 1)
    offsets = [index * tokens for index in requests] if call.cu_seqlens is None else call.cu_seqlens.tolist()
    counts = check_offset_values("cu_seqlens", offsets, "k", batch * tokens)
    slots = find_slots(call.k_cache, call.page_table, call.cache_seqlens.tolist(), counts)
    _check_distinct(slots, counts)
    return slots, offsets[0], counts


def _check_distinct(slots: list[tuple[int, int]], counts: list[int]) -> None:
    requests = (request for request, count in enumerate(counts) for _ in range(count))
    writers: dict[tuple[int, int], int] = {}
    for request, (page, slot) in zip(requests, slots, strict=True):
        if (page, slot) in writers:
            raise ValueError(
                f"requests {writers[page, slot]} and {request} both write slot {slot} of page {page} by page_table"
            )
        writers[page, slot] = request


def _converted(new: NewTokens, tensors: Tensors, first_token: int, counts: list[int]) -> torch.Tensor:
    """For the CPU: a copy of the tokens, as the bits that the cache gets."""
    rows, dtype = new.source.bind(tensors).flatten(0, 1)[first_token : first_token + sum(counts)], new.cache.dtype
    if has_scaled_rows(new.cache):
        return pack_rows(rows)
    if rows.dtype != dtype:
        by_request = new.descale.by_head(tensors, len(counts), rows.shape[1])
        by_token = by_request.repeat_interleave(torch.tensor(counts, dtype=torch.long, device="cpu"), dim=0)
        rows = (rows.float() / by_token[..., None]).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    return as_bits(rows).clone()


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
            "storage": "ScaledRow" if cache_dtype == torch.uint8 else CPP_TYPES[cache_dtype],
            "channels": _VECTOR_CHANNELS if in_vectors else 1,
        },
        threads=128,
    )


def _splits_into_vectors(spec: Spec) -> bool:
    *strides, step = spec.strides
    counts = (*strides, spec.shape[3], spec.misalignment // spec.itemsize)
    return step == 1 and all(count % _VECTOR_CHANNELS == 0 for count in counts)
