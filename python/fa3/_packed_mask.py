"""A boolean mask as bits, with a summary of which blocks are empty or full."""

from typing import Any

import einops
import torch

from ._checks import MAX_LENGTH, check_device, check_tensor
from ._kernels.common import ceil_div
from ._kernels.pack_mask import BAND_ROWS, GROUP_KEYS, run_pack_mask

# The order in which four lanes hold a row of scores; see csrc/cutlass_kernels/pack_mask.cuh.
_PLAIN = "batch head row (group byte run lane pair)"
_STORED = "batch head row group (lane byte) (run pair)"
_GROUP = {"byte": 4, "run": 4, "lane": 4, "pair": 2}


class PackedMask:
    """What `pack_mask` returns and `forward` takes as `mask`. `shape` and `device` are those of the boolean mask."""

    __slots__ = ("_bits", "_cells", "device", "shape")
    _bits: torch.Tensor
    _cells: torch.Tensor

    def __init__(self, mask: torch.Tensor) -> None:
        self.shape, self.device = mask.shape, mask.device
        mask = _without_repeats(mask[(None,) * (4 - mask.ndim)])
        self._bits, self._cells = (_pack_operator if torch.compiler.is_compiling() else _pack)(mask)

    def __repr__(self) -> str:
        return f"PackedMask(shape={tuple(self.shape)}, device='{self.device}')"


def pack_mask(mask: torch.Tensor) -> PackedMask:
    """Packs a boolean mask that broadcasts to `(batch, heads, seq_q, seq_k)` and is True where a key is visible.

    `forward` does this on every call that is given a boolean mask. Do it yourself when one mask serves several calls.
    """
    check_boolean_mask(mask)
    return PackedMask(mask)


def restore_mask(bits: torch.Tensor, cells: torch.Tensor, shape: list[int]) -> PackedMask:
    mask = object.__new__(PackedMask)
    mask._bits, mask._cells, mask.shape, mask.device = bits, cells, torch.Size(shape), bits.device
    return mask


def _empty_packed(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    batch, heads, rows, keys = mask.shape
    groups = ceil_div(keys, GROUP_KEYS)
    bits = mask.new_empty((batch, heads, rows, groups, GROUP_KEYS // 8), dtype=torch.uint8)
    return bits, mask.new_empty((batch, heads, ceil_div(rows, BAND_ROWS), groups), dtype=torch.uint8)


def _pack(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    bits, cells = _empty_packed(mask)
    if mask.numel() and mask.is_cuda:
        run_pack_mask(mask, bits, cells)
    elif mask.numel():
        _pack_on_cpu(mask, bits)
        cells.zero_()  # the CPU skips no blocks, so it needs no summary
    return bits, cells


_pack_operator = torch.library.custom_op("fa3::pack_mask", _pack, mutates_args=())
_pack_operator.register_fake(_empty_packed)


def check_boolean_mask(mask: Any) -> None:
    check_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask has dtype {mask.dtype}, but must be torch.bool; add a bias with score_mod")
    if mask.ndim > 4 or any(size > MAX_LENGTH for size in mask.shape):
        raise ValueError(f"mask has shape {tuple(mask.shape)}, but must broadcast to (batch, heads, seq_q, seq_k)")
    check_device("mask", mask.device)


def mask_shape(mask: torch.Tensor | PackedMask) -> tuple[int, ...]:
    return (1,) * (4 - len(mask.shape)) + tuple(mask.shape)


def _without_repeats(mask: torch.Tensor) -> torch.Tensor:
    """Undoes `expand`. A single key becomes a whole group, which then stands for every group."""
    mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
    return mask.expand(-1, -1, -1, GROUP_KEYS) if mask.shape[3] == 1 else mask


def _bit_values() -> torch.Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device="cpu")


def _pack_on_cpu(mask: torch.Tensor, bits: torch.Tensor) -> None:
    for rows, packed in zip(mask.split(512, dim=2), bits.split(512, dim=2), strict=True):
        padded = torch.nn.functional.pad(rows, (0, -mask.shape[3] % GROUP_KEYS))
        flags = einops.rearrange(padded, f"{_PLAIN} -> {_STORED}", **_GROUP)
        packed.copy_((flags * _bit_values()).sum(-1, dtype=torch.uint8))


def unpack_block(mask: PackedMask, batches: slice, rows: slice, keys: slice) -> torch.Tensor:
    """A part of a CPU mask, which broadcasts as the whole does. `keys` starts with a group."""
    bits = mask._bits
    groups = torch.arange(keys.start // GROUP_KEYS, ceil_div(keys.stop, GROUP_KEYS), device="cpu")
    bits = bits[batches if bits.shape[0] > 1 else slice(1), :, rows if bits.shape[2] > 1 else slice(1)]
    flags = bits[:, :, :, groups.clamp(max=bits.shape[3] - 1), :, None] & _bit_values() != 0
    return einops.rearrange(flags, f"{_STORED} -> {_PLAIN}", **_GROUP)[..., : keys.stop - keys.start]
