"""DeepSeek's cache row: 512 e4m3 channels, a float32 scale for each 128 of them, and 64 BF16 channels.

See csrc/cutlass_kernels/scaled_rows.cuh.
"""

from typing import Any

import torch

from .dtypes import FP8

LATENT, CHANNELS, ROW_BYTES = 512, 576, 656
SCALED_ROWS = torch.uint8  # the dtype that stands for them
_GROUP = 128
_ROTARY_OFFSET = ROW_BYTES - 2 * (CHANNELS - LATENT)


def has_scaled_rows(cache: Any) -> bool:
    return cache.dtype in (torch.uint8, FP8) and cache.shape[-1] == ROW_BYTES


def pack_rows(rows: torch.Tensor) -> torch.Tensor:
    """For the CPU, as is the function below. Rows of only the latent channels give the first bytes."""
    groups = rows[..., :LATENT].float().unflatten(-1, (-1, _GROUP))
    scales = (groups.abs().amax(-1) / torch.finfo(FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
    parts = (groups / scales[..., None]).to(FP8).flatten(-2), scales, rows[..., LATENT:].bfloat16().contiguous()
    return torch.cat([part.view(torch.uint8) for part in parts if part.shape[-1]], dim=-1)


def unpack_rows(rows: torch.Tensor) -> torch.Tensor:
    latent, scales, rotary = rows.view(torch.uint8).tensor_split((LATENT, _ROTARY_OFFSET), dim=-1)
    groups = latent.view(FP8).float().unflatten(-1, (-1, _GROUP)) * scales.view(torch.float32)[..., None]
    return torch.cat([groups.flatten(-2), rotary.view(torch.bfloat16).float()], dim=-1)
