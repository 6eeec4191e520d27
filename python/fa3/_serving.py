"""The two calls on a paged cache."""

from typing import Any

import torch

from ._append import run_append_call
from ._ops.serving import call_append_operator, call_paged_operator
from ._options import NO_WINDOW
from ._packed_mask import PackedMask
from ._paged_call import PagedCall, run_paged_call
from ._score_mod.trace import ScoreMod
from ._validate import Descale


def forward_paged(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    num_splits: int = 0,
    batch_invariant: bool = False,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    mask: torch.Tensor | PackedMask | None = None,
    score_mod: ScoreMod | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Any:
    """Attention of each request's queries over its keys in a paged cache. Lengths and pages are read on the device.

    Args:
        q: `(batch, seq_q, heads, dim)`, or `(tokens, heads, dim)` with `cu_seqlens_q`. In the cache's dtype; or for an
            FP8 cache in BF16, FP16 or e4m3.
        k_cache, v_cache: `(pages, page_size, kv_heads, dim)` with any strides, in BF16, FP16, e4m3 or e5m2.
        page_table: int32 `(batch, max_pages)`.
        cache_seqlens: int32 `(batch,)`: each request's keys, those of the queries included.
        cu_seqlens_q: int32 `(batch + 1,)` offsets of the requests' queries.
        max_seqlen_q: an optional bound on their number. A small one saves launching the prefill kernel.
        num_splits: the most parts that a request's keys are split into; 0 is as many as pay.
        batch_invariant: make each request's bits independent of the rest of the batch, by never splitting.

    The other arguments are `forward`'s. `mask` and `score_mod` count keys from the request's first, and queries from
    its first in this call. The LSE is `(batch, heads, seq_q)`, or `(heads, tokens)` with `cu_seqlens_q`.
    """
    options, descales = (causal, window_size, softcap, sinks, mask, score_mod), (q_descale, k_descale, v_descale)
    call = PagedCall(
        cu_seqlens_q, max_seqlen_q, num_splits, batch_invariant, options, softmax_scale, descales, return_lse
    )
    run = call_paged_operator if torch.compiler.is_compiling() else run_paged_call
    return run(q, (k_cache, v_cache, page_table, cache_seqlens), out, call)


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
        k_cache, v_cache: `(pages, page_size, kv_heads, dim)` with any strides, in BF16, FP16, e4m3 or e5m2.
        page_table: int32 `(batch, max_pages)`.
        cache_seqlens: int32 `(batch,)`: how many tokens each request has already.
        cu_seqlens: int32 `(batch + 1,)` offsets of the requests' new tokens.
        k_descale, v_descale: what 16-bit tokens are divided by before they are rounded to FP8: a float, or a float32
            tensor that is a scalar or `(batch, kv_heads)`.
    """
    run = call_append_operator if torch.compiler.is_compiling() else run_append_call
    run((k, v), (k_cache, v_cache), page_table, cache_seqlens, cu_seqlens, (k_descale, v_descale))
