"""Appends to a cache and attends to it, in upstream's ways. A cache without a page table is one page to a request."""

from typing import Any, NamedTuple

import torch

from .._attention.api import forward_paged
from .._attention.call import NO_WINDOW, Call
from .._attention.run import FORWARD
from .._base.checks import check_dtype, check_rank, check_same_device, check_shape, check_tensor, is_integer
from .._base.dtypes import FP8
from .._base.offsets import check_offset_tensor
from .._base.pages import CACHE_DTYPES, check_cache
from .._base.torch_private import is_intercepted
from .._operations.append import append_kv
from .._operations.rotary import ROTARY, RotaryCall
from ._alibi import alibi, check_slopes
from ._arguments import (
    as_dense,
    as_length,
    check_chunk,
    check_per_sequence,
    check_range,
    descales_of_parts,
    even_offsets,
)
from ._batches import Layout
from ._no_gradients import run_without_gradients, wanting_gradients
from ._qv import check_qv, with_qv
from ._repage import Cache, skip_padding, split_into_chunks, split_off_unused

_NEEDS = (
    ("k", "v"),
    ("v", "k"),
    ("k", "cache_seqlens"),
    ("cu_seqlens_k_new", "k"),
    ("rotary_cos", "k"),
    ("rotary_cos", "rotary_sin"),
    ("rotary_sin", "rotary_cos"),
)


class CacheArguments(NamedTuple):
    k: Any
    v: Any
    table: Any = None
    rows: Any = None
    lengths: Any = None
    leftpad: Any = None


class NewTokens(NamedTuple):
    """With their rotary embedding, which the queries share."""

    k: Any = None
    v: Any = None
    offsets: Any = None
    cos: Any = None
    sin: Any = None
    positions: Any = None
    interleaved: Any = True


def attend_to_cache(
    q: Any,
    queries: Layout,
    given: CacheArguments,
    new: NewTokens,
    options: dict[str, Any],
    chunk: Any = 0,
    slopes: Any = None,
    qv: Any = None,
) -> Any:
    """The output, or that and the LSE."""
    if wanting := wanting_gradients(q, given.k, given.v, new.k, new.v, qv):
        arguments = (q, queries, given, new, options, chunk, slopes, qv)
        return run_without_gradients(lambda: attend_to_cache(*arguments), wanting, "attention to a cache")
    chunk, batch = check_chunk(chunk), _check_tokens("q", q, "cu_seqlens_q", queries.offsets)
    options["max_seqlen_q"] = as_length(queries.longest)
    if is_integer(options.get("num_splits")) and options["num_splits"] < 0:  # which also leaves it to upstream
        options["num_splits"] = 0
    _check_needs(new, given.lengths)
    cache = _find_cache(given, batch, q.device)
    is_changed = given.leftpad is not None or chunk or queries.used is not None or slopes is not None
    if is_changed or torch.compiler.is_compiling():  # otherwise attention checks it first
        check_cache(*cache)
    if given.leftpad is not None:
        check_per_sequence("cache_leftpad", given.leftpad, batch, q.device)
        check_range("cache_leftpad", given.leftpad, cache.lengths)
    if queries.used is not None:
        check_per_sequence("seqused_q", queries.used, batch, q.device)
        check_range("seqused_q", queries.used, q.shape[1] if queries.offsets is None else queries.offsets.diff())
    slopes = None if slopes is None else check_slopes(slopes, batch, q)
    if qv is not None:
        check_qv(q, cache.k, cache.v, qv)
    if (k := new.k) is not None:
        if _check_tokens("k", k, "cu_seqlens_k_new", new.offsets) != batch or k.shape[-1] != q.shape[-1]:
            raise ValueError(f"k has shape {tuple(k.shape)}, but must have q's batch {batch} and dim {q.shape[-1]}")
        check_same_device("k", k.device, q.device)
        _check_before_appending(q, cache, queries.offsets, options)
        if new.cos is not None:
            rising = bool(options["causal"] or chunk) or options["window_size"] != NO_WINDOW
            q, k = _rotated(q, queries.offsets, new, cache.lengths, rising)
        cache = _append(k, new.v, cache, new.offsets, options)
    if qv is not None:
        q, k_cache, v_cache = with_qv(q, cache.k, cache.v, qv)
        cache = Cache(k_cache, v_cache, cache.table, cache.lengths)
    if given.leftpad is not None and cache.has_slots:
        cache = skip_padding(cache, given.leftpad)
    return _attend(q, queries, cache, chunk, slopes, options)


def _check_tokens(name: str, tokens: Any, offsets_name: str, offsets: Any) -> int:
    """Returns the batch."""
    check_tensor(name, tokens)
    check_rank(name, tokens.shape, offsets is not None)
    check_dtype(name, tokens.dtype, CACHE_DTYPES)
    if offsets is None:
        return tokens.shape[0]
    check_offset_tensor(offsets_name, offsets, tokens, name)
    return offsets.shape[0] - 1


