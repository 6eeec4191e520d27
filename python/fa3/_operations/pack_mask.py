"""A boolean mask as bits, with a summary of its cells. The kernel is csrc/cutlass_kernels/pack_mask.cuh."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import einops
import torch

from .._base.checks import check_device, check_tensor
from .._base.operation import Operation
from .._base.plan import PlanBuilder, Results
from .._base.rows import Rows
from .._base.sizes import MAX_LENGTH, ceil_div
from .._base.spec import Spec, Tensors
from .._jit.kernel import Launch
from .._jit.program import Program, make_program
from .mask_summary import BAND_ROWS, GROUP_KEYS, MaskBits

# The order in which four lanes hold a row of scores.
_PLAIN = "batch head row (group byte run lane pair)"
_STORED = "batch head row group (lane byte) (run pair)"
_GROUP = {"byte": 4, "run": 4, "lane": 4, "pair": 2}


class PackParams(ctypes.Structure):
    _fields_ = (("source", Rows), ("key_stride", ctypes.c_int64), ("mask", MaskBits), ("keys", ctypes.c_int32))


@functools.cache
def pack_mask_program() -> Program:
    header = "csrc/cutlass_kernels/pack_mask.cuh"
    return make_program("the mask packer", header, "pack_mask", PackParams, {}, threads=4 * BAND_ROWS)


def check_boolean_mask(mask: Any) -> None:
    check_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask has dtype {mask.dtype}, but must be torch.bool; pass an additive mask as bias")
    if mask.ndim > 4 or any(size > MAX_LENGTH for size in mask.shape):
        raise ValueError(f"mask has shape {tuple(mask.shape)}, but must broadcast to (batch, heads, seq_q, seq_k)")
    check_device("mask", mask.device)


def _packed_shapes(shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    batch, heads, rows, keys = (1,) * (4 - len(shape)) + tuple(shape)
    groups = ceil_div(keys, GROUP_KEYS)
    return (batch, heads, rows, groups, GROUP_KEYS // 8), (batch, heads, ceil_div(rows, BAND_ROWS), groups)


def _with_whole_group(mask: Spec) -> Spec:
    """A single key becomes a whole group, which then stands for every group."""
    return mask.viewed((*mask.shape[:3], GROUP_KEYS), (*mask.strides[:3], 0)) if mask.shape[3] == 1 else mask


def plan_packing(mask: Spec, builder: PlanBuilder, allocate: Callable[..., Spec]) -> tuple[Spec, Spec]:
    """Takes a mask with four axes, and returns its bits and its cells."""
    mask = _with_whole_group(mask)
    bits, cells = (allocate(shape, torch.uint8) for shape in _packed_shapes(mask.shape))
    params = PackParams(Rows.of(mask.transpose(1, 2)), mask.strides[3], MaskBits.of(bits, cells), mask.shape[3])
    builder.launch(params, Launch(pack_mask_program(), cells.numel()))
    return bits, cells


class PackCall(NamedTuple):
    mask: torch.Tensor


class Pack(Operation[PackCall]):
    name, call_type, result_count = "pack_mask", PackCall, 2

    def check(self, call: Any) -> Spec:
        check_boolean_mask(call.mask)
        return call.mask.with_axes(4)

    def plan(self, problem: Spec, builder: PlanBuilder) -> tuple[Spec, Spec] | None:
        return plan_packing(problem, builder, builder.new) if problem.numel() else None

    def in_pytorch(self, problem: Spec, call: PackCall, tensors: Tensors) -> Results:
        mask, (bits, cells) = _with_whole_group(problem).bind(tensors), self.fake(call)
        if mask.numel():
            for rows, packed in zip(mask.split(512, dim=2), bits.split(512, dim=2), strict=True):
                padded = torch.nn.functional.pad(rows, (0, -mask.shape[3] % GROUP_KEYS))
                flags = einops.rearrange(padded, f"{_PLAIN} -> {_STORED}", **_GROUP)
                packed.copy_((flags * _bit_values()).sum(-1, dtype=torch.uint8))
        return bits, cells.zero_()  # the CPU skips no blocks, so it needs no summary

    def fake(self, call: PackCall) -> Results:
        return tuple([call.mask.new_empty(shape, dtype=torch.uint8) for shape in _packed_shapes(call.mask.shape)])


PACK = Pack()


def _bit_values() -> torch.Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device="cpu")


def unpack_block(bits: torch.Tensor, batches: slice, rows: slice, keys: slice) -> torch.Tensor:
    """A part of a CPU mask, which broadcasts as the whole does."""
    groups = torch.arange(keys.start // GROUP_KEYS, ceil_div(keys.stop, GROUP_KEYS), device="cpu")
    bits = bits[batches if bits.shape[0] > 1 else slice(1), :, rows if bits.shape[2] > 1 else slice(1)]
    flags = bits[:, :, :, groups.clamp(max=bits.shape[3] - 1), :, None] & _bit_values() != 0
    plain = einops.rearrange(flags, f"{_STORED} -> {_PLAIN}", **_GROUP)
    return plain.narrow(3, keys.start % GROUP_KEYS, keys.stop - keys.start)
