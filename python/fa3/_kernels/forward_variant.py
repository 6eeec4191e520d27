"""What is fixed when a forward kernel is compiled, and what it is passed when it runs."""

import ctypes
import dataclasses
import functools

import torch

from .._jit.program import Program, make_program
from .._jit.tensor_map import TensorMap
from .._jit.wgmma import define_wgmma
from .common import CPP_TYPES, DTYPE_NAMES, FP8, ceil_div, output_dtype
from .schedule import Schedule
from .tiles import Tiling, choose_tiling

GROUP_ROWS = 64
TILE_ROWS = 2 * GROUP_ROWS
WARP_ROWS = 16
_BOOKKEEPING_BYTES = 1024  # barriers and published tiles


class PerHead(ctypes.Structure):
    """Float32 data by (batch, head). A descale with null `data` is 1."""

    _fields_ = (("data", ctypes.c_void_p), ("batch_stride", ctypes.c_int64), ("head_stride", ctypes.c_int64))


class ForwardParams(ctypes.Structure):
    _fields_ = (
        ("q", TensorMap),
        ("k", TensorMap),
        ("v", TensorMap),
        ("out", TensorMap),
        ("lse", ctypes.c_void_p),
        ("q_descale", PerHead),
        ("k_descale", PerHead),
        ("v_descale", PerHead),
        ("v_means", PerHead),
        ("schedule", Schedule),
        ("score_scale", ctypes.c_float),
        ("out_scale", ctypes.c_float),
        ("queries", ctypes.c_int32),
        ("keys", ctypes.c_int32),
        ("heads", ctypes.c_uint32),
        ("heads_per_kv_head", ctypes.c_uint32),
        ("cluster_size", ctypes.c_int32),
    )


@dataclasses.dataclass(frozen=True, eq=False)  # made once by `choose_variant`, so identity is the quick way to compare
class ForwardVariant:
    dtype: torch.dtype
    out_dtype: torch.dtype
    head_dim: int
    causal: bool
    tiling: Tiling
    quantized: bool = False  # the inputs come from the quantiser
    fast_softmax: bool = False

    @property
    def title(self) -> str:
        kind = f"{DTYPE_NAMES[self.out_dtype]}-to-fp8" if self.quantized else DTYPE_NAMES[self.dtype]
        options = " causal" * self.causal + " fast-softmax" * self.fast_softmax
        return f"{kind}{options} attention for head dim {self.head_dim}"

    @property
    def value_columns(self) -> int:
        return self.head_dim + 8 * self.tiling.mma_sum

    @property
    def shared_bytes(self) -> int:
        tiling = self.tiling
        q_and_k = (TILE_ROWS + tiling.stages * tiling.block_keys) * self.head_dim
        v = tiling.stages * ceil_div(tiling.block_keys * self.value_columns, 1024) * 1024
        out = TILE_ROWS * tiling.staged_columns
        return (q_and_k + v) * self.dtype.itemsize + out * self.out_dtype.itemsize + _BOOKKEEPING_BYTES

    @functools.cached_property
    def program(self) -> Program:
        element = CPP_TYPES[self.dtype]
        widths = (*range(self.tiling.narrow_keys, self.tiling.block_keys, GROUP_ROWS), self.tiling.block_keys)
        shapes = {(width, False) for width in widths} | {(self.value_columns, self.dtype != FP8)}
        return make_program(
            self.title,
            "hopper/forward/kernel.cuh",
            "forward",
            ForwardParams,
            {
                "element": element,
                "output": CPP_TYPES[self.out_dtype],
                "head_dim": self.head_dim,
                "causal": self.causal,
                "quantized": self.quantized,
                "fast_softmax": self.fast_softmax,
                **dataclasses.asdict(self.tiling),
            },
            threads=384,
            shared_bytes=self.shared_bytes,
            definitions=[define_wgmma(element, *shape) for shape in sorted(shapes)],
        )


@functools.cache
def choose_variant(
    input_dtype: torch.dtype,
    head_dim: int,
    causal: bool = False,
    fp8: bool = False,
    fast_softmax: bool = False,
    short_rows: bool = False,
) -> ForwardVariant:
    dtype = FP8 if fp8 else input_dtype
    tiling = choose_tiling(dtype.itemsize, head_dim, short_rows, fast_softmax)
    fast_softmax = fast_softmax and tiling.emulated_eighths > 0
    out_dtype, quantized = output_dtype(input_dtype), dtype != input_dtype
    return ForwardVariant(dtype, out_dtype, head_dim, causal, tiling, quantized, fast_softmax)
