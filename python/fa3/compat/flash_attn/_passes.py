"""flash-attn 2's passes on their own, for libraries that write their own autograd function around them.

The forward ones return the output, the LSE, an empty tensor and `rng_state`. The backward ones write into `dq`, `dk`
and `dv`, and return an empty tensor.
"""

from typing import Any

import torch

from ..._attention.policies.dropout import check_probability, with_dropout
from ..._base.checks import check_tensor
from ..._base.offsets import check_offset_tensor
from ..._base.signature import changed
from .._arguments import as_flag, check_like, shared_options
from .._batches import Layout, make_call, run_backward, run_forward
from .._caches import CacheArguments, NewTokens, attend_to_cache


def attend_to_blocks(
    inputs: tuple[Any, Any, Any],
    options: dict[str, Any],
    queries: Layout,
    keys: Layout,
    table: Any,
    dropout_p: Any,
    slopes: Any,
) -> Any:
    """A ragged call with a `block_table`, whose `cu_seqlens_k` only gives the lengths."""
    q, k, v = inputs
    if check_probability(dropout_p):
        raise NotImplementedError(f"dropout_p is {dropout_p}, but there is no dropout with a block_table")
    check_tensor("q", q, differentiable=True)
    check_offset_tensor("cu_seqlens_k", keys.offsets, q, "q")
    cache = CacheArguments(k, v, table, None, keys.offsets.diff() if keys.used is None else keys.used, keys.leftpad)
    return attend_to_cache(q, queries, cache, NewTokens(), options, slopes=slopes)


def _flash_attn_varlen_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    return_softmax: bool = False,
    block_table: torch.Tensor | None = None,
    leftpad_k: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[torch.Tensor, ...]:
    options = shared_options(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options["return_lse"] = True
    layouts = Layout(cu_seqlens_q, max_seqlen_q), Layout(cu_seqlens_k, max_seqlen_k, seqused_k, leftpad_k)
    if block_table is None:
        call = with_dropout(make_call((q, k, v), options, *layouts, slopes=alibi_slopes), dropout_p)
        (out, lse), seed = run_forward(call, q), call.dropout_seed
    else:
        (out, lse), seed = attend_to_blocks((q, k, v), options, *layouts, block_table, dropout_p, alibi_slopes), None
    return out, lse, out.new_empty(0), out.new_empty(2, dtype=torch.int64) if seed is None else seed.expand(2)


def _flash_attn_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    return_softmax: bool,
) -> tuple[torch.Tensor, ...]:
    rest = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    return _flash_attn_varlen_forward(q, k, v, None, None, None, None, *rest)


def _flash_attn_varlen_backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    softmax_lse: torch.Tensor,
    dq: torch.Tensor | None,
    dk: torch.Tensor | None,
    dv: torch.Tensor | None,
    cu_seqlens_q: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    deterministic: bool,
    rng_state: torch.Tensor | None = None,
    zero_tensors: bool = False,
) -> torch.Tensor:
    options = shared_options(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options["deterministic"] = as_flag(deterministic)
    layouts = Layout(cu_seqlens_q, max_seqlen_q), Layout(cu_seqlens_k, max_seqlen_k)
    call = make_call((q, k, v), options, *layouts, slopes=alibi_slopes)
    if probability := check_probability(dropout_p):
        if rng_state is None:
            raise ValueError("rng_state is None, but with dropout it must be what the forward pass returned")
        check_tensor("q", q, differentiable=True)
        check_like("rng_state", rng_state, (2,), torch.int64, q.device)
        call = changed(call, dropout_p=probability, dropout_seed=rng_state[:1])
    run_backward(call, (q, k, v), out, softmax_lse, dout, (dq, dk, dv))
    return softmax_lse.new_empty(0)


def _flash_attn_backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    softmax_lse: torch.Tensor,
    dq: torch.Tensor | None,
    dk: torch.Tensor | None,
    dv: torch.Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    deterministic: bool,
    rng_state: torch.Tensor | None = None,
) -> torch.Tensor:
    tensors = (dout, q, k, v, out, softmax_lse, dq, dk, dv)
    rest = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    return _flash_attn_varlen_backward(*tensors, None, None, None, None, *rest, deterministic, rng_state)
