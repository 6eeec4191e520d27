"""Finds the documents that are packed into the rows of a dense batch."""

from typing import Any, NamedTuple

import torch

OFFSET_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Offsets(NamedTuple):
    """They count tokens through all rows."""

    queries: torch.Tensor
    keys: torch.Tensor
    longest_queries: int | None = None
    longest_keys: int | None = None


class Numbers(NamedTuple):
    """Each token's document, as `(batch, seq)`. Unlike offsets, they have a size that is known without the GPU."""

    queries: torch.Tensor
    keys: torch.Tensor


Packing = Offsets | Numbers


def may_wait_for(tensor: torch.Tensor) -> bool:
    """A graph cannot read values on the host."""
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def given_offsets(keywords: dict[str, Any]) -> Offsets | None:
    if keywords.get("cu_seq_lens_q") is None or keywords.get("cu_seq_lens_k") is None:
        return None
    queries, keys, *longest = (
        keywords["cu_seq_lens_q"],
        keywords["cu_seq_lens_k"],
        *map(keywords.get, OFFSET_KEYWORDS[2:]),
    )
    return Offsets(queries, keys, *(x if isinstance(x, int) else None for x in longest))  # a tensor would cost a wait


def packing_of_starts(starts: torch.Tensor) -> Packing | None:
    """`starts` marks first tokens in `(batch, seq - 1)`: after each row's own."""
    flags = torch.nn.functional.pad(starts, (1, 0), value=True)
    if not may_wait_for(flags):
        numbers = flags.cumsum(1, dtype=torch.int32)
        return Numbers(numbers, numbers)
    offsets = torch.cat([flags.flatten(), flags[0, :1]]).nonzero().flatten().int()
    if len(offsets) == len(starts) + 1:
        return None
    longest = int(offsets.diff().max())
    return Offsets(offsets, offsets, longest, longest)


def packing_of_positions(positions: torch.Tensor, batch: int, present: torch.Tensor | None) -> Packing | None:
    """The rule: a batch is packed if somewhere the positions fall back to their least, and then each token with that
    position starts a document. Padding, where `present` is False, does not count."""
    positions = positions.expand(batch, -1)
    present = torch.ones_like(positions, dtype=torch.bool) if present is None else present.to(positions.device)
    least = positions.where(present, positions.max()).min()
    starts = (present & (positions == least))[:, 1:]
    has_risen = (present & (positions > least)).cumsum(1)[:, :-1] > 0
    return packing_of_starts(starts & (starts & has_risen).any())


def with_end_padding_apart(packing: Offsets, present: torch.Tensor) -> Packing | None:
    """Makes a document of each row's padding, so that it needs no mask. None if any padding is not at a row's end."""
    if (present[:, 1:] > present[:, :-1]).any():
        return None
    numbers = _numbers(packing.queries, len(present), present.shape[1], present.device).where(present, -1)
    return packing_of_starts(numbers.diff() != 0)


def _numbers(offsets: torch.Tensor, batch: int, length: int, device: torch.device) -> torch.Tensor:
    tokens = torch.arange(batch * length, device=device).view(batch, length)
    return torch.searchsorted(offsets.to(device), tokens, right=True, out_int32=True)


def numbered(packing: Packing, q: torch.Tensor, k: torch.Tensor) -> Numbers:
    """Heads come first in `q` and `k`."""
    if isinstance(packing, Numbers):
        return Numbers(packing.queries.to(q.device), packing.keys.to(q.device))
    sides = ((packing.queries, q), (packing.keys, k))
    return Numbers(*[_numbers(offsets, x.shape[0], x.shape[2], x.device) for offsets, x in sides])
