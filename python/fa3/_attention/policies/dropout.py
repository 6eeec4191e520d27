"""Dropout of the weights: its seed, and the bits that follow from it. See hopper/dropout.cuh."""

import ctypes
from typing import Any, NamedTuple

import einops
import torch

from ..._base.checks import check_scale
from ..._base.signature import changed
from ..._base.sizes import ceil_div
from ..._base.spec import Spec, Tensors
from ..call import Call
from ..cpu.blocks import Block

FIELDS = (("dropout_seed", ctypes.c_void_p), ("dropout_complements", ctypes.c_uint32))
_LEVELS, _WORD = 2**15, 2**32 - 1
_SQUARE = 16  # queries, and keys


def check_probability(probability: Any) -> float:
    if not 0 <= (checked := check_scale("dropout_p", probability)) < 1:
        raise ValueError(f"dropout_p must be at least 0 and less than 1, got {probability}")
    return checked


def with_dropout(call: Call, probability: Any) -> Call:
    """PyTorch draws the seed, which leaves the generator's state, checkpointing and graph replays to it."""
    checked = check_probability(probability)
    if checked == 0 or not isinstance(call.q, torch.Tensor):  # the checks refuse such a q
        return call
    seed = torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=call.q.device)
    return changed(call, dropout_p=checked, dropout_seed=seed)


def philox(counter: list[torch.Tensor]) -> list[torch.Tensor]:
    """Philox4x32-7 with key zero. Each word is an int64, whose products wrap around."""
    for turn in range(7):
        first, second = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        mixed = (second >> 32) ^ counter[1] ^ turn * 0x9E3779B9, (first >> 32) ^ counter[3] ^ turn * 0xBB67AE85
        counter = [word & _WORD for word in (mixed[0], second, mixed[1], first)]
    return counter


class Dropout(NamedTuple):
    threshold: int  # a weight is kept if its 15 random bits reach it
    seed: Spec

    @property
    def scale(self) -> float:
        return _LEVELS / (_LEVELS - self.threshold)

    def fill(self, params: Any) -> None:
        params.dropout_seed, params.dropout_complements = self.seed.address, (_LEVELS - self.threshold) * 0x10001

    def factors(self, tensors: Tensors, block: Block, heads: int) -> torch.Tensor:
        """For the CPU: what the block's weights are multiplied by."""
        seed, (batch, head, *_) = self.seed.bind(tensors), block.indices(heads)
        queries, keys = (
            torch.arange(part.start // _SQUARE * lanes, ceil_div(part.stop, _SQUARE) * lanes, device="cpu")
            for part, lanes in ((block.rows, 8), (block.keys, 4))
        )
        words = torch.stack(philox([(seed + head) & _WORD, keys, ((seed >> 32) + batch) & _WORD, queries[:, None]]))
        kept = einops.rearrange(
            torch.stack([words, words >> 16]) % _LEVELS >= self.threshold,
            "odd (k_half q_half) b h (q q_lane) (k k_lane) -> b h (q q_half q_lane) (k k_half k_lane odd)",
            q_half=2,
            q_lane=8,
            k_lane=4,
        )
        for axis, part in ((2, block.rows), (3, block.keys)):
            kept = kept.narrow(axis, part.start % _SQUARE, part.stop - part.start)
        return kept * self.scale


def check_dropout(call: Any) -> Dropout | None:
    """`with_dropout` has checked the probability."""
    if call.dropout_seed is None:
        return None
    return Dropout(min(round(call.dropout_p * _LEVELS), _LEVELS - 1), call.dropout_seed)
