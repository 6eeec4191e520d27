"""Checks the offsets of a ragged batch."""

import itertools
from typing import Any

import torch

from ._checks import check_same_device, check_tensor, is_integer, reads_values
from ._packed_mask import PackedMask, mask_shape

_MOST_SEQUENCES = 2**22
_MOST_STREAMS = 2**28


def check_offsets(
    q: torch.Tensor, k: torch.Tensor, offsets: tuple[Any, Any], longest: tuple[Any, Any], mask: Any
) -> None:
    """Reads their values only if they are on the CPU, or FA3_CHECK asks for it."""
    check_offset_pair(q, offsets)
    check_longest("max_seqlen_q", longest[0])
    check_longest("max_seqlen_k", longest[1])
    if not reads_values(q):
        return
    covered = mask_extent(mask)
    for side, tensor, tokens, most, mask_size in zip("qk", offsets, (len(q), len(k)), longest, covered, strict=True):
        values = tensor.tolist()
        check_offset_values(f"cu_seqlens_{side}", values, side, tokens)
        lengths = [end - start for start, end in itertools.pairwise(values)]
        check_lengths(f"cu_seqlens_{side}", lengths, mask_size, f"max_seqlen_{side}", most)


def check_offset_pair(q: torch.Tensor, offsets: tuple[Any, Any]) -> None:
    check_offset_tensor("cu_seqlens_q", offsets[0], q, "q")
    check_offset_tensor("cu_seqlens_k", offsets[1], q, "q")
    if offsets[1].shape != offsets[0].shape:
        raise ValueError(f"cu_seqlens_k has {len(offsets[1])} offsets, but must have cu_seqlens_q's {len(offsets[0])}")


def check_longest(name: str, longest: Any) -> None:
    if longest is not None and not is_integer(longest):
        raise TypeError(f"{name} must be an integer or None, got {type(longest).__name__}")
    if longest is not None and longest < 0:
        raise ValueError(f"{name} must be at least 0, got {longest}")


def mask_extent(mask: Any) -> tuple[int, ...]:
    """The queries and the keys that it covers; 1 is all."""
    return mask_shape(mask)[2:] if isinstance(mask, torch.Tensor | PackedMask) and len(mask.shape) <= 4 else (1, 1)


def check_offset_tensor(name: str, offsets: Any, tokens: torch.Tensor, owner: str, batch: int | None = None) -> None:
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
        raise ValueError(f"{name} has {len(offsets)} offsets, but must have {batch + 1} for page_table's batch")


def check_offset_values(name: str, offsets: list[int], owner: str, tokens: int) -> None:
    for index, offset in enumerate(offsets):
        if not 0 <= offset <= tokens:
            raise ValueError(f"{name}[{index}] is {offset}, but must be from 0 to {owner}'s {tokens} tokens")
    for index, (start, end) in enumerate(itertools.pairwise(offsets)):
        if end < start:
            raise ValueError(f"{name} falls from {start} to {end} at sequence {index}, but must never fall")


def check_lengths(name: str, lengths: list[int], mask_size: int, bound: str = "", longest: int | None = None) -> None:
    for index, length in enumerate(lengths):
        found = f"sequence {index} of {name} has {length} tokens"
        if longest is not None and length > longest:
            raise ValueError(f"{found}, but {bound} is {longest}")
        if 1 < mask_size < length:
            raise ValueError(f"{found}, but mask covers only {mask_size}")
