"""Attention kernels for NVIDIA Hopper GPUs. Importing the package does not touch CUDA."""

from . import compat, distributed, integrations, sampling
from ._forward import forward, forward_varlen
from ._merge import merge_states
from ._packed_mask import PackedMask, pack_mask
from ._precompile import precompile
from ._segment_gemm import segment_gemm
from ._serving import append_kv, forward_paged
from ._transposed_v import TransposedV, transpose_v

__all__ = [
    "PackedMask",
    "TransposedV",
    "append_kv",
    "compat",
    "distributed",
    "forward",
    "forward_paged",
    "forward_varlen",
    "integrations",
    "merge_states",
    "pack_mask",
    "precompile",
    "sampling",
    "segment_gemm",
    "transpose_v",
]
__version__ = "0.1.0"
