"""Which keys a query sees: by its position (hopper/mask.cuh), and by the user's mask (hopper/user_mask.cuh)."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._base.checks import check_flag, check_same_device, is_integer
from ..._base.plan import PlanBuilder
from ..._base.sizes import MAX_LENGTH
from ..._base.spec import Spec
from ..._operations.pack_mask import MaskBits, check_boolean_mask, plan_packing, unpack_block, without_repeats
from ..cpu.blocks import Block, blocks, indices
from ..inputs import Inputs
from .sequences import Sequences

FIELDS = (("mask", MaskBits), ("window_left", ctypes.c_int32), ("window_right", ctypes.c_int32))
RUN_TIME = ("causal", "windowed")  # switches that the decode and backward kernels lack: they always read the window
_UNBOUNDED = MAX_LENGTH


@dataclass(frozen=True)
class VisibilitySwitches:
    causal: bool = False
    windowed: bool = False  # which covers causal
    masked: bool = False


class Visibility(NamedTuple):
    window: tuple[int, int]  # the keys to the left and the right; causal and full attention are windows too
    mask: Spec | None = None  # its bits if it has cells, and otherwise the boolean (batch, heads, seq_q, seq_k) tensor
    mask_cells: Spec | None = None
    mask_extent: tuple[int, ...] = (1, 1)  # the queries and the keys that it covers; 1 is all

    @property
    def causal(self) -> bool:
        return self.window == (_UNBOUNDED, 0)

    @property
    def windowed(self) -> bool:
        return self.window[0] != _UNBOUNDED or self.window[1] not in (0, _UNBOUNDED)

    @property
    def differs_by_head(self) -> bool:
        return self.mask is not None and self.mask.shape[1] > 1

    @property
    def hides_everything(self) -> bool:
        """A ragged batch can have tokens, yet a mask of no size."""
        return self.mask is not None and self.mask.numel() == 0

    def most_keys_seen(self, keys: int) -> int:
        """By one query, about."""
        return min(keys, sum(self.window))

    def first_key(self, queries: int, keys: int) -> int:
        """That any query of a sequence sees."""
        return max(keys - queries - self.window[0], 0)

    def switches(self) -> dict[str, Any]:
        return {"causal": self.causal, "windowed": self.windowed, "masked": self.mask is not None}

    def prepared(self, builder: PlanBuilder) -> "Visibility":
        if self.mask is None:
            return self
        if self.mask_cells is None:
            bits, cells = plan_packing(self.mask, builder, builder.scratch)
        else:
            bits, cells = builder.contiguous(self.mask), builder.contiguous(self.mask_cells)
        return self._replace(mask=bits, mask_cells=cells)

    def fill(self, params: Any) -> None:
        params.window_left, params.window_right = self.window
        if self.mask and self.mask_cells:
            params.mask = MaskBits.of(self.mask, self.mask_cells)

    def check_values(self, lengths: dict[str, list[int]]) -> None:
        for (name, found), covered in zip(lengths.items(), self.mask_extent, strict=True):
            for index, length in enumerate(found):
                if 1 < covered < length:
                    raise ValueError(f"sequence {index} of {name} has {length} tokens, but mask covers only {covered}")

    def key_blocks(
        self, tensors: tuple[torch.Tensor, ...], batches: slice, rows: slice, queries: int, keys: int
    ) -> Iterator[tuple[Block, torch.Tensor]]:
        """For the CPU: the blocks that these rows visit, and which of their scores are visible."""
        (left, right), diagonal = self.window, indices(rows, 2) + keys - queries
        for part in blocks(max(int(diagonal[0]) - left, 0), min(int(diagonal[-1]) + right + 1, keys)):
            distance, block = indices(part, 3) - diagonal, Block(batches, rows, part)
            visible = (distance >= -left) & (distance <= right)
            if self.mask:
                mask = self.mask.bind(tensors)
                visible = visible & (unpack_block(mask, *block) if self.mask_cells else block.of(mask))
            yield block, visible


def check_window_type(window_size: Any) -> None:
    is_pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not (is_pair and is_integer(window_size[0]) and is_integer(window_size[1])):
        raise TypeError(f"window_size must be two integers, (left, right), got {window_size!r}")


def simplest_window(window_size: tuple[int, int], causal: bool, queries: int, keys: int) -> tuple[int, int]:
    """A bound that hides nothing is dropped, so that the simpler kernel runs."""
    left, right = window_size
    right = 0 if causal else int(right) if 0 <= right < queries - 1 else _UNBOUNDED
    return int(left) if 0 <= left < keys - 1 else _UNBOUNDED, right


def check_visibility(call: Any, inputs: Inputs, sequences: Sequences) -> Visibility:
    causal = check_flag("causal", call.causal)
    check_window_type(call.window_size)
    if min(call.window_size) < -1:
        raise ValueError(f"window_size is {tuple(call.window_size)}, but each bound must be at least 0, or -1 for none")
    lengths = (MAX_LENGTH + 1,) * 2 if sequences.listed else (inputs.queries, inputs.keys)
    window = simplest_window(call.window_size, causal, *lengths)
    if call.mask is None:
        return Visibility(window)
    if call.mask_cells is None:
        check_boolean_mask(call.mask)
    check_same_device("mask", call.mask.device, inputs.q.device)
    shape = call.mask.shape if call.mask_cells is None else call.mask_shape
    extent = _check_mask_shape(shape, inputs.heads, sequences)
    return Visibility(window, call.mask if call.mask_cells else without_repeats(call.mask), call.mask_cells, extent)


def _check_mask_shape(shape: tuple[int, ...], heads: int, sequences: Sequences) -> tuple[int, ...]:
    """Where lengths vary, its last two axes only have to cover the longest."""
    wanted = (sequences.count, heads, sequences.longest_queries, sequences.longest_keys)
    sizes = (1,) * (4 - len(shape)) + tuple(shape)
    for axis, (size, needed) in enumerate(zip(sizes, wanted, strict=True)):
        covers = sequences.listed and axis >= 2 and size >= (1 if needed is None else needed)
        if size not in (1, needed) and not covers:
            named = ", ".join("longest" if each is None else str(each) for each in wanted)
            raise ValueError(f"mask has shape {shape}, but must broadcast to (batch, heads, seq_q, seq_k) = ({named})")
    return sizes[2:]
