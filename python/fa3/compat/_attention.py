"""Upstream's functions that take no cache."""

from typing import Any

import torch

from .._attention.api import forward, forward_varlen
from .._base.checks import check_rank, check_same_device, check_tensor, check_writable, is_integer
from .._base.descales import Descale
from .._base.offsets import check_longest, check_offset_pair, check_offset_values
from .._operations.merge import merge_states
from ._arguments import (
    as_dense,
    as_flag,
    as_length,
    check_chunk,
    check_per_sequence,
    check_range,
    checks_values,
    descales_of_parts,
    even_offsets,
    shared_options,
)
from ._parts import Side, cut_into_chunks, cut_off_unused


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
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
        qv: must be None.
        num_splits, pack_gqa, sm_margin: ignored.

    The other arguments are `fa3.forward`'s.

    Returns:
        The output, and with `return_attn_probs` the LSE too.

    Example:
        >>> q, k, v = torch.randn(3, 2, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.compat.flash_attn_func(q, k, v, causal=True)
    """
    options = shared_options(qv, softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale))
    options["deterministic"] = as_flag(deterministic)
    if not (chunk := check_chunk(attention_chunk)):
        return forward(q, k, v, return_lse=bool(return_attn_probs), **options)
    _check_inputs(q, k, v, ragged=False)
    if not k.shape[:2] == v.shape[:2] == (len(q), k.shape[1]):
        raise ValueError(
            f"k and v have shapes {tuple(k.shape)} and {tuple(v.shape)}, but must have one length, and q's batch"
        )
    sides = [Side.of(even_offsets(len(q), x.shape[1], q.device), None) for x in (q, k)]
    results = _attend_in_parts([x.flatten(0, 1) for x in (q, k, v)], sides, chunk, options)
    return as_dense(results, q) if return_attn_probs else results[0].unflatten(0, q.shape[:2])


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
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
        cu_seqlens_q, cu_seqlens_k: int32 `(batch + 1,)` offsets.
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
    options = shared_options(qv, softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale))
    options["deterministic"] = as_flag(deterministic)
    offsets, used, chunk = (cu_seqlens_q, cu_seqlens_k), (seqused_q, seqused_k), check_chunk(attention_chunk)
    longest = {"max_seqlen_q": as_length(max_seqlen_q), "max_seqlen_k": as_length(max_seqlen_k)}
    if not chunk and seqused_q is None and seqused_k is None:
        options.update(longest, return_lse=bool(return_attn_probs))
        return forward_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    _check_inputs(q, k, v, ragged=True)
    check_offset_pair(q, *offsets)
    for side, tokens, side_offsets, side_used in zip("qk", (q, k), offsets, used, strict=True):
        if not torch.compiler.is_compiling():  # which may not know it
            check_longest(f"max_seqlen_{side}", longest[f"max_seqlen_{side}"])
        _check_side(side, tokens, side_offsets, side_used)
        if side_used is None:  # or the bound need not hold for what is left over
            options[f"max_seqlen_{side}"] = None if chunk and side == "q" else longest[f"max_seqlen_{side}"]
    results = _attend_in_parts(
        [q, k, v], [Side.of(cu_seqlens_q, seqused_q), Side.of(cu_seqlens_k, seqused_k)], chunk, options
    )
    return results if return_attn_probs else results[0]


def _check_inputs(*inputs: Any, ragged: bool) -> None:
    for name, tensor in zip("qkv", inputs, strict=True):
        check_tensor(name, tensor, differentiable=True)
        check_rank(name, tensor.shape, ragged)


def _check_side(side: str, tokens: torch.Tensor, offsets: torch.Tensor, used: Any) -> None:
    if checks_values(offsets):
        check_offset_values(f"cu_seqlens_{side}", offsets.tolist(), side, len(tokens))
    if used is not None:
        check_per_sequence(f"seqused_{side}", used, len(offsets) - 1, offsets.device)
        if checks_values(offsets):
            check_range(f"seqused_{side}", used, offsets.diff())


def _attend_in_parts(
    inputs: list[torch.Tensor], sides: list[Side], chunk: int, options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    (q, k, v), (queries, keys) = inputs, sides
    batch = len(queries.used)
    parts = cut_into_chunks(queries, keys, chunk, len(k)) if chunk and batch else cut_off_unused(queries, keys)
    options = {**options, **descales_of_parts(options, parts.owners, batch)}
    return forward_varlen(q, k, v, parts.q_offsets, parts.k_offsets, return_lse=True, **options)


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
