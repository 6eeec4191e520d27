"""The attention functions. They only put their arguments into a Call."""

from typing import Any

import torch

from .._base.checks import check_rank, check_tensor
from .._base.descales import Descale
from .._base.signature import changed
from .._hooks.record import ScoreMod
from .._operations.masks import Mask
from .._operations.transpose import TransposedV
from .call import NO_WINDOW, Call
from .maxima import attend_with_max_logit
from .policies.dropout import with_dropout
from .run import attend

# Passing some thirty fields by name would cost a microsecond. A Call is not checked yet, whatever its annotations say.
_call: Any = Call


def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    mask: "Mask | None" = None,
    bias: torch.Tensor | None = None,
    score_mod: ScoreMod | None = None,
    dropout_p: float = 0.0,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    int8: bool = False,
    fp8: bool = False,
    fast_softmax: bool = False,
    deterministic: bool = False,
    precise_gradients: bool = False,
    return_lse: bool = False,
    return_max_logit: bool = False,
    out: torch.Tensor | None = None,
) -> Any:
    """Computes `softmax(q @ k.T * softmax_scale) @ v` for every head.

    A score is scaled, soft-capped, biased, passed through `score_mod` and masked, in that order. Q, K, V in 16 bits,
    the sinks, the bias and the tensors that `score_mod` reads get gradients.

    Args:
        q: `(batch, seq_q, heads, dim)` in BF16, FP16 or FP8 e4m3, with any strides. `dim` is at most 576.
        k, v: `(batch, seq_k, kv_heads, dim)` in q's dtype; `kv_heads` divides `heads`. `v` may have another `dim`
            of up to 512, and in FP8 it may come from `transpose_v`.
        causal: query i sees the keys up to `i + seq_k - seq_q`.
        softmax_scale: `dim ** -0.5` by default.
        window_size: how many keys a query sees to the left and to the right of that one; -1 is all.
        softcap: if positive, a score becomes `softcap * tanh(score / softcap)`.
        sinks: `(heads,)` logits that join each row's denominator and have no value.
        mask: True where a key is visible; it broadcasts to `(batch, heads, seq_q, seq_k)`. Or a function
            `mask(batch, head, q_index, kv_index)`, FlexAttention's `BlockMask`, or a `PackedMask`.
        bias: floats that are added to the scores; it broadcasts as `mask` does, and may hold -inf.
        score_mod: `score_mod(score, batch, head, q_index, kv_index)` gives the new score. It is compiled in.
        dropout_p: the probability that a weight is dropped; the others grow to make up for it. Pass 0 to evaluate.
        q_descale, k_descale, v_descale: what FP8 inputs are multiplied by: a float, or a float32 tensor that is a
            scalar or `(batch, kv_heads)`.
        int8: round 16-bit Q and K to INT8, with a rotation and centring that keep the error to 1 or 2%.
        fp8: round them so, and also V and the weights to FP8. That is faster, and doubles or triples the error.
        fast_softmax: in FP8, trade a little accuracy for speed with a cheaper exponential.
        deterministic: make the gradients the same on every run. The forward pass always is.
        precise_gradients: spend a further pass on keeping the output's rounding out of dQ and dK. That matters where
            keys and values share large offsets, or a row has very few keys.
        return_lse: also return the natural log of each row's softmax denominator, float32 `(batch, heads, seq_q)`.
        return_max_logit: also return, last, each head's largest visible score: float32 `(heads,)`, with no gradient.
        out: where to write the output.

    Returns:
        The output, of q's shape with v's `dim` and in q's dtype (BF16 for FP8 inputs), or `(output, lse)`. A row that
        sees no key has output 0 and LSE -inf, or its sink.

    Example:
        >>> q, k, v = torch.randn(3, 2, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.forward(q, k, v, causal=True)
    """
    call = _call(
        q, k, v, causal, softmax_scale, window_size, softcap, sinks, mask, score_mod, q_descale, k_descale, v_descale,
        fp8, fast_softmax, deterministic, precise_gradients, return_lse, out,
    )  # fmt: skip
    call = call if bias is None and int8 is False else changed(call, bias=bias, int8=int8)
    call = call if type(dropout_p) is float and not dropout_p else with_dropout(call, dropout_p)
    return attend(call) if return_max_logit is False else attend_with_max_logit(call, return_max_logit)


