"""The forward pass over a paged cache."""

import itertools
from typing import Any

import torch

from ._attend import attend, gather_scales
from ._checks import MAX_LENGTH, check_flag, is_integer, reads_values
from ._kernels.common import untraced
from ._kernels.parts import ANY_PARTS
from ._kernels.rows import Paged, Ragged
from ._options import NO_WINDOW, Options, check_options
from ._packed_mask import PackedMask
from ._paged_cache import check_cache, check_pages
from ._ragged import check_lengths, check_longest, check_offset_tensor, check_offset_values, mask_extent
from ._score_mod.trace import ScoreMod
from ._validate import Descale, check_out, check_paged_inputs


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
    cache, splitting = (k_cache, v_cache, page_table, cache_seqlens), (num_splits, batch_invariant)
    return untraced(_forward_paged)(
        q, cache, cu_seqlens_q, max_seqlen_q, splitting, options, softmax_scale, descales, return_lse, out
    )


def _forward_paged(
    q: torch.Tensor,
    cache: tuple[torch.Tensor, ...],
    offsets: torch.Tensor | None,
    longest: int | None,
    splitting: tuple[int, bool],
    options: tuple[Any, ...],
    softmax_scale: float | None,
    descales: tuple[Descale, Descale, Descale],
    return_lse: bool,
    out: torch.Tensor | None,
) -> Any:
    check_cache(*cache)
    k_cache, v_cache, table, lengths = cache
    batch, most_parts = table.shape[0], _check_splitting(*splitting)
    problem = check_paged_inputs(q, k_cache, v_cache, table, offsets is not None)
    check_flag("return_lse", return_lse)
    check_longest("max_seqlen_q", longest)
    paged = Paged(
        table if table.stride(1) == 1 else table.contiguous(), lengths.contiguous(), k_cache.shape[1], most_parts
    )
    ragged = None
    if offsets is not None:
        check_offset_tensor("cu_seqlens_q", offsets, q, "q", batch)
        hint = problem.queries if longest is None or splitting[1] else longest
        ragged = Ragged(offsets.contiguous(), paged.lengths, hint, problem.keys)
    scales = gather_scales(softmax_scale, problem, descales, k_cache, batch)
    if out is not None:
        check_out(out, q, problem.value_dim)
    scores_shape = (batch, problem.heads, longest if ragged else problem.queries, None)
    checked = check_options(q, scores_shape, ragged, paged, *options)
    if reads_values(q):
        _check_requests(checked, k_cache, problem.queries, longest, options[4])
    if not ragged:
        out, lse = attend(problem, q, k_cache, v_cache, out, scales, checked, False, False, return_lse)
        return out if lse is None else (out, lse)
    target = None if out is None else out.unsqueeze(0)
    result, lse = attend(problem, q.unsqueeze(0), k_cache, v_cache, target, scales, checked, False, False, return_lse)
    out = result[0] if out is None else out
    return out if lse is None else (out, lse[0])


def _check_splitting(num_splits: Any, batch_invariant: Any) -> int:
    check_flag("batch_invariant", batch_invariant)
    if not is_integer(num_splits):
        raise TypeError(f"num_splits must be an integer, got {type(num_splits).__name__}")
    if num_splits < 0:
        raise ValueError(f"num_splits must be positive, or 0 for automatic, got {num_splits}")
    return 1 if batch_invariant else min(int(num_splits) or ANY_PARTS, ANY_PARTS)


def _check_requests(options: Options, cache: torch.Tensor, tokens: int, longest: int | None, mask: Any) -> None:
    assert options.paged is not None
    table, lengths = options.paged[:2]
    queries, keys = [tokens] * len(table), lengths.tolist()
    if options.ragged:
        offsets = options.ragged.q_offsets.tolist()
        check_offset_values("cu_seqlens_q", offsets, "q", tokens)
        queries = [end - start for start, end in itertools.pairwise(offsets)]
        check_lengths("cu_seqlens_q", queries, mask_extent(mask)[0], "max_seqlen_q", longest)
    for request, (entries, rows, length) in enumerate(zip(table.tolist(), queries, keys, strict=True)):
        if not 0 <= length <= MAX_LENGTH:
            raise ValueError(f"request {request} has cache_seqlens {length}, but it must be from 0 to {MAX_LENGTH}")
        if rows:
            check_pages(cache, request, entries, options.first_key(rows, length), length)
    check_lengths("cache_seqlens", keys, mask_extent(mask)[1])
