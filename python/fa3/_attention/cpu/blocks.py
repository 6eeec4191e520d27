"""The blocks of scores that the CPU works through, so that its memory stays linear in the lengths."""

from typing import NamedTuple

import torch

BLOCK = 512


def blocks(start: int, stop: int, size: int = BLOCK) -> list[slice]:
    return [slice(at, min(at + size, stop)) for at in range(start // size * size, stop, size)]


def indices(part: slice, axis: int) -> torch.Tensor:
    """Along one axis of (batch, head, query, key)."""
    return torch.arange(part.start, part.stop, device="cpu").view(-1, *(1,) * (3 - axis))


class Block(NamedTuple):
    """It has all heads."""

    batches: slice
    rows: slice
    keys: slice

    def indices(self, heads: int) -> list[torch.Tensor]:
        return [indices(part, axis) for axis, part in enumerate((self.batches, slice(0, heads), self.rows, self.keys))]

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its part of a tensor that broadcasts to all scores."""
        parts = zip((self.batches, slice(None), self.rows, self.keys), tensor.shape, strict=True)
        return tensor[tuple(part if size > 1 else slice(None) for part, size in parts)]
