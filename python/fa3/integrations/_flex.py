"""PyTorch's FlexAttention interface on fa3's kernels."""

from typing import Any

import torch

from .._attention.call import Call
from .._attention.maxima import WITH_MAXIMA
from .._attention.run import FORWARD, taken_apart
from .._base.checks import check_tensor
from .._hooks.record import ScoreMod
from .._operations.masks import Mask


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: "Mask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, which here needs no `torch.compile`.

    Args:
        query, key, value: `(batch, heads, seq, dim)` in BF16, FP16 or FP8 e4m3. A batch of 1 in `key` and `value` is
            broadcast.
        score_mod: as for `fa3.forward`.
        block_mask: a `BlockMask`, or any `mask` of `fa3.forward`.
        scale: `dim ** -0.5` by default.
        enable_gqa: lets `key` and `value` have fewer heads.
        return_lse: also return the natural log of each row's softmax denominator.
        kernel_options: ignored.
        return_aux: PyTorch's `AuxRequest`, which may ask for the LSE and each row's largest score.

    Returns:
        The output `(batch, heads, seq, dim)`; or that and the LSE, or an `AuxOutput`.

    Example:
        >>> q, k, v = torch.randn(3, 2, 4, 256, 64, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.integrations.flex_attention(q, k, v, block_mask=lambda b, h, i, j: i // 100 == j // 100)
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor, True)
        if tensor.ndim != 4:
            raise ValueError(f"{name} must have shape (batch, heads, seq, dim), got {tuple(tensor.shape)}")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}, which needs enable_gqa=True")
    if return_aux is not None and return_lse:
        raise ValueError("return_lse and return_aux cannot both be given")
    if key.shape[0] == value.shape[0] == 1:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    options: dict[str, Any] = {"softmax_scale": scale, "mask": block_mask, "score_mod": score_mod}
    call = taken_apart(Call(query, key, value, **options, return_lse=True, heads_first=True, keeps_strides=True))
    out, lse, *maxima = (WITH_MAXIMA if return_aux is not None and return_aux.max_scores else FORWARD).execute(call)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse if return_aux.lse else None, *(each.detach() for each in maxima))
