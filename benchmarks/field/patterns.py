"""The masks of the feature rows, as each library takes them. They are built before the timing."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import fa3

from .cases import Case

_BLOCK = 128


class Documents:
    def __init__(self, case: Case, device: str) -> None:
        self._shape = (1, 1, case.queries[0], case.keys[0])
        self._document = torch.repeat_interleave(torch.tensor(case.documents, device=device))

    def sees(self, batch: Tensor | int, head: Tensor | int, query: Tensor, key: Tensor) -> Tensor:
        return (self._document[query] == self._document[key]) & (key <= query)

    def for_fa3(self) -> fa3.PackedMask:
        return fa3.pack_mask(self.sees, shape=self._shape, device=self._document.device)

    def for_flex(self) -> BlockMask:
        return create_block_mask(lambda b, h, q, k: self.sees(b, h, q, k), *self._shape, device=self._document.device)


class RandomBlocks:
    def __init__(self, case: Case, device: str) -> None:
        self._lengths = case.queries[0], case.keys[0]
        ranks = torch.rand(1, case.heads, *(-(-length // _BLOCK) for length in self._lengths), device=device)
        self._entries = max(round(case.block_share * ranks.shape[3]), 1)
        self._visible = ranks.argsort().argsort() < self._entries
        self._lists = self._visible.int().argsort(descending=True, stable=True).int()

    def sees(self, batch: Tensor | int, head: Tensor | int, query: Tensor, key: Tensor) -> Tensor:
        return self._visible[0, head, query // _BLOCK, key // _BLOCK]

    def for_fa3(self) -> fa3.PackedMask:
        return fa3.pack_blocks(self._lists[..., : self._entries], self._lengths)

    def for_flex(self) -> BlockMask:
        """All its blocks are full, so it evaluates no function."""
        none = torch.zeros_like(self._lists[..., 0])
        lists = none, self._lists, none + self._entries, self._lists
        return BlockMask.from_kv_blocks(
            *lists, mask_mod=lambda b, h, q, k: self.sees(b, h, q, k), seq_lengths=self._lengths
        )


def pattern_of(case: Case, device: str) -> Documents | RandomBlocks | None:
    return Documents(case, device) if case.documents else RandomBlocks(case, device) if case.block_share else None
