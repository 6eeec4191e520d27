"""Upstream's two passes on their own, for libraries that write their own autograd function around them."""

from typing import Any

import torch

from .._base.checks import check_tensor, check_writable
from .._base.descales import Descale
from .._base.dtypes import output_dtype
from ._arguments import as_flag, check_chunk, check_like, descale_options, shared_options, with_scratch
from ._batches import Layout, make_call, run_backward, run_forward
from ._caches import CacheArguments, NewTokens, attend_to_cache
from ._qv import with_qv


def _flash_attn_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_new: torch.Tensor | None = None,
    v_new: torch.Tensor | None = None,
    qv: torch.Tensor | None = None,
    out_: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: torch.Tensor | None = None,
    kv_batch_idx: torch.Tensor | None = None,
    leftpad_k: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    seqlens_rotary: torch.Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: torch.Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    out: torch.Tensor | None = None,
    window_size: tuple[int, int] | None = None,
) -> tuple[torch.Tensor, ...]:
    """`flash_attn_varlen_func` and `flash_attn_with_kvcache` in one. `out` and `window_size` are older spellings.

    Returns:
        The output, the LSE and two empty tensors.
    """
    window = (window_size_left, window_size_right) if window_size is None else window_size
    options = shared_options(softmax_scale, causal, window, softcap)
    options.update(descale_options((q, k, v), (q_descale, k_descale, v_descale)), return_lse=True)
    if (out := out_ if out is None else out) is not None:
        _check_out(out, q, v)
    queries = Layout(cu_seqlens_q, max_seqlen_q, seqused_q)
    new = NewTokens(k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin, seqlens_rotary, rotary_interleaved)
    if any(each is not None for each in (page_table, kv_batch_idx, k_new, v_new, rotary_cos, rotary_sin)):
        if cu_seqlens_k is not None:
            raise ValueError("cu_seqlens_k is given, but a cache takes its lengths from seqused_k")
        cache = CacheArguments(k, v, page_table, kv_batch_idx, seqused_k, leftpad_k)
        found, lse = attend_to_cache(
            q, queries, cache, new, {**options, "num_splits": num_splits}, attention_chunk, qv=qv
        )
    else:
        keys = Layout(cu_seqlens_k, max_seqlen_k, seqused_k, leftpad_k)
        q, k, v = with_qv(q, k, v, qv)
        found, lse = run_forward(make_call((q, k, v), options, queries, keys, check_chunk(attention_chunk)), q)
    return with_scratch((found if out is None else out.copy_(found), lse))


def _check_out(out: Any, q: Any, v: Any) -> None:
    for name, tensor in (("q", q), ("v", v)):
        check_tensor(name, tensor, differentiable=True)
    check_like("out", out, (*q.shape[:-1], v.shape[-1]), output_dtype(q.dtype), q.device)
    check_writable("out", out.shape, out.stride())


def _flash_attn_backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    softmax_lse: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    sequed_q: torch.Tensor | None = None,  # as upstream spells them
    sequed_k: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: torch.Tensor | None = None,
    dk: torch.Tensor | None = None,
    dv: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
    *,
    causal: bool | None = None,
    window_size: tuple[int, int] | None = None,
) -> torch.Tensor:
    """Writes the gradients into `dq`, `dk` and `dv`. `causal` and `window_size` are older spellings.

    `out` and `softmax_lse` may be those over more keys than `k` has, as in ring attention.

    Returns:
        An empty tensor, where upstream has its scratch memory.
    """
    window = (window_size_left, window_size_right) if window_size is None else window_size
    options = shared_options(softmax_scale, is_causal if causal is None else causal, window, softcap)
    options["deterministic"] = as_flag(deterministic)
    layouts = Layout(cu_seqlens_q, max_seqlen_q, sequed_q), Layout(cu_seqlens_k, max_seqlen_k, sequed_k)
    run_backward(make_call((q, k, v), options, *layouts), (q, k, v), out, softmax_lse, dout, (dq, dk, dv))
    return softmax_lse.new_empty(0)
