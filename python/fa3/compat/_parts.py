"""Cuts the sequences of a ragged batch into parts that attend on their own. Nothing is read on the host.

Masks align to the bottom right, so they hold in a part whose last query lies at its last key. Tokens that are not
used become parts with no keys or no queries, which get zeros.
"""

from typing import NamedTuple

import torch


class Side(NamedTuple):
    """The queries or the keys of a ragged batch."""

    offsets: torch.Tensor
    used: torch.Tensor

    @classmethod
    def of(cls, offsets: torch.Tensor, used: torch.Tensor | None) -> "Side":
        lengths = offsets.diff()
        return cls(offsets, (lengths if used is None else lengths.minimum(used)).clamp(min=0))

    def skipping(self, leftpad: torch.Tensor) -> "Side":
        """What is skipped becomes the unused end of the sequence before."""
        skipped = leftpad.clamp(min=0).minimum(self.used)
        return Side(self.offsets + torch.nn.functional.pad(skipped, (0, 1)), self.used - skipped)


class Parts(NamedTuple):
    q_offsets: torch.Tensor
    k_offsets: torch.Tensor
    owners: torch.Tensor  # each part's sequence


def cut_off_unused(q: Side, k: Side) -> Parts:
    """Each sequence becomes its used tokens, its other keys, and its other queries."""
    q_ends, k_ends = q.offsets[:-1] + q.used, k.offsets[:-1] + k.used
    q_offsets = torch.cat([q.offsets[:1], torch.stack([q_ends, q_ends, q.offsets[1:]], 1).flatten()])
    k_offsets = torch.cat([k.offsets[:1], torch.stack([k_ends, k.offsets[1:], k.offsets[1:]], 1).flatten()])
    return Parts(q_offsets, k_offsets, torch.arange(3 * len(q.used), device=q.used.device) // 3)


def cut_into_chunks(q: Side, k: Side, chunk: int, keys: int) -> Parts:
    """Each sequence becomes its chunks, its other keys, and the queries up to the next one's first chunk."""
    batch, device = len(q.used), q.used.device
    # That leaves room for each sequence's parts, and their total is known here.
    first_parts = k.offsets // chunk + 3 * torch.arange(batch + 1, device=device)
    parts = torch.arange(keys // chunk + 3 * batch + 1, device=device)
    owners = (torch.searchsorted(first_parts, parts, right=True) - 1).clamp(0, batch - 1)
    used_queries, used_keys = q.used[owners], k.used[owners]
    first_keys = ((parts - first_parts[owners]).clamp(min=0) * chunk).minimum(used_keys)
    first_queries = (first_keys - used_keys + used_queries).clamp(min=0)
    k_offsets = torch.where(parts + 1 >= first_parts[owners + 1], k.offsets[owners + 1], k.offsets[owners] + first_keys)
    return Parts((q.offsets[owners] + first_queries).int(), k_offsets.int(), owners[:-1])
