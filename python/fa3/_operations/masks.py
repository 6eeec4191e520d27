"""The forms that a mask may take, and the `PackedMask` that each becomes."""

from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from .._base.checks import check_device, check_dtype, check_tensor, is_integer
from .._base.sizes import MAX_LENGTH, ceil_div
from .._hooks.masks import MaskMod, record_mask
from .mask_summary import BAND_ROWS, PARTIAL, SUMMARIZE, VISIBLE, SummaryCall, summarize_lists, summary_shape
from .pack_mask import PACK, PackCall

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class PackedMask:
    """What `pack_mask` and `pack_blocks` return, and `forward` takes as `mask`. It has a `shape` and a `device`."""

    __slots__ = ("_bits", "_cells", "_function", "device", "shape")
    _bits: torch.Tensor | None
    _cells: torch.Tensor
    _function: MaskMod | None  # which stands in for the bits

    def __init__(self, mask: torch.Tensor) -> None:
        check_tensor("mask", mask)
        self.shape, self.device, self._function = mask.shape, mask.device, None
        # A tracer's strides need not be those that the graph will see, so the sizes must say what is repeated.
        distinct = mask[tuple([slice(1 if stride == 0 else None) for stride in mask.stride()])]
        self._bits, self._cells = PACK.execute(PackCall(distinct))

    def __repr__(self) -> str:
        return f"PackedMask(shape={tuple(self.shape)}, device='{self.device}')"


class _Summarized(PackedMask):
    __slots__ = ()

    def __init__(self, cells: torch.Tensor, function: MaskMod, shape: tuple[int, ...]) -> None:
        self._bits, self._cells, self._function = None, cells, function
        self.shape, self.device = torch.Size(shape), cells.device


Mask: TypeAlias = "torch.Tensor | PackedMask | BlockMask | MaskMod"


def is_block_mask(mask: Any) -> bool:
    """Whether it is FlexAttention's, whose module is too slow to import for the question."""
    return hasattr(mask, "kv_num_blocks")


def pack_mask(
    mask: Mask, *, shape: tuple[int, int, int, int] | None = None, device: torch.device | str | None = None
) -> PackedMask:
    """Notes which of a mask's blocks can be skipped, and packs a boolean tensor into bits.

    `forward` does this on every call that is given another kind of mask. Do it yourself when one serves several calls.

    Args:
        mask: a boolean tensor that broadcasts to `(batch, heads, seq_q, seq_k)`, True where a key is visible; a
            function `mask(batch, head, q_index, kv_index)` that says so; or FlexAttention's `BlockMask`.
        shape: for a function, `(batch, heads, seq_q, seq_k)`. Give 1 for a batch or a head that it ignores.
        device: for a function. By default, the current GPU.

    Returns:
        A `PackedMask`, which the attention functions take as their `mask`.

    Example:
        >>> q, k, v = torch.randn(3, 1, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> document = torch.arange(256, device="cuda") // 100
        >>> out = fa3.forward(q, k, v, mask=fa3.pack_mask(document[:, None] == document))
    """
    if callable(mask):
        sizes, like = _check_sizes("shape", shape, 4), torch.empty(0, device="cuda" if device is None else device)
        text, listed = record_mask(mask, like, ())
        return _Summarized(SUMMARIZE.execute(SummaryCall(like, text, summary_shape(*sizes), listed))[0], mask, sizes)
    if shape is not None or device is not None:
        raise TypeError("shape and device are only for a mask that is a function")
    if isinstance(mask, PackedMask):
        return mask
    return _pack_block_mask(mask) if is_block_mask(mask) else PackedMask(mask)  # type: ignore[arg-type]


def pack_blocks(
    indices: torch.Tensor, lengths: tuple[int, int], *, block_size: tuple[int, int] = (128, 128)
) -> PackedMask:
    """Makes a mask from the blocks of keys that each block of queries sees. The host does not wait for them.

    Args:
        indices: int32 or int64 `(batch, heads, query blocks, entries)`, in any order. The batch and the heads may be 1.
            A negative entry is unused, and one past the last block names the last.
        lengths: `(seq_q, seq_k)`.
        block_size: the queries and the keys of a block, each a multiple of 64.

    Returns:
        A `PackedMask`, which the attention functions take as their `mask`.

    Example:
        >>> q, k, v = torch.randn(3, 1, 1024, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> best = torch.randn(1, 4, 8, 8, device="cuda").topk(2).indices
        >>> out = fa3.forward(q, k, v, mask=fa3.pack_blocks(best, (1024, 1024)))
    """
    check_tensor("indices", indices)
    check_dtype("indices", indices.dtype, (torch.int32, torch.int64))
    check_device("indices", indices.device)
    return _pack_lists("indices", {VISIBLE: indices}, _sees_all, _check_sizes("lengths", lengths, 2), block_size)


def _sees_all(*_: Any) -> bool:
    return True


def _pack_block_mask(mask: Any) -> PackedMask:
    def listed(counts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        return indices.where(used, -1)[(None,) * (4 - indices.ndim)]

    lists = {PARTIAL: listed(mask.kv_num_blocks, mask.kv_indices)}
    if mask.full_kv_num_blocks is not None:
        lists[VISIBLE] = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    return _pack_lists("mask", lists, mask.mask_mod, mask.seq_lengths, mask.BLOCK_SIZE)


def _pack_lists(
    name: str, lists: dict[int, torch.Tensor], function: MaskMod, lengths: tuple[int, ...], block_size: Any
) -> PackedMask:
    (query_size, key_size), found = _check_sizes("block_size", block_size, 2), next(iter(lists.values())).shape
    if not (query_size and key_size) or query_size % BAND_ROWS or key_size % BAND_ROWS:
        raise ValueError(f"{name} has a block_size of {block_size}, but each must be a positive multiple of 64")
    if len(found) != 4 or found[2] != ceil_div(lengths[0], query_size):
        wanted = f"(batch, heads, {ceil_div(lengths[0], query_size)}, entries)"
        raise ValueError(f"{name} has lists of shape {tuple(found)}, but {lengths[0]} queries need {wanted}")
    shape = (*found[:2], *lengths)
    return _Summarized(summarize_lists(lists, (query_size, key_size), shape), function, shape)


def _check_sizes(name: str, sizes: Any, count: int) -> tuple[int, ...]:
    if not (isinstance(sizes, (tuple, list)) and len(sizes) == count and all(is_integer(size) for size in sizes)):
        raise TypeError(f"{name} must be {count} integers, got {sizes!r}")
    if not all(0 <= size <= MAX_LENGTH for size in sizes):
        raise ValueError(f"{name} is {tuple(sizes)}, but each must be from 0 to 2^30")
    return tuple([int(size) for size in sizes])
