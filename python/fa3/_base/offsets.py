"""Checks the offsets of a ragged batch."""

import itertools
from typing import Any

import torch

from .checks import check_same_device, check_tensor, is_integer, type_name
from .spec import Operand

_MOST_SEQUENCES = 2**22
_MOST_STREAMS = 2**28


def check_offset_pair(q: Operand, q_offsets: Any, k_offsets: Any) -> None:
    check_offset_tensor("cu_seqlens_q", q_offsets, q, "q")
    check_offset_tensor("cu_seqlens_k", k_offsets, q, "q")
    if k_offsets.shape != q_offsets.shape:
        raise ValueError(
            f"cu_seqlens_k has {k_offsets.shape[0]} offsets, but must have cu_seqlens_q's {q_offsets.shape[0]}"
        )


def check_longest(name: str, longest: Any) -> int | None:
    if longest is None:
        return None
    if not is_integer(longest):
        raise TypeError(f"{name} must be an integer or None, got {type_name(longest)}")
    if longest < 0:
        raise ValueError(f"{name} must be at least 0, got {longest}")
    return int(longest)


def check_offset_tensor(name: str, offsets: Any, tokens: Operand, owner: str, batch: int | None = None) -> None:
    """`batch` is that of a page table."""
    check_tensor(name, offsets)
    if offsets.dtype != torch.int32:
        raise TypeError(f"{name} has dtype {offsets.dtype}, but must be torch.int32")
    most = min(_MOST_SEQUENCES, _MOST_STREAMS // max(tokens.shape[1], 1))
    if offsets.ndim != 1 or not 1 <= offsets.shape[0] <= most + 1:
        raise ValueError(
            f"{name} has shape {tuple(offsets.shape)}, but must be (batch + 1,), with a batch of at most {most}"
        )
    check_same_device(name, offsets.device, tokens.device, owner)
    if batch is not None and offsets.shape[0] != batch + 1:
        raise ValueError(f"{name} has {offsets.shape[0]} offsets, but must have {batch + 1} for page_table's batch")


def check_offset_values(name: str, offsets: list[int], owner: str, tokens: int) -> list[int]:
    """Returns the lengths."""
    for index, offset in enumerate(offsets):
        if not 0 <= offset <= tokens:
            raise ValueError(f"{name}[{index}] is {offset}, but must be from 0 to {owner}'s {tokens} tokens")
    for index, (start, end) in enumerate(itertools.pairwise(offsets)):
        if end < start:
            raise ValueError(f"{name} falls from {start} to {end} at sequence {index}, but must never fall")
    return [end - start for start, end in itertools.pairwise(offsets)]
