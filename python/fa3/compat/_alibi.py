"""flash-attn 2's `alibi_slopes` as a score hook."""

from typing import Any

import torch

from .._base.checks import check_same_device, check_tensor
from .._hooks.record import ScoreMod


def check_slopes(slopes: Any, batch: int, q: torch.Tensor) -> torch.Tensor:
    """Returns them as `(batch, heads)`."""
    check_tensor("alibi_slopes", slopes, differentiable=True)
    if not slopes.is_floating_point():
        raise TypeError(f"alibi_slopes has dtype {slopes.dtype}, but must be torch.float32")
    heads = q.shape[-2]
    if slopes.shape not in ((heads,), (batch, heads)):
        raise ValueError(f"alibi_slopes has shape {tuple(slopes.shape)}, but must be ({heads},) or ({batch}, {heads})")
    check_same_device("alibi_slopes", slopes.device, q.device)
    return slopes.detach().expand(batch, heads)


def alibi(slopes: torch.Tensor, surplus: torch.Tensor | int) -> ScoreMod:
    """`surplus` is by how many each sequence's keys outnumber its queries: distances align to the bottom right."""
    if isinstance(surplus, torch.Tensor):
        return lambda score, batch, head, query, key: score - slopes[batch, head] * abs(query + surplus[batch] - key)
    return lambda score, batch, head, query, key: score - slopes[batch, head] * abs(query + surplus - key)
