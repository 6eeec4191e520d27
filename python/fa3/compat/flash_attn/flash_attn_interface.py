"""flash-attn 2's attention functions, with its names, order and defaults."""

from typing import Any

import torch

from ..._attention.policies.dropout import with_dropout
from ..._base.checks import check_tensor
from .._arguments import as_flag, shared_options
from .._batches import Layout, make_call, run_forward
from .._caches import CacheArguments, NewTokens, attend_to_cache
from ._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    attend_to_blocks,
)

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# Callers import these too. In flash-attn they are the same passes, as operators.
_wrapped_flash_attn_forward, _wrapped_flash_attn_varlen_forward = _flash_attn_forward, _flash_attn_varlen_forward
_wrapped_flash_attn_backward, _wrapped_flash_attn_varlen_backward = _flash_attn_backward, _flash_attn_varlen_backward


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`fa3.forward`, with flash-attn 2's arguments.

    Args:
        q, k, v: `(batch, seq, heads, dim)`.
        alibi_slopes: `(heads,)` or `(batch, heads)`. A score loses its slope times `|i + seq_k - seq_q - j|`.

    The other arguments are `fa3.forward`'s.

    Returns:
        The output. With `return_attn_probs` that is followed by the LSE and an empty tensor: the weights are not kept.

    Example:
        >>> q, k, v = torch.randn(3, 2, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.compat.flash_attn.flash_attn_func(q, k, v, 0.1, causal=True)
    """
    options = shared_options(softmax_scale, causal, window_size, softcap)
    options.update(deterministic=as_flag(deterministic), return_lse=bool(return_attn_probs))
    call = with_dropout(make_call((q, k, v), options, slopes=alibi_slopes), dropout_p)
    return _with_no_weights(run_forward(call, q))


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """`fa3.forward_varlen`, with flash-attn 2's arguments.

    Args:
        q, k, v: `(tokens, heads, dim)`.
        cu_seqlens_q, cu_seqlens_k: int32 `(batch + 1,)` offsets.
        max_seqlen_q, max_seqlen_k: bounds on the lengths.
        block_table: int32 `(batch, max_pages)`. `k` and `v` are then `(pages, page_size, kv_heads, dim)`, and there is
            no dropout and no gradient.

    The other arguments are `flash_attn_func`'s.

    Returns:
        What that returns. The LSE is `(heads, tokens)`.

    Example:
        >>> q, k, v = torch.randn(3, 300, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> offsets = torch.tensor([0, 20, 300], device="cuda", dtype=torch.int32)
        >>> out = fa3.compat.flash_attn.flash_attn_varlen_func(q, k, v, offsets, offsets, 280, 280, causal=True)
    """
    options = shared_options(softmax_scale, causal, window_size, softcap)
    options["return_lse"] = bool(return_attn_probs)
    layouts = Layout(cu_seqlens_q, max_seqlen_q), Layout(cu_seqlens_k, max_seqlen_k)
    if block_table is not None:
        return _with_no_weights(attend_to_blocks((q, k, v), options, *layouts, block_table, dropout_p, alibi_slopes))
    options["deterministic"] = as_flag(deterministic)
    call = with_dropout(make_call((q, k, v), options, *layouts, slopes=alibi_slopes), dropout_p)
    return _with_no_weights(run_forward(call, q))


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`fa3.compat.flash_attn_with_kvcache`, with flash-attn 2's arguments.

    Args:
        block_table: that function's `page_table`. Pages may have any size.
        alibi_slopes: as in `flash_attn_func`.

    Returns:
        The output, and with `return_softmax_lse` the LSE too.

    Example:
        >>> q, k, v = torch.randn(3, 2, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.compat.flash_attn.flash_attn_with_kvcache(q[:, :1], k, v, cache_seqlens=200)
    """
    options = shared_options(softmax_scale, causal, window_size, softcap)
    options.update(num_splits=num_splits, return_lse=bool(return_softmax_lse))
    cache = CacheArguments(k_cache, v_cache, block_table, cache_batch_idx, cache_seqlens, cache_leftpad)
    new = NewTokens(k, v, cos=rotary_cos, sin=rotary_sin, interleaved=rotary_interleaved)
    return attend_to_cache(q, Layout(), cache, new, options, slopes=alibi_slopes)


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `qkv` of shape `(batch, seq, 3, heads, dim)`."""
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = _unpacked("qkv", qkv, ("batch", "seq"))
    return flash_attn_func(q, k, v, *rest)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `kv` of shape `(batch, seq, 2, kv_heads, dim)`."""
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = _unpacked("kv", kv, ("batch", "seq"))
    return flash_attn_func(q, k, v, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `qkv` of shape `(tokens, 3, heads, dim)`."""
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = _unpacked("qkv", qkv, ("tokens",))
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `kv` of shape `(tokens, 2, kv_heads, dim)`."""
    rest = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = _unpacked("kv", kv, ("tokens",))
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rest)


def _unpacked(name: str, packed: Any, leading: tuple[str, ...]) -> tuple[torch.Tensor, ...]:
    """The name has a letter for each tensor."""
    check_tensor(name, packed, differentiable=True)
    if packed.ndim != len(leading) + 3 or packed.shape[-3] != len(name):
        wanted = f"({', '.join(leading)}, {len(name)}, heads, dim)"
        raise ValueError(f"{name} has shape {tuple(packed.shape)}, but must be {wanted}")
    return packed.unbind(-3)


def _with_no_weights(results: Any) -> Any:
    return results if isinstance(results, torch.Tensor) else (*results, results[0].new_empty(0))
