"""Writes new keys and values into a paged cache."""

import math
from collections.abc import Sequence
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
from .._base.descales import Descale, check_descale, read_host_descales
from .._base.dtypes import FP8_STORAGE, INTEGERS, SIXTEEN_BITS, as_bits
from .._base.memory import overlaps_inputs, share_elements
from .._base.offsets import check_offset_tensor, check_offset_values
from .._base.operation import Operation, Planned
from .._base.pages import channels_of, check_cache, check_cache_pair, find_slots
from .._base.plan import PlanBuilder, Results
from .._base.scaled_rows import CHANNELS, LATENT, has_scaled_rows, pack_rows
from .._base.sharding import Axes, is_sharded
from .._base.signature import changed
from .._base.spec import Spec, Tensors
from .._base.torch_private import pin_storage_offset, share_storage
from .append_kernel import AppendProblem, NewTokens, plan_append


def append_kv(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor | None = None,
    cache_seqlens: torch.Tensor | None = None,
    *,
    cu_seqlens: torch.Tensor | None = None,
    slot_mapping: torch.Tensor | None = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
) -> None:
    """Writes each request's new tokens after those that it has in the cache, or into given slots.

    Args:
        k, v: `(batch, new, kv_heads, dim)`, or `(tokens, kv_heads, dim)` with `cu_seqlens` or `slot_mapping`. They
            have the cache's dtype, or are BF16 or FP16 for an FP8 cache.
        k_cache, v_cache: `(pages, page_size, kv_heads, dim)` with any strides, in BF16, FP16, e4m3 or e5m2. For
            MLA they may be one cache, as in `forward_paged`, whose first channels then get `v`.
        page_table: int32 `(batch, max_pages)`.
        cache_seqlens: int32 `(batch,)`: how many tokens each request has already. It is left as it is.
        cu_seqlens: int32 `(batch + 1,)` offsets of the requests' new tokens.
        slot_mapping: in place of those three, int32 or int64 `(tokens,)`: each token's `page * page_size + slot`, or
            -1 for padding. The tokens then count as a batch of one.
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
    places = page_table, cache_seqlens, cu_seqlens, slot_mapping
    APPEND.execute(AppendCall(k_cache, v_cache, k, v, *places, k_descale, v_descale))


class AppendCall(NamedTuple):
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    page_table: torch.Tensor | None
    cache_seqlens: torch.Tensor | None
    cu_seqlens: torch.Tensor | None = None
    slot_mapping: torch.Tensor | None = None
    k_descale: Descale = None
    v_descale: Descale = None


class Append(Operation[AppendCall]):
    name, call_type, result_count = "append_kv", AppendCall, 0
    written: ClassVar[tuple[str, ...]] = ("k_cache", "v_cache")

    def check(self, call: Any) -> AppendProblem:
        if call.slot_mapping is None:
            check_cache(call.k_cache, call.v_cache, call.page_table, call.cache_seqlens)
            batch, ragged = call.page_table.shape[0], call.cu_seqlens is not None
        else:
            check_cache_pair(call.k_cache, call.v_cache)
            batch, ragged = 1, True
        check_device("k_cache", call.k_cache.device)
        k = _check_new("k", call.k, call.k_cache, call.k_descale, batch, ragged)
        v = _check_new("v", call.v, call.v_cache, call.v_descale, batch, ragged)
        if (v.source.shape[1], v.source.dtype) != (k.source.shape[1], k.source.dtype):
            raise ValueError(
                f"v has {v.source.shape[1]} tokens of {v.source.dtype}, "
                f"but must have k's {k.source.shape[1]} of {k.source.dtype}"
            )
        if call.slot_mapping is not None:
            return AppendProblem(k, v, slots=_check_slot_mapping(call))
        if ragged:
            check_offset_tensor("cu_seqlens", call.cu_seqlens, call.k, "k", batch)
        return AppendProblem(k, v, call.page_table, call.cache_seqlens, call.cu_seqlens)

    def plan(self, problem: AppendProblem, builder: PlanBuilder) -> tuple[()] | None:
        if problem.k.source.numel() == 0 or (problem.page_table and problem.page_table.shape[0] == 0):
            return None
        plan_append(problem, self.written, builder)
        return ()

    def run(self, planned: Planned, call: AppendCall, tensors: Tensors) -> Results:
        problem, plan, _ = planned
        _check_caches_apart(problem, call)
        find = _follow_table if call.slot_mapping is None else _follow_mapping
        places = find(problem, call) if reads_values(call.k_cache) else None
        torch.autograd.graph.increment_version([getattr(call, name) for name in self.written])
        if plan and overlaps_inputs(tensors[:4], (0, 1), plan.spans):  # the tokens come out of the cache itself
            return self.execute(changed(call, k=call.k.clone(), v=call.v.clone()), True)
        if plan:
            return plan.run(tensors)
        if places and call.k.numel():
            slots = tuple(torch.tensor(places.slots, dtype=torch.long, device="cpu").view(-1, 2).T)
            rows = {name: _converted(getattr(problem, name[0]), tensors, places) for name in self.written}
            for name, new in rows.items():
                as_bits(getattr(call, name).detach())[..., : new.shape[-1]][slots] = new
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


def _check_slot_mapping(call: Any) -> Spec:
    for name in ("page_table", "cache_seqlens", "cu_seqlens"):
        if getattr(call, name) is not None:
            raise ValueError(f"{name} is given, but slot_mapping already says where each token goes")
    slots = call.slot_mapping
    check_tensor("slot_mapping", slots)
    check_same_device("slot_mapping", slots.device, call.k_cache.device, "k_cache")
    check_dtype("slot_mapping", slots.dtype, INTEGERS)
    if slots.shape != call.k.shape[:1]:
        raise ValueError(f"slot_mapping has shape {tuple(slots.shape)}, but must be (tokens,) = ({call.k.shape[0]},)")
    return slots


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


class Places(NamedTuple):
    """What the host reads from the values, which it checks too."""

    tokens: Sequence[int]  # that are written
    slots: list[tuple[int, int]]  # a page and a place in it, for each of those
    counts: list[int]  # of each request


def _follow_mapping(problem: AppendProblem, call: Any) -> Places:
    (pages, page_size), writers = call.k_cache.shape[:2], dict[int, int]()
    for token, slot in enumerate(call.slot_mapping.tolist()):
        if not -1 <= slot < pages * page_size:
            raise ValueError(f"slot_mapping[{token}] is {slot}, but must be -1 or from 0 to {pages * page_size - 1}")
        if slot >= 0 and writers.setdefault(slot, token) != token:
            raise ValueError(f"tokens {writers[slot]} and {token} both write slot {slot} by slot_mapping")
    return Places(list(writers.values()), [divmod(slot, page_size) for slot in writers], [len(writers)])


def _follow_table(problem: AppendProblem, call: Any) -> Places:
    (batch, tokens), requests = problem.k.source.shape[:2], range(len(call.page_table) + 1)
    offsets = [index * tokens for index in requests] if call.cu_seqlens is None else call.cu_seqlens.tolist()
    counts = check_offset_values("cu_seqlens", offsets, "k", batch * tokens)
    slots = find_slots(call.k_cache, call.page_table, call.cache_seqlens.tolist(), counts)
    _check_distinct(slots, counts)
    return Places(range(offsets[0], offsets[-1]), slots, counts)


def _check_distinct(slots: list[tuple[int, int]], counts: list[int]) -> None:
    requests = (request for request, count in enumerate(counts) for _ in range(count))
    writers: dict[tuple[int, int], int] = {}
    for request, (page, slot) in zip(requests, slots, strict=True):
        if (page, slot) in writers:
            raise ValueError(
                f"requests {writers[page, slot]} and {request} both write slot {slot} of page {page} by page_table"
            )
        writers[page, slot] = request


def _converted(new: NewTokens, tensors: Tensors, places: Places) -> torch.Tensor:
    """For the CPU: a copy of the tokens, as the bits that the cache gets."""
    source, dtype, counts = new.source.bind(tensors).flatten(0, 1), new.cache.dtype, places.counts
    rows = as_bits(source)[list(places.tokens)].view(source.dtype)
    if has_scaled_rows(new.cache):
        return pack_rows(rows)
    if rows.dtype != dtype:
        by_request = new.descale.by_head(tensors, len(counts), rows.shape[1])
        by_token = by_request.repeat_interleave(torch.tensor(counts, dtype=torch.long, device="cpu"), dim=0)
        rows = (rows.float() / by_token[..., None]).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    return as_bits(rows)
