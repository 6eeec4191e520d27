"""Attention kernels for NVIDIA Hopper GPUs. Importing the package does not touch CUDA."""

from ._forward import forward
from ._precompile import precompile
from ._transposed_v import TransposedV, transpose_v

__all__ = ["TransposedV", "forward", "precompile", "transpose_v"]
__version__ = "0.1.0"
