"""Upstream's functions that take no cache."""

import warnings
from typing import Any

import torch

from .._base.checks import check_same_device, check_tensor, check_writable, is_integer
from .._base.descales import Descale
from .._operations.merge import merge_states
from ._arguments import as_flag, check_chunk, descale_options, shared_options
from ._batches import Layout, make_call, run_forward
from ._qv import with_qv

_OTHER_ORDER = "flash-attn 2 has dropout_p in that place; for its order of arguments use fa3.compat.flash_attn"


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`fa3.forward`, with upstream's arguments.

    Args:
        q, k, v: `(batch, seq, heads, dim)`.
        attention_chunk: if positive, a query sees only the keys in the chunk of that size where it lies itself.
        qv: of q's shape with v's `dim`. Its dot product with `v` is added to that of `q` and `k`.
        num_splits, pack_gqa, sm_margin: ignored.

    The other arguments are `fa3.forward`'s.

    Returns:
        The output, and with `return_attn_probs` the LSE too.

    Example:
        >>> q, k, v = torch.randn(3, 2, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.compat.flash_attn_func(q, k, v, causal=True)
    """
    if type(softmax_scale) in (float, int) and softmax_scale == 0:
        warnings.warn(f"softmax_scale is 0, so all keys weigh the same. {_OTHER_ORDER}", stacklevel=2)
    options = shared_options(softmax_scale, causal, window_size, softcap)
    options.update(descale_options((q, k, v), (q_descale, k_descale, v_descale)))
    options.update(deterministic=as_flag(deterministic), return_lse=bool(return_attn_probs))
    q, k, v = with_qv(q, k, v, qv)
    return run_forward(make_call((q, k, v), options, chunk=check_chunk(attention_chunk)), q)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None,
    cu_seqlens_k: torch.Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`fa3.forward_varlen`, with upstream's arguments.

    Args:
        q, k, v: `(tokens, heads, dim)`.
        cu_seqlens_q, cu_seqlens_k: int32 `(batch + 1,)` offsets; or None for `(batch, seq, heads, dim)` tensors.
        max_seqlen_q, max_seqlen_k: bounds on the lengths.
        seqused_q, seqused_k: int32 `(batch,)`. Only so many tokens at the start of each sequence take part.

    The other arguments are `flash_attn_func`'s.

    Returns:
        The output, and with `return_attn_probs` the LSE too.

    Example:
        >>> q, k, v = torch.randn(3, 300, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> offsets = torch.tensor([0, 20, 300], device="cuda", dtype=torch.int32)
        >>> out = fa3.compat.flash_attn_varlen_func(q, k, v, offsets, offsets, 280, 280, causal=True)
    """
    if isinstance(seqused_q, float):
        raise TypeError(f"seqused_q must be a torch.Tensor, got {seqused_q}. {_OTHER_ORDER}")
    options = shared_options(softmax_scale, causal, window_size, softcap)
    options.update(descale_options((q, k, v), (q_descale, k_descale, v_descale)))
    options.update(deterministic=as_flag(deterministic), return_lse=bool(return_attn_probs))
    layouts = Layout(cu_seqlens_q, max_seqlen_q, seqused_q), Layout(cu_seqlens_k, max_seqlen_k, seqused_k)
    q, k, v = with_qv(q, k, v, qv)
    return run_forward(make_call((q, k, v), options, *layouts, check_chunk(attention_chunk)), q)


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on Q, K and V in one tensor.

    Args:
        qkv: `(batch, seq, 3, heads, dim)`, or `(batch, seq, num_heads_q + 2 * kv_heads, dim)`.
        num_heads_q: needed for the second form.

    The other arguments are `flash_attn_func`'s.

    Returns:
        The output, and with `return_attn_probs` the LSE too.

    Example:
        >>> qkv = torch.randn(2, 256, 3, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.compat.flash_attn_qkvpacked_func(qkv, causal=True)
    """
    check_tensor("qkv", qkv, differentiable=True)
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    else:
        heads = num_heads_q if num_heads_q is not None and is_integer(num_heads_q) else 0
        if qkv.ndim != 4 or not 0 < heads < qkv.shape[2] or (qkv.shape[2] - heads) % 2:
            raise ValueError(
                f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}, but it must be "
                "(batch, seq, 3, heads, dim) or (batch, seq, num_heads_q + 2 * kv_heads, dim)"
            )
        q, k, v = qkv.split([heads, *[(qkv.shape[2] - heads) // 2] * 2], 2)
    leading = (softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap)
    return flash_attn_func(q, k, v, *leading, deterministic=deterministic, return_attn_probs=return_attn_probs)


def flash_attn_combine(
    out_partial: torch.Tensor,
    lse_partial: torch.Tensor,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`fa3.merge_states`, with upstream's arguments.

    Args:
        out_partial: `(splits, batch, seq, heads, dim)` outputs.
        lse_partial: their float32 `(splits, batch, seq, heads)` LSEs.
        out: where to write the output.
        out_dtype: by default, that of `out_partial`.

    Returns:
        The output, and the `(batch, seq, heads)` LSE.

    Example:
        >>> outs, lses = torch.randn(2, 1, 9, 4, 64, device="cuda"), torch.randn(2, 1, 9, 4, device="cuda")
        >>> out, lse = fa3.compat.flash_attn_combine(outs, lses)
    """
    check_tensor("out_partial", out_partial, differentiable=True)
    check_tensor("lse_partial", lse_partial, differentiable=True)
    if out_partial.ndim != 5 or lse_partial.shape != out_partial.shape[:4]:
        raise ValueError(
            f"out_partial and lse_partial have shapes {tuple(out_partial.shape)} and {tuple(lse_partial.shape)}, "
            "but must be (splits, batch, seq, heads, dim) and (splits, batch, seq, heads)"
        )
    dtype = out_partial.dtype if out_dtype is None else out_dtype
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"out_dtype is {dtype}, but must be torch.float32, torch.bfloat16 or torch.float16")
    if out is not None:
        check_tensor("out", out)
        if (out.shape, out.dtype) != (out_partial.shape[1:], dtype):
            raise ValueError(
                f"out is {out.dtype} of shape {tuple(out.shape)}, but must be {dtype} of {tuple(out_partial.shape[1:])}"
            )
        check_same_device("out", out.device, out_partial.device, "out_partial")
        check_writable("out", out.shape, out.stride())
    merged, lse = merge_states(out_partial, lse_partial.mT)
    return merged.to(dtype) if out is None else out.copy_(merged), lse.mT
