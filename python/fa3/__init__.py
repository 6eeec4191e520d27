"""Attention kernels for NVIDIA Hopper GPUs. Importing the package does not touch CUDA."""

from . import compat, distributed, integrations, sampling
from ._attention.api import forward, forward_paged, forward_sparse, forward_varlen
from ._operations.append import append_kv
from ._operations.masks import PackedMask, pack_blocks, pack_mask
from ._operations.merge import merge_states
from ._operations.segment_gemm import segment_gemm
from ._operations.transpose import TransposedV, transpose_v
from ._tools import flops as _flops  # noqa: F401 (it registers the formulas)
from ._tools.precompile import precompile

__all__ = [
    "PackedMask",
    "TransposedV",
    "append_kv",
    "compat",
    "distributed",
    "forward",
    "forward_paged",
    "forward_sparse",
    "forward_varlen",
    "integrations",
    "merge_states",
    "pack_blocks",
    "pack_mask",
    "precompile",
    "sampling",
    "segment_gemm",
    "transpose_v",
]
__version__ = "0.1.0"
