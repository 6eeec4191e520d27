"""What csrc/cutlass_kernels/quantize/ does to Q, K and V, in PyTorch. It gives the values that the 8 bits stand for."""

import einops
import torch

from ..._base.dtypes import FP8
from ..._base.spec import Tensors
from ..kernels.quantize import ROTATED_CHANNELS
from ..problem import Problem
from .blocks import blocks

_LARGEST_INT8, _LARGEST_E4M3, _SMALLEST_UNIT = 127.0, 448.0, 2.0**-120
_HEADROOM = 16.0
_SAMPLE_RUNS, _RUN_KEYS = 8, 16


def seen_keys(problem: Problem, tensors: Tensors, batches: slice, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """Whether some query sees them, as (batch, key, KV head, 1)."""
    (batch, queries, heads, _), (keys, kv_heads), bias = q.shape, k.shape[1:3], problem.scores.bias
    seen = q.new_zeros((batch, heads, keys), dtype=torch.bool)
    for rows in blocks(0, queries):
        for block, visible in problem.visibility.key_blocks(tensors, batches, rows, (heads, queries, keys)):
            visible = visible & (block.of(bias.values.bind(tensors)).float() != -torch.inf) if bias else visible
            seen[..., block.keys] |= visible.any(-2)
    return einops.rearrange(seen, "b (h g) s -> b s h 1 g", h=kv_heads).any(4)


def _sample(x: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    """Evenly spread over the keys that are seen."""
    size, counts = _SAMPLE_RUNS * _RUN_KEYS, seen.sum(1, keepdim=True)
    ranks = torch.arange(size, device=x.device)[:, None, None] * counts // size
    keys = (~seen).sort(dim=1, stable=True).indices.gather(1, ranks)
    return x.take_along_dim(keys, 1).float().where(counts > 0, 0)


def _mean(sample: torch.Tensor, dtype: torch.dtype, is_wanted: bool) -> torch.Tensor:
    runs = sample.unflatten(1, (_SAMPLE_RUNS, _RUN_KEYS))
    means = runs.mean(2).sort(dim=1).values
    mean, narrowest = means[:, 1:-1].mean(1, keepdim=True), (runs.amax(2) - runs.amin(2)).amin(1, keepdim=True)
    harmless = mean.clamp(2 * means[:, -1:].clamp(max=0), 2 * means[:, :1].clamp(min=0))
    return harmless.where((mean.abs() > narrowest / 5) & is_wanted, 0).to(dtype).float()


def _rotated(x: torch.Tensor) -> torch.Tensor:
    channels = torch.arange(ROTATED_CHANNELS, device=x.device)
    bits = channels[:, None] >> torch.arange(6, device=x.device) & 1
    flips = (bits[:, None] * bits).sum(2) + (bits[:, 3] * bits[:, 4] + bits[:, 2] * bits[:, 5])[:, None]
    panels = torch.nn.functional.pad(x.float(), (0, -x.shape[3] % ROTATED_CHANNELS)).unflatten(
        3, (-1, ROTATED_CHANNELS)
    )
    return (panels @ ((1 - 2 * (flips % 2)).float() * ROTATED_CHANNELS**-0.5)).flatten(3)


def _peak(x: torch.Tensor) -> torch.Tensor:
    return x.abs().amax((1, 3), keepdim=True)


def _through_int8(x: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    unit = peak / _LARGEST_INT8 + _SMALLEST_UNIT
    return (x / unit).round() * unit


def round_q_and_k(q: torch.Tensor, k: torch.Tensor, seen: torch.Tensor, block_keys: int, centres: bool) -> Tensors:
    """Both in float32, and what each row's unscaled scores lost with K's mean."""
    mean = _mean(_sample(k, seen), k.dtype, centres)
    shifts = (q * mean.repeat_interleave(q.shape[2] // k.shape[2], dim=2)).sum(-1).transpose(1, 2)
    q, k = _rotated(q), _rotated((k / 2 - mean / 2).to(k.dtype).where(seen, 0)) * 2
    k = torch.cat([_through_int8(block, _peak(block)) for block in k.split(block_keys, 1)], 1)
    return _through_int8(q, q.abs().amax(3, keepdim=True)), k, shifts


def round_v(v: torch.Tensor, seen: torch.Tensor, centres: bool) -> Tensors:
    """V less its mean in float32, and that mean."""
    sample = _sample(v, seen)
    mean = _mean(sample, v.dtype, centres)
    v = (v - mean).where(seen, 0)
    unit = (_HEADROOM * _peak(sample - mean)).maximum(_peak(v)) / _LARGEST_E4M3 + _SMALLEST_UNIT
    return (v / unit).clamp(-_LARGEST_E4M3, _LARGEST_E4M3).to(FP8).float() * unit, mean
