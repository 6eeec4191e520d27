"""Which keys of another rank's zigzag shard a query sees, under a window or among packed documents."""

import itertools

import torch

from .._hooks.masks import MaskMod


def zigzag_positions(length: int, size: int, rank: int, device: torch.device | None = None) -> torch.Tensor:
    chunk = length // (2 * size)
    return torch.cat([torch.arange(start, start + chunk, device=device) for start in _starts(chunk, size, rank)])


def _starts(chunk: int, size: int, rank: int) -> tuple[int, int]:
    return rank * chunk, (2 * size - 1 - rank) * chunk


class Reach:
    """Each query sees one range of the whole sequence. The kernel skips the blocks outside all ranges."""

    def __init__(
        self, q: torch.Tensor, size: int, rank: int, window: tuple[int, int], offsets: torch.Tensor | None
    ) -> None:
        self._length, self._size, self._rank = q.shape[1] * size, size, rank
        self._left, self._right = (self._length if side < 0 else min(side, self._length) for side in window)
        own = zigzag_positions(self._length, size, rank, q.device).int()
        self._first, self._last = own - self._left, own + self._right
        if offsets is not None:
            # A token before or after all documents gets an empty range.
            after = torch.searchsorted(offsets.contiguous(), own, right=True)
            edges = (
                torch.nn.functional.pad(offsets, (1, 0), value=self._length),
                torch.nn.functional.pad(offsets, (0, 1)),
            )
            self._first, self._last = self._first.maximum(edges[0][after]), self._last.minimum(edges[1][after] - 1)

    def touches(self, rank: int) -> bool:
        """Whether the window reaches that rank's shard. The documents are known only on the device."""
        chunk = self._length // (2 * self._size)
        pairs = itertools.product(_starts(chunk, self._size, self._rank), _starts(chunk, self._size, rank))
        return any(-self._left - chunk < keys - queries < self._right + chunk for queries, keys in pairs)

    def mask(self, rank: int, rows: slice, columns: slice) -> MaskMod:
        first, last = self._first[rows], self._last[rows]
        at = zigzag_positions(self._length, self._size, rank, first.device).int()[columns]
        return lambda batch, head, query, key: (first[query] <= at[key]) & (at[key] <= last[query])
