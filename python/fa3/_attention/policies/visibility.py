"""Which keys a query sees: by its position (hopper/mask.cuh), and by the user's mask (hopper/user_mask.cuh)."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._base.checks import check_dtype, check_flag, check_same_device, is_integer
from ..._base.plan import PlanBuilder
from ..._base.sizes import MAX_LENGTH
from ..._base.spec import Spec, address_of
from ..._hooks.bound import BoundHook
from ..._hooks.cpp import Hook
from ..._hooks.masks import PREFIX, bind_mask, reads, write_mask
from ..._operations.mask_summary import PARTIAL, VISIBLE, MaskBits, plan_summary, states_of, summary_shape
from ..._operations.pack_mask import check_boolean_mask, plan_packing, unpack_block
from ..cpu.blocks import BLOCK, Block, blocks, indices
from ..inputs import Inputs
from .sequences import Sequences, check_lengths_covered

FIELDS = (
    ("mask", MaskBits),
    *((name, ctypes.c_int32) for name in ("window_left", "window_right")),
    ("causal_requests", ctypes.c_void_p),
)
RUN_TIME = ("causal", "windowed")  # switches that the decode and backward kernels lack: they always read the window
_UNBOUNDED = MAX_LENGTH


@dataclass(frozen=True)
class VisibilitySwitches:
    causal: bool = False
    windowed: bool = False  # which covers causal
    causal_by_request: bool = False
    masked: bool = False
    mask_mod: Hook | None = None


class Visibility(NamedTuple):
    window: tuple[int, int]  # the keys to the left and the right; causal and full attention are windows too
    mask: Spec | None = None  # its bits if it has cells, and otherwise the boolean (batch, heads, seq_q, seq_k) tensor
    mask_cells: Spec | None = None
    mask_extent: tuple[int, ...] = (1, 1)  # the queries and the keys that it covers; 1 is all
    function: BoundHook | None = None  # in place of `mask`
    cells_shape: tuple[int, ...] = ()  # of the function's summary, if that is still to be made
    causal_requests: Spec | None = None  # those whose window ends at their own key

    @property
    def masked(self) -> bool:
        return self.mask is not None or self.function is not None

    @property
    def causal(self) -> bool:
        return self.window == (_UNBOUNDED, 0)

    @property
    def windowed(self) -> bool:
        is_bounded = self.window[0] != _UNBOUNDED or self.window[1] not in (0, _UNBOUNDED)
        return is_bounded or self.causal_requests is not None

    @property
    def differs_by_head(self) -> bool:
        known = self.mask or self.mask_cells
        return self.masked and (known.shape if known else self.cells_shape)[1] > 1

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
        mask_mod = self.function and write_mask(self.function)
        by_position = {
            "causal": self.causal,
            "windowed": self.windowed,
            "causal_by_request": bool(self.causal_requests),
        }
        return by_position | {"masked": self.masked, "mask_mod": mask_mod}

    def prepared(self, builder: PlanBuilder) -> "Visibility":
        requests = self.causal_requests and builder.contiguous(self.causal_requests, torch.int32)
        return self._replace(causal_requests=requests)._with_packed_mask(builder)

    def _with_packed_mask(self, builder: PlanBuilder) -> "Visibility":
        if self.function:
            function, given = self.function.prepared(), self.mask_cells and builder.contiguous(self.mask_cells)
            cells = given or plan_summary(function, self.cells_shape, builder, builder.scratch)
            return self._replace(function=function, mask_cells=cells)
        if self.mask is None:
            return self
        if self.mask_cells is None:
            bits, cells = plan_packing(self.mask, builder, builder.scratch)
        else:
            bits, cells = builder.contiguous(self.mask), builder.contiguous(self.mask_cells)
        return self._replace(mask=bits, mask_cells=cells)

    def fill(self, params: Any) -> None:
        params.window_left, params.window_right = self.window
        params.causal_requests = address_of(self.causal_requests)
        if self.mask_cells:
            params.mask = MaskBits.of(self.mask, self.mask_cells)
        if self.function:
            self.function.fill(params, PREFIX)

    def check_values(self, lengths: dict[str, list[int]]) -> None:
        check_lengths_covered("mask", self.mask_extent, lengths, not (self.function and self.mask_cells))

    def key_blocks(
        self,
        tensors: tuple[torch.Tensor, ...],
        batches: slice,
        rows: slice,
        sizes: tuple[int, int, int],
        block_keys: int = BLOCK,
        from_last: bool = False,
    ) -> Iterator[tuple[Block, torch.Tensor]]:
        """For the CPU: the blocks that these rows visit, and which of their scores are visible.

        `sizes` are the heads, the queries and the keys.
        """
        heads, queries, keys = sizes
        (left, right), diagonal = self.window, indices(rows, 2) + keys - queries
        if self.causal_requests and self.causal_requests.bind(tensors)[batches.start]:
            right = 0
        parts = blocks(max(int(diagonal[0]) - left, 0), min(int(diagonal[-1]) + right + 1, keys), block_keys)
        for part in reversed(parts) if from_last else parts:
            distance, block = indices(part, 3) - diagonal, Block(batches, rows, part)
            visible = (distance >= -left) & (distance <= right)
            if self.mask:
                mask = self.mask.bind(tensors)
                visible = visible & (unpack_block(mask, *block) if self.mask_cells else block.of(mask))
            if self.function:
                visible = visible & self._ask(self.function, tensors, block.indices(heads))
            yield block, visible

    def _ask(self, function: BoundHook, tensors: tuple[torch.Tensor, ...], places: list[torch.Tensor]) -> torch.Tensor:
        visible = function.evaluate(tensors, torch.zeros((), device="cpu"), *places) != 0
        if self.mask_cells is None:
            return visible
        states = states_of(self.mask_cells.bind(tensors), places)
        return (states == VISIBLE) | ((states == PARTIAL) & visible)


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
    visibility, requests = _check_for_all(call, inputs, sequences), call.causal_requests
    if requests is None:
        return visibility
    check_same_device("causal", requests.device, inputs.q.device)
    check_dtype("causal", requests.dtype, (torch.bool, torch.int32))
    if requests.shape != (sequences.count,):
        raise ValueError(f"causal has shape {tuple(requests.shape)}, but must be (batch,) = ({sequences.count},)")
    return visibility if visibility.window[1] == 0 else visibility._replace(causal_requests=requests)


def _check_for_all(call: Any, inputs: Inputs, sequences: Sequences) -> Visibility:
    causal = check_flag("causal", call.causal)
    check_window_type(call.window_size)
    if min(call.window_size) < -1:
        raise ValueError(f"window_size is {tuple(call.window_size)}, but each bound must be at least 0, or -1 for none")
    lengths = (MAX_LENGTH + 1,) * 2 if sequences.listed else (inputs.queries, inputs.keys)
    window = simplest_window(call.window_size, causal, *lengths)
    if call.mask_mod is not None:
        return _check_function(call, inputs, sequences, window)
    if call.mask is None:
        return Visibility(window)
    if call.mask_cells is None:
        check_boolean_mask(call.mask)
    check_same_device("mask", call.mask.device, inputs.q.device)
    shape = call.mask.shape if call.mask_cells is None else call.mask_shape
    extent = sequences.check_covered("mask", shape, inputs.heads)[2:]
    mask = call.mask if call.mask_cells else call.mask.without_repeats().with_axes(4)
    return Visibility(window, mask, call.mask_cells, extent)


def _check_function(call: Any, inputs: Inputs, sequences: Sequences, window: tuple[int, int]) -> Visibility:
    function = bind_mask(call.mask_mod, call.listed, inputs.q.device)
    if call.mask_cells is not None:
        check_same_device("mask", call.mask_cells.device, inputs.q.device)
        extent = sequences.check_covered("mask", call.mask_shape, inputs.heads, broadcasts_tokens=False)[2:]
        return Visibility(window, None, call.mask_cells, extent, function)
    # Where the lengths have no close bound, nothing is summarised and the function is asked about every key.
    queries, keys = sequences.longest_queries, sequences.longest_keys
    if sequences.paged or queries is None or keys is None:
        return Visibility(window, function=function, cells_shape=summary_shape(1, 1, 0, 0))
    batch, heads = sequences.count if reads(function, "batch") else 1, inputs.heads if reads(function, "head") else 1
    shape = summary_shape(batch, heads, min(queries, inputs.queries), min(keys, inputs.keys))
    return Visibility(window, function=function, cells_shape=shape)