def forward_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    mask: "Mask | None" = None,
    bias: torch.Tensor | None = None,
    score_mod: ScoreMod | None = None,
    dropout_p: float = 0.0,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    int8: bool = False,
    fp8: bool = False,
    fast_softmax: bool = False,
    deterministic: bool = False,
    precise_gradients: bool = False,
    return_lse: bool = False,
    return_max_logit: bool = False,
    out: torch.Tensor | None = None,
) -> Any:
    """`forward` on each of a batch of sequences that lie end to end. Their lengths are read on the device.

    Args:
        q, k, v: `(tokens, heads, dim)`.
        cu_seqlens_q, cu_seqlens_k: int32 `(batch + 1,)`. Sequence i has the tokens from offset i up to offset i + 1.
        max_seqlen_q, max_seqlen_k: optional bounds on the lengths. They only help to choose the kernel.

    The other arguments are `forward`'s. `mask`, `bias` and `score_mod` count positions from each sequence's start.

    Returns:
        The output, or that and the LSE, which is `(heads, tokens)`. Tokens of no sequence get output 0 and LSE -inf.

    Example:
        >>> q, k, v = torch.randn(3, 300, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> offsets = torch.tensor([0, 20, 300], device="cuda", dtype=torch.int32)
        >>> out = fa3.forward_varlen(q, k, v, offsets, offsets, causal=True)
    """
    call = _call(
        q, k, v, causal, softmax_scale, window_size, softcap, sinks, mask, score_mod, q_descale, k_descale, v_descale,
        fp8, fast_softmax, deterministic, precise_gradients, return_lse, out,
        "ragged", cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    )  # fmt: skip
    call = call if bias is None and int8 is False else changed(call, bias=bias, int8=int8)
    call = call if type(dropout_p) is float and not dropout_p else with_dropout(call, dropout_p)
    return attend(call) if return_max_logit is False else attend_with_max_logit(call, return_max_logit)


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
    causal: bool | torch.Tensor = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    mask: "Mask | None" = None,
    score_mod: ScoreMod | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    fp8: bool = False,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Any:
    """Attention of each request's queries over its keys in a paged cache. Lengths and pages are read on the device.

    Args:
        q: `(batch, seq_q, heads, dim)`, or `(tokens, heads, dim)` with `cu_seqlens_q`. In the cache's dtype; or for an
            FP8 cache in BF16, FP16, e4m3 or e5m2.
        k_cache, v_cache: `(pages, page_size, kv_heads, dim)` with any strides, in BF16, FP16, e4m3 or e5m2. For
            MLA, `v_cache` is a view of the first channels of `k_cache`; or both are one cache of 656-byte rows.
        page_table: int32 `(batch, max_pages)`.
        cache_seqlens: int32 `(batch,)`: each request's keys, those of the queries included.
        cu_seqlens_q: int32 `(batch + 1,)` offsets of the requests' queries.
        max_seqlen_q: an optional bound on their number. A small one saves launching the prefill kernel.
        num_splits: the most parts that a request's keys are split into; 0 is as many as pay.
        batch_invariant: make each request's bits independent of the rest of the batch, by splitting it as if alone.
        causal: a flag, or a bool or int32 `(batch,)` tensor with one for each request.
        fp8: lets prefill multiply e4m3 queries and an e4m3 cache in FP8, as `forward` does: faster, and less exact.

    The other arguments are `forward`'s, as far as it has them. `mask` and `score_mod` count keys from the request's
    first, and queries from its first in this call.

    Returns:
        The output, or that and the LSE, which is `(batch, heads, seq_q)`, or `(heads, tokens)` with `cu_seqlens_q`.

    Example:
        >>> k_cache, v_cache = torch.randn(2, 8, 16, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> page_table = torch.arange(8, device="cuda", dtype=torch.int32).view(2, 4)
        >>> lengths = torch.tensor([50, 7], device="cuda", dtype=torch.int32)
        >>> q = torch.randn(2, 1, 8, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.forward_paged(q, k_cache, v_cache, page_table, lengths)
    """
    causal, requests = (False, causal) if isinstance(causal, torch.Tensor) else (causal, None)
    return attend(_call(
        q, k_cache, v_cache, causal, softmax_scale, window_size, softcap, sinks, mask, score_mod,
        q_descale, k_descale, v_descale, fp8, False, False, False, return_lse, out,
        "paged", cu_seqlens_q, None, max_seqlen_q, None, page_table, cache_seqlens, num_splits, batch_invariant,
        requests,
    ))  # fmt: skip


def forward_sparse(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    indices: torch.Tensor,
    *,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_lse: bool = False,
) -> Any:
    """Attention of each query token over its own list of a cache's slots, as in DeepSeek-V3.2.

    Args:
        q: `(tokens, heads, dim)` or `(batch, seq_q, heads, dim)`.
        k_cache, v_cache: as for `forward_paged`.
        indices: int32 `(tokens, entries)` or `(batch, seq_q, entries)`, for all heads. An entry is
            `page * page_size + slot`. One outside the cache, such as -1, is padding; one that repeats counts again.

    The other arguments are `forward`'s. A descale that is no scalar has a row for each token.

    Returns:
        The output, or that and the LSE, which is `(heads, tokens)` or `(batch, heads, seq_q)`.

    Example:
        >>> cache = torch.randn(8, 64, 1, 576, device="cuda", dtype=torch.bfloat16)
        >>> indices = torch.randint(-1, 8 * 64, (2, 100), device="cuda", dtype=torch.int32)
        >>> q = torch.randn(2, 16, 576, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.forward_sparse(q, cache, cache[..., :512], indices)
    """
    check_tensor("q", q)
    check_tensor("indices", indices)
    check_rank("q", q.shape, q.ndim == 3)
    if indices.shape[:-1] != q.shape[:-2]:
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}, but must start as q's tokens, {tuple(q.shape[:-2])}"
        )
    results = attend(Call(
        q.flatten(0, -3)[:, None], k_cache, v_cache, softmax_scale=softmax_scale, softcap=softcap, sinks=sinks,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, return_lse=return_lse,
        kind="sparse", page_table=indices.flatten(0, -2),
    ))  # fmt: skip
    out = (results[0] if return_lse else results)[:, 0].unflatten(0, q.shape[:-2])
    return (out, results[1].view(q.shape[:-1]).mT.contiguous()) if return_lse else out
