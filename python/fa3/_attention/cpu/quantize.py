"""What csrc/cutlass_kernels/quantize.cuh does to Q, K and V, in PyTorch: it returns the values that FP8 stands for."""

from typing import Any

import einops
import torch

from ..._base.dtypes import FP8
from ..._base.rows import TILE_ROWS
from ..kernels.quantize import rotated_dim

_LARGEST = 448.0
_HEADROOM = 16.0
_SAMPLE_RUNS, _RUN_TOKENS = 8, 16


def _floats(values: list[Any]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _signs(head_dim: int) -> torch.Tensor:
    mixed = [(channel + 1) * 0x9E3779B1 % 2**32 for channel in range(head_dim)]
    return _floats([-1 if (m ^ m >> 15) * 0x2C1B3C6D % 2**32 >> 31 else 1 for m in mixed])


def _rotation(head_dim: int, device: torch.device) -> torch.Tensor:
    matrix = _floats([[1]])
    while len(matrix) < head_dim:
        matrix = torch.kron(_floats([[1, 1], [1, -1]]), matrix)
    return (_signs(head_dim)[:, None] * matrix * head_dim**-0.5).to(device)


def _peak(x: torch.Tensor) -> torch.Tensor:
    return x.abs().amax((1, 3), keepdim=True)


def _round(x: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    descale = (peak / _LARGEST).clamp(min=1e-18)
    return (x / descale).clamp(-_LARGEST, _LARGEST).to(FP8).float() * descale


def _centre(x: torch.Tensor, enabled: bool = True) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The tensor less its sampled mean, that mean, and the range that the sample suggests."""
    size = _SAMPLE_RUNS * _RUN_TOKENS
    sample = x[:, torch.arange(size, device=x.device) * x.shape[1] // size].float()
    runs = einops.rearrange(sample, "b (run token) h d -> b run token h d", run=_SAMPLE_RUNS)
    mean = runs.mean(2).sort(dim=1).values[:, 1:-1].mean(1, keepdim=True)
    narrowest = (runs.amax(2) - runs.amin(2)).amin(1, keepdim=True)
    mean = torch.where((mean.abs() <= narrowest / 5) | (not enabled), 0, mean).to(x.dtype).float()
    return x - mean, mean, _HEADROOM * _peak(sample - mean)


def _round_queries(q: torch.Tensor, rotation: torch.Tensor, packing: int) -> torch.Tensor:
    """Each tile of the attention kernel has a scale of its own."""
    rows = einops.rearrange(q.float(), "b s (stream packed) d -> b (s packed) stream d", packed=packing)
    tiles = [_round(tile @ rotation, _peak(tile) * rotation.shape[1] ** 0.5) for tile in rows.split(TILE_ROWS, dim=1)]
    return einops.rearrange(torch.cat(tiles, dim=1), "b (s packed) stream d -> b s (stream packed) d", packed=packing)


def round_through_fp8(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, packing: int, centres_keys: bool, centres_values: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Float32 Q, K and V to attend over, and what each row's unscaled scores lost with K's mean."""
    rotation = _rotation(rotated_dim(q.shape[3], v.shape[3]), q.device)[: q.shape[3]]
    (k, k_mean, k_range), (v, v_mean, v_range) = _centre(k, centres_keys), _centre(v, centres_values)
    shifts = (q * k_mean.repeat_interleave(q.shape[2] // k.shape[2], dim=2)).sum(-1).transpose(1, 2)
    k = (k / 2).to(q.dtype).float() @ rotation * 2
    k, v = _round(k, k_range.maximum(_peak(k))), _round(v, v_range.maximum(_peak(v)))
    return _round_queries(q, rotation, packing), k, v + v_mean, shifts
