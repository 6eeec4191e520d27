"""The summary of a mask that has no bits: from its function (hopper/mask_summary.cuh), or from lists of blocks.

A byte describes a band of 64 queries against a group of 128 keys, with two bits for each half of those. Such a summary
has one more band and one more group, which stand for all beyond its shape.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._base.checks import check_device
from .._base.operation import Operation
from .._base.plan import PlanBuilder, Results
from .._base.rows import TILE_ROWS
from .._base.signature import changed
from .._base.sizes import ceil_div, round_up
from .._base.spec import Spec, Tensors, address_of
from .._hooks.bound import BoundHook, hook_fields
from .._hooks.cpp import Hook
from .._hooks.masks import PREFIX, bind_mask, write_mask
from .._hooks.tape import with_host_scalars_read
from .._jit.kernel import Launch
from .._jit.program import Program, make_program

GROUP_KEYS, BAND_ROWS = 128, 64
HALF_KEYS = GROUP_KEYS // 2
VISIBLE, HIDDEN, PARTIAL = 0b01, 0b10, 0b11  # a half has some visible keys, some hidden ones, or both
_MOST_CELLS = 2**31 - 1


class MaskBits(ctypes.Structure):
    """`bits` is (batch, head, row, group, 16 bytes), and `cells` is (batch, head, band, group) bytes."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("bits", "cells")),
        *((name, ctypes.c_int32) for name in ("batch", "heads", "rows", "groups")),
    )

    @classmethod
    def of(cls, bits: Spec | None, cells: Spec) -> "MaskBits":
        batch, heads, bands, groups = cells.shape
        return cls(address_of(bits), cells.address, batch, heads, bits.shape[2] if bits else bands * BAND_ROWS, groups)


def summary_shape(batch: int, heads: int, queries: int, keys: int) -> tuple[int, ...]:
    """It covers whole tiles, or the last of them would skip nothing."""
    shape = batch, heads, round_up(queries, TILE_ROWS) // BAND_ROWS + 1, ceil_div(keys, GROUP_KEYS) + 1
    if math.prod(shape) > _MOST_CELLS:
        raise ValueError(f"mask has shape {(batch, heads, queries, keys)}, which makes over 2^31 blocks of 64 x 128")
    return shape


@functools.lru_cache(maxsize=256)
def summary_program(hook: Hook) -> Program:
    params = type("SummaryParams", (ctypes.Structure,), {"_fields_": (("mask", MaskBits), *hook_fields(hook))})
    header, options = "hopper/mask_summary.cuh", {"mask_mod": "UserMaskMod"}
    return make_program(
        "the summary of a mask function", header, "summarize", params, options, threads=128, definitions=[hook.source]
    )


def plan_summary(
    function: BoundHook, shape: tuple[int, ...], builder: PlanBuilder, allocate: Callable[..., Spec]
) -> Spec:
    """The function is prepared, and the shape is the summary's."""
    cells, program = allocate(shape, torch.uint8), summary_program(write_mask(function))
    params: Any = program.params()
    params.mask = MaskBits.of(None, cells)
    function.fill(params, PREFIX)
    builder.launch(params, Launch(program, cells.numel()))
    return cells


class SummaryCall(NamedTuple):
    like: torch.Tensor  # on the device
    mask_mod: str  # its tape
    shape: tuple[int, ...]  # of the summary
    listed: tuple[torch.Tensor, ...] = ()


class Summarize(Operation[SummaryCall]):
    name, call_type, result_count = "summarize_mask", SummaryCall, 1

    def argument_name(self, call: SummaryCall, field: str) -> str:
        return "a tensor in mask"

    def tidied(self, call: SummaryCall) -> SummaryCall:
        text, tensors = with_host_scalars_read(call.mask_mod, call.listed)
        return call if len(tensors) == len(call.listed) else changed(call, mask_mod=text, listed=tensors)

    def check(self, call: Any) -> tuple[BoundHook, tuple[int, ...]]:
        check_device("device", call.like.device)
        return bind_mask(call.mask_mod, call.listed, call.like.device), call.shape

    def plan(self, problem: tuple[BoundHook, tuple[int, ...]], builder: PlanBuilder) -> tuple[Spec] | None:
        function, shape = problem
        return (plan_summary(function.prepared(), shape, builder, builder.new),) if math.prod(shape) else None

    def in_pytorch(self, problem: Any, call: SummaryCall, tensors: Tensors) -> Results:
        return (self.fake(call)[0].fill_(PARTIAL * 0b101),)  # the CPU skips no blocks

    def fake(self, call: SummaryCall) -> Results:
        return (call.like.new_empty(call.shape, dtype=torch.uint8),)


SUMMARIZE = Summarize()


def summarize_lists(
    lists: dict[int, torch.Tensor], block_size: tuple[int, int], shape: tuple[int, ...]
) -> torch.Tensor:
    """Each list is (batch, head, block of queries, entry), and gives its state to the blocks of keys that it names."""
    (query_size, key_size), first = block_size, next(iter(lists.values()))
    (_, _, bands, groups), key_blocks = summary_shape(*shape), ceil_div(shape[3], key_size)
    # The first column takes the unused entries. The last row and column lie beyond the shape.
    states = first.new_full((*first.shape[:2], first.shape[2] + 1, key_blocks + 2), HIDDEN, dtype=torch.uint8)
    for state, entries in lists.items():
        states.scatter_(3, entries.long().clamp(-1, key_blocks - 1) + 1, state)
    rows = (torch.arange(bands, device=first.device) // (query_size // BAND_ROWS)).clamp(max=first.shape[2])
    halves = (torch.arange(2 * groups, device=first.device) // (key_size // HALF_KEYS)).clamp(max=key_blocks) + 1
    return (states[..., halves[0::2]] + 4 * states[..., halves[1::2]])[:, :, rows]


def states_of(cells: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
    """For the CPU: of the halves that these (batch, head, query, key) lie in."""
    batch, head, query, key = indices
    places = zip((batch, head, query // BAND_ROWS, key // GROUP_KEYS), cells.shape, strict=True)
    return cells[tuple(at.clamp(max=size - 1) for at, size in places)] >> (key // HALF_KEYS % 2 * 2) & PARTIAL
