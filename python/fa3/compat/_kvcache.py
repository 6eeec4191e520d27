"""Upstream's functions for a KV cache."""

from typing import Any

import torch

from .._base.checks import check_tensor
from .._base.descales import Descale
from ._arguments import descale_options, shared_options, with_scratch
from ._batches import Layout
from ._caches import CacheArguments, NewTokens, attend_to_cache


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    qv: torch.Tensor | None = None,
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
    options = shared_options(softmax_scale, causal, window_size, softcap)
    options.update(descale_options((q, k_cache, v_cache), (q_descale, k_descale, v_descale)))
    results = attend_to_cache(
        q,
        Layout(cu_seqlens_q, max_seqlen_q),
        CacheArguments(k_cache, v_cache, page_table, cache_batch_idx, cache_seqlens, cache_leftpad),
        NewTokens(k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved),
        {**options, "num_splits": num_splits, "return_lse": bool(return_softmax_lse)},
        attention_chunk,
        qv=qv,
    )
    return with_scratch(results) if return_softmax_lse else results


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
