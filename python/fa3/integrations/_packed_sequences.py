"""Finds the sequences that are packed into the rows of a dense batch."""

import weakref
from typing import NamedTuple

import torch

from .._base.torch_private import version_of


class Packing(NamedTuple):
    """Offsets count tokens through all rows."""

    q_offsets: torch.Tensor
    k_offsets: torch.Tensor
    longest_queries: int | None = None
    longest_keys: int | None = None


def is_captured(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def packing_of_starts(starts: torch.Tensor) -> Packing | None:
    """`starts` marks first tokens in `(batch, seq - 1)`: after each row's own. This waits for the GPU."""
    flags = torch.nn.functional.pad(starts, (1, 0), value=True).flatten()
    offsets = torch.cat([flags, flags[:1]]).nonzero().flatten().int()
    if len(offsets) == len(starts) + 1:
        return None
    longest = int(offsets.diff().max())
    return Packing(offsets, offsets, longest, longest)


_latest: list[tuple[weakref.ref[torch.Tensor], tuple[int, int], Packing | None]] = []


def forget_positions() -> None:
    """Before each pass through a model: in inference mode, a tensor does not show that it was changed."""
    _latest.clear()


def packing_of_positions(positions: torch.Tensor, batch: int, length: int) -> Packing | None:
    """A sequence starts where the positions fall back to their least. Only a model's first layer has to look."""
    if positions.shape not in ((1, length), (batch, length)):
        return None
    # A graph cannot wait for the answer, and must not keep one.
    if is_captured(positions):
        return None
    state = (batch, version_of(positions))
    for tensor, its_state, packing in _latest[:]:
        if tensor() is positions and its_state == state:
            return packing
    packing = packing_of_starts((positions[:, 1:] == positions.min()).expand(batch, -1))
    _latest[:] = [(weakref.ref(positions), state, packing)]
    return packing


def same_sequence(packing: Packing, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """The packing as a boolean mask. Heads come first in `q` and `k`."""
    queries, keys = (
        torch.searchsorted(offsets.to(x.device), torch.arange(x.shape[0] * x.shape[2], device=x.device), right=True)
        for offsets, x in zip(packing[:2], (q, k), strict=True)
    )
    return queries.view(len(q), 1, -1, 1) == keys.view(len(k), 1, 1, -1)
