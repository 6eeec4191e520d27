"""Launches csrc/cutlass_kernels/pack_mask.cuh."""

import ctypes
import functools

import torch

from .._jit.launch import Launch
from .._jit.program import Program, make_program
from .common import cache_per_thread
from .rows import Rows

GROUP_KEYS = 128
BAND_ROWS = 64


class MaskBits(ctypes.Structure):
    """`bits` is (batch, head, row, group, 16 bytes), and `cells` is (batch, head, band, group) bytes."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("bits", "cells")),
        *((name, ctypes.c_int32) for name in ("batch", "heads", "rows", "groups")),
    )

    @classmethod
    def of(cls, bits: torch.Tensor, cells: torch.Tensor) -> "MaskBits":
        return cls(bits.data_ptr(), cells.data_ptr(), *bits.shape[:4])


class PackParams(ctypes.Structure):
    _fields_ = (("source", Rows), ("key_stride", ctypes.c_int64), ("mask", MaskBits), ("keys", ctypes.c_int32))


@functools.cache
def pack_mask_program() -> Program:
    header = "csrc/cutlass_kernels/pack_mask.cuh"
    return make_program("the mask packer", header, "pack_mask", PackParams, {}, threads=4 * BAND_ROWS)


@cache_per_thread
def _plan(device: int, cells: int) -> Launch:
    return Launch(pack_mask_program(), device, cells)


def run_pack_mask(mask: torch.Tensor, bits: torch.Tensor, cells: torch.Tensor) -> None:
    launch = _plan(mask.get_device(), cells.numel())
    params = launch.params
    params.source, params.key_stride, params.keys = Rows.of(mask.transpose(1, 2)), mask.stride(3), mask.shape[3]
    params.mask = MaskBits.of(bits, cells)
    launch()
