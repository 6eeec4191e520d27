"""All-to-all (Ulysses) attention: ranks trade their tokens of all heads for all tokens of a few heads, and back."""

import math
from typing import Any

import einops
import torch

from .._attention.api import forward, forward_varlen
from .._attention.call import NO_WINDOW, Call
from .._attention.run import FORWARD, autocast_inputs, taken_apart
from .._base.checks import check_flag, check_tensor
from .._base.dtypes import FP8
from ._group import check_documents, check_group, check_ranks_agree, exchange


def ulysses_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    group: Any = None,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    mask: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    fp8: bool = False,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """`forward` on a sequence of which rank r holds the r-th of equal parts, with gradients.

    Args:
        q, k, v: this rank's `(batch, seq, heads, dim)` shards, in BF16 or FP16, of the same shapes on every rank. The
            group's size must divide `heads`. KV heads are repeated until it divides them too.
        group: by default the world.
        mask: a boolean tensor for the whole sequence and all heads, such as `(batch, 1, 1, seq_k * size)` for padding.
        cu_seqlens: as in `ring_attention`. It takes a batch of 1, and no `mask`.

    The other arguments are `fa3.forward`'s.

    Returns:
        The output, and with `return_lse` the LSE, of this rank's queries.

    Example:
        >>> q, k, v = torch.randn(3, 2, 256, 8, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.distributed.ulysses_attention(q, k, v)
    """
    q, k, v = autocast_inputs(q, k, v)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, differentiable=True)
    options: dict[str, Any] = {"causal": causal, "softmax_scale": softmax_scale, "window_size": window_size}
    options.update(softcap=softcap, fp8=fp8, deterministic=deterministic)
    FORWARD.check_ahead(taken_apart(Call(q.detach(), k.detach(), v.detach(), **options)))
    check_flag("return_lse", return_lse)
    group = check_group(group)
    _check_sharding(q, k, group.size(), mask, cu_seqlens)
    check_ranks_agree(group, q, q=tuple(q.shape), k=(tuple(k.shape), k.dtype), v=tuple(v.shape), return_lse=return_lse)
    if (copies := group.size() // math.gcd(group.size(), k.shape[2])) > 1:
        k, v = (x.repeat_interleave(copies, 2) for x in (k, v))
    q, k, v = (_to_heads(x, group) for x in (q, k, v))
    if cu_seqlens is None:
        heads = slice(group.rank() * q.shape[2], (group.rank() + 1) * q.shape[2])
        mask = mask[..., heads, :, :] if mask is not None and mask.ndim > 2 and mask.shape[-3] > 1 else mask
        out, lse = forward(q, k, v, mask=mask, return_lse=True, **options)
    else:
        out, lse = (x[None] for x in forward_varlen(q[0], k[0], v[0], *[cu_seqlens] * 2, return_lse=True, **options))
    out = _to_tokens(out, group)
    return (out, _to_tokens(lse.mT, group).mT) if return_lse else out


def _check_sharding(q: torch.Tensor, k: torch.Tensor, size: int, mask: Any, offsets: Any) -> None:
    """Before the first exchange, so that no rank waits for one that has raised."""
    if q.dtype == FP8:
        raise TypeError(f"q has dtype {q.dtype}, but ulysses_attention takes torch.bfloat16 or torch.float16")
    if q.shape[2] % size:
        raise ValueError(f"q has {q.shape[2]} heads, but the group's size, {size}, must divide them")
    if mask is not None:
        check_tensor("mask", mask)
        whole = (len(q), q.shape[2], q.shape[1] * size, k.shape[1] * size)
        fits = mask.ndim <= 4 and all(n in (1, m) for n, m in zip(mask.shape[::-1], whole[::-1], strict=False))
        if mask.dtype != torch.bool or not fits:
            raise ValueError(
                f"mask is {mask.dtype} of {tuple(mask.shape)}, but must be boolean and broadcast to {whole}"
            )
    if offsets is not None:
        if len(q) != 1 or q.shape[1] != k.shape[1] or mask is not None:
            raise ValueError("cu_seqlens is given, so the batch must be 1, q and k of one length, and mask None")
        check_documents(offsets, q, q.shape[1] * size)


class _Exchange(torch.autograd.Function):
    """It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        return exchange(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return exchange(gradient, ctx.group), None


# Tokens come before the batch on the way, so that the whole sequence needs no further copy.
def _to_heads(x: torch.Tensor, group: Any) -> torch.Tensor:
    parts = einops.rearrange(x, "b s (rank h) ... -> rank s b h ...", rank=group.size())
    return einops.rearrange(_Exchange.apply(parts, group), "rank s b h ... -> b (rank s) h ...")


def _to_tokens(x: torch.Tensor, group: Any) -> torch.Tensor:
    parts = einops.rearrange(x, "b (rank s) h ... -> rank b s h ...", rank=group.size())
    return einops.rearrange(_Exchange.apply(parts, group), "rank b s h ... -> b s (rank h) ...")
