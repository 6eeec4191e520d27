"""A host's additive mask as a score hook."""

import torch

from .._hooks.record import ScoreMod


def adding(bias: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> ScoreMod:
    """Heads come first in `q` and `k`."""
    whole = bias.expand(*q.shape[:3], k.shape[2])
    return lambda score, batch, head, query, key: score + whole[batch, head, query, key]
