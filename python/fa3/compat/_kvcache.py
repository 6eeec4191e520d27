"""Upstream's call on a KV cache. A cache without a page table is one page to a request."""

from typing import Any

import torch

from .._attention.api import forward_paged
from .._attention.call import NO_WINDOW, Call
from .._attention.run import FORWARD
from .._base.checks import check_dtype, check_rank, check_same_device, check_shape, check_tensor, is_integer
from .._base.descales import Descale
from .._base.offsets import check_offset_tensor
from .._base.pages import CACHE_DTYPES, check_cache
from .._base.torch_private import is_intercepted
from .._operations.append import append_kv
from .._operations.rotary import ROTARY, RotaryCall
from ._arguments import (
    as_dense,
    as_length,
    check_chunk,
    check_per_sequence,
    check_range,
    descales_of_parts,
    even_offsets,
    shared_options,
)
from ._repage import Cache, skip_padding, split_into_chunks


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    qv: None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: torch.Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: torch.Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends to a cache and attends to it: `fa3.append_kv` and `fa3.forward_paged`, with upstream's arguments.

    Args:
        q: `(batch, seq_q, heads, dim)`, or `(tokens, heads, dim)` with `cu_seqlens_q`.
        k_cache, v_cache: `(batch, slots, kv_heads, dim)`, or `(pages, page_size, kv_heads, dim)` with `page_table`.
        k, v: new tokens, which are written after each request's `cache_seqlens`. Ragged with `cu_seqlens_k_new`.
        rotary_cos, rotary_sin: `(positions, rotary_dim / 2)`. `k` and `q` are first rotated, from `rotary_seqlens` or
            else `cache_seqlens` on. Without a causal mask, a window or chunks, all queries take that first position.
        cache_seqlens: an integer or int32 `(batch,)`: the slots in use before this call. None is all.
        cache_batch_idx: int32 `(batch,)`: each request's row of the cache or of the table.
        cache_leftpad: int32 `(batch,)`: each request's first slot in use.
        num_splits: the most parts that a request's keys are split into; 0 is as many as pay.
        scheduler_metadata: ignored.

    The other arguments are `flash_attn_func`'s.

    Returns:
        The output. With `return_softmax_lse` that is followed by the LSE and two empty tensors, where upstream has its
        scratch memory.

    Example:
        >>> q, k, v = torch.randn(3, 2, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> k_cache, v_cache = torch.zeros(2, 2, 512, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.compat.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=0, causal=True)
    """
    options = shared_options(qv, softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale))
    chunk, batch = check_chunk(attention_chunk), _check_tokens("q", q, "cu_seqlens_q", cu_seqlens_q)
    options.update(num_splits=num_splits, max_seqlen_q=as_length(max_seqlen_q), return_lse=bool(return_softmax_lse))
    _check_needs(
        k=k,
        v=v,
        cache_seqlens=cache_seqlens,
        cu_seqlens_k_new=cu_seqlens_k_new,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_seqlens=rotary_seqlens,
    )
    cache = _find_cache(k_cache, v_cache, page_table, cache_batch_idx, cache_seqlens, batch, q.device)
    if cache_leftpad is not None or chunk or torch.compiler.is_compiling():  # otherwise attention checks it first
        check_cache(*cache)
    if cache_leftpad is not None:
        check_per_sequence("cache_leftpad", cache_leftpad, batch, q.device)
        check_range("cache_leftpad", cache_leftpad, cache.lengths)
    if k is not None and v is not None:
        if _check_tokens("k", k, "cu_seqlens_k_new", cu_seqlens_k_new) != batch or k.shape[-1] != q.shape[-1]:
            raise ValueError(f"k has shape {tuple(k.shape)}, but must have q's batch {batch} and dim {q.shape[-1]}")
        check_same_device("k", k.device, q.device)
        _check_before_appending(q, cache, cu_seqlens_q, options)
        if rotary_cos is not None and rotary_sin is not None:
            starts = cache.lengths if rotary_seqlens is None else rotary_seqlens
            check_per_sequence("rotary_seqlens", starts, batch, q.device)
            rising = bool(causal or chunk) or options["window_size"] != NO_WINDOW
            turn = (rotary_cos, rotary_sin, starts)
            (q,) = ROTARY.execute(RotaryCall(q, *turn, cu_seqlens_q, rising, bool(rotary_interleaved)))
            (k,) = ROTARY.execute(RotaryCall(k, *turn, cu_seqlens_k_new, True, bool(rotary_interleaved)))
        cache = _append(k, v, cache, cu_seqlens_k_new, options)
    results = _attend(q, cache, cu_seqlens_q, cache_leftpad, chunk, options)
    return (*results, results[1].new_empty(0), results[1].new_empty(0)) if return_softmax_lse else results


def _check_tokens(name: str, tokens: Any, offsets_name: str, offsets: Any) -> int:
    """Returns the batch."""
    check_tensor(name, tokens)
    check_rank(name, tokens.shape, offsets is not None)
    check_dtype(name, tokens.dtype, CACHE_DTYPES)
    if offsets is None:
        return tokens.shape[0]
    check_offset_tensor(offsets_name, offsets, tokens, name)
    return offsets.shape[0] - 1


_NEEDS = (
    ("k", "v"),
    ("v", "k"),
    ("k", "cache_seqlens"),
    ("cu_seqlens_k_new", "k"),
    ("rotary_cos", "k"),
    ("rotary_cos", "rotary_sin"),
    ("rotary_sin", "rotary_cos"),
    ("rotary_seqlens", "rotary_cos"),
)


def _check_needs(**arguments: Any) -> None:
    for name, needed in _NEEDS:
        if arguments[name] is not None and arguments[needed] is None:
            raise ValueError(f"{name} is given, so {needed} must be too, but it is None")


def _find_cache(
    k_cache: Any, v_cache: Any, table: Any, rows: Any, lengths: Any, batch: int, device: torch.device
) -> Cache:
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
    descales = {name: options[name] for name in ("k_descale", "v_descale")} if k.dtype != cache.k.dtype else {}
    append_kv(k, v, *cache, cu_seqlens=offsets, **descales)
    return Cache(cache.k, cache.v, cache.table, cache.lengths + (k.shape[1] if offsets is None else offsets.diff()))


def _attend(
    q: torch.Tensor,
    cache: Cache,
    offsets: torch.Tensor | None,
    padding: torch.Tensor | None,
    chunk: int,
    options: dict[str, Any],
) -> Any:
    batch, has_slots = len(cache.table), cache.table.numel() > 0 and len(cache.k) > 0
    if padding is not None and has_slots:
        cache = skip_padding(cache, padding)
    if not chunk or not has_slots or q.numel() == 0:
        return forward_paged(q, *cache, cu_seqlens_q=offsets, **options)
    dense, tokens = offsets is None, q.flatten(0, -3)
    offsets = even_offsets(batch, q.shape[1], q.device) if offsets is None else offsets
    cache, offsets, owners = split_into_chunks(cache, offsets, q.shape[-3], chunk)
    options = {**options, **descales_of_parts(options, owners, batch)}
    if not dense:
        return forward_paged(tokens, *cache, cu_seqlens_q=offsets, **options)
    results = forward_paged(tokens, *cache, cu_seqlens_q=offsets, **{**options, "max_seqlen_q": q.shape[1]})
    return as_dense(results, q) if options["return_lse"] else results.unflatten(0, q.shape[:2])


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: torch.Tensor,
    *hints: Any,
    **named_hints: Any,
) -> torch.Tensor:
    """For callers that expect it. fa3 schedules each call on the device, and ignores `scheduler_metadata`.

    Args:
        cache_seqlens: gives the result its device. The other arguments are ignored.

    Returns:
        An empty tensor.

    Example:
        >>> lengths = torch.tensor([5, 9], device="cuda", dtype=torch.int32)
        >>> metadata = fa3.compat.get_scheduler_metadata(2, 1, 512, 4, 4, 64, lengths)
    """
    check_tensor("cache_seqlens", cache_seqlens)
    return cache_seqlens.new_empty(0)