def _check_needs(new: NewTokens, lengths: Any) -> None:
    given = {"k": new.k, "v": new.v, "cu_seqlens_k_new": new.offsets, "rotary_cos": new.cos, "rotary_sin": new.sin}
    given["cache_seqlens"] = lengths
    for name, needed in _NEEDS:
        if given[name] is not None and given[needed] is None:
            raise ValueError(f"{name} is given, so {needed} must be too, but it is None")


def _rotated(
    q: torch.Tensor, q_offsets: Any, new: NewTokens, lengths: torch.Tensor, rising: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    starts = lengths if new.positions is None else new.positions
    check_per_sequence("rotary_seqlens", starts, len(lengths), q.device)
    # Upstream wants the tables in the tokens' dtype, also if that is FP8.
    cos, sin = (x.float() if getattr(x, "dtype", None) == FP8 else x for x in (new.cos, new.sin))
    (q,) = ROTARY.execute(RotaryCall(q, cos, sin, starts, q_offsets, rising, bool(new.interleaved)))
    (k,) = ROTARY.execute(RotaryCall(new.k, cos, sin, starts, new.offsets, True, bool(new.interleaved)))
    return q, k


def _find_cache(given: CacheArguments, batch: int, device: torch.device) -> Cache:
    k_cache, v_cache, table, rows, lengths, _ = given
    check_tensor("k_cache", k_cache)
    check_shape("k_cache", k_cache.shape)
    if table is not None:
        check_tensor("page_table", table)
        if table.ndim != 2:
            raise ValueError(f"page_table has shape {tuple(table.shape)}, but must be (batch, max_pages)")
    name, available = ("k_cache", len(k_cache)) if table is None else ("page_table", len(table))
    if rows is not None:
        check_per_sequence("cache_batch_idx", rows, batch, device)
        check_range("cache_batch_idx", rows, available - 1)
    if available < (batch if rows is None else min(batch, 1)) or (
        table is not None and rows is None and available > batch
    ):
        raise ValueError(f"{name} has a batch of {available}, but must have q's, {batch}")
    if table is None:
        table = (torch.arange(batch, dtype=torch.int32, device=device) if rows is None else rows)[:, None]
    elif rows is not None:
        table = table[rows.clamp(0, available - 1)]
    if lengths is None or is_integer(lengths):
        capacity = table.shape[1] * k_cache.shape[1]
        if lengths is not None and not 0 <= lengths <= capacity:
            raise ValueError(f"cache_seqlens is {lengths}, but must be from 0 to the cache's {capacity} slots")
        lengths = torch.full((batch,), capacity if lengths is None else lengths, dtype=torch.int32, device=device)
    return Cache(k_cache, v_cache, table, lengths)


def _check_before_appending(q: torch.Tensor, cache: Cache, offsets: Any, options: dict[str, Any]) -> None:
    """So that a call that is refused leaves the cache as it was."""
    if not is_intercepted():  # sizes may then be symbolic
        pages: dict[str, Any] = {"kind": "paged", "page_table": cache.table, "cache_seqlens": cache.lengths}
        FORWARD.check_ahead(Call(q, cache.k, cache.v, cu_seqlens_q=offsets, **pages, **options))


def _append(
    k: torch.Tensor, v: torch.Tensor, cache: Cache, offsets: torch.Tensor | None, options: dict[str, Any]
) -> Cache:
    descales = {
        name: options[name] for name in ("k_descale", "v_descale") if name in options and k.dtype != cache.k.dtype
    }
    append_kv(k, v, *cache, cu_seqlens=offsets, **descales)
    return Cache(cache.k, cache.v, cache.table, cache.lengths + (k.shape[1] if offsets is None else offsets.diff()))


def _attend(q: torch.Tensor, queries: Layout, cache: Cache, chunk: int, slopes: Any, options: dict[str, Any]) -> Any:
    offsets, is_dense = queries.offsets, queries.offsets is None
    if slopes is not None:
        options["score_mod"] = alibi(slopes, cache.lengths - (q.shape[1] if is_dense else offsets.diff()))
    if not (chunk or queries.used is not None) or not cache.has_slots or q.numel() == 0:
        return forward_paged(q, *cache, cu_seqlens_q=offsets, **options)
    if is_dense:
        offsets, options["max_seqlen_q"] = even_offsets(len(q), q.shape[1], q.device), q.shape[1]
    if queries.used is not None:
        batch, (cache, offsets, owners) = len(cache.table), split_off_unused(cache, offsets, queries.used)
        options.update(descales_of_parts(options, owners, batch), max_seqlen_q=None)
    if chunk:
        batch, (cache, offsets, owners) = len(cache.table), split_into_chunks(cache, offsets, q.shape[-3], chunk)
        options.update(descales_of_parts(options, owners, batch))
    results = forward_paged(q.flatten(0, -3), *cache, cu_seqlens_q=offsets, **options)
    if not is_dense:
        return results
    return as_dense(results, q) if options["return_lse"] else results.unflatten(0, q.shape[:2])
