"""Rotary position embedding of the queries and the new keys."""

from typing import Any

import torch

from .._checks import check_same_device, check_tensor
from ._arguments import checks_values


def check_tables(cos: Any, sin: Any, q: torch.Tensor) -> None:
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_tensor(name, table)
        check_same_device(name, table.device, q.device)
        if not table.dtype.is_floating_point:
            raise TypeError(f"{name} has dtype {table.dtype}, but must have a floating-point one")
        if table.ndim != 2 or table.shape != cos.shape or len(table) == 0 or 2 * table.shape[1] > q.shape[-1]:
            raise ValueError(
                f"{name} has shape {tuple(table.shape)}, but both tables must be (positions, rotary_dim / 2), "
                f"with a rotary_dim of at most {q.shape[-1]}"
            )


def positions_of(
    tokens: torch.Tensor, starts: torch.Tensor, offsets: torch.Tensor | None, rising: bool
) -> torch.Tensor:
    """Of dense or ragged tokens. Unless `rising`, all of a sequence's are at its start."""
    index = torch.arange(tokens.shape[-3], dtype=torch.int32, device=tokens.device)
    if offsets is None:
        return starts[:, None] + index if rising else starts[:, None]
    owners = torch.searchsorted(offsets[1:-1].contiguous(), index, right=True)
    positions = starts[owners] + index - offsets[owners] if rising else starts[owners]
    return positions.where((offsets[0] <= index) & (index < offsets[-1]), 0)


def rotate(
    tokens: torch.Tensor, positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    inside = positions.clamp(0, len(cos) - 1)
    if checks_values(tokens) and not torch.equal(inside, positions):
        raise ValueError(
            f"rotary_cos has {len(cos)} positions, but needs {int(positions.min())} to {int(positions.max())}"
        )
    pairs, result = cos.shape[1], tokens.to(torch.float32, copy=True)
    cos, sin = cos[inside].unsqueeze(-2).float(), sin[inside].unsqueeze(-2).float()
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    x, y = result[..., halves[0]], result[..., halves[1]]
    result[..., halves[0]], result[..., halves[1]] = (x * cos).addcmul(y, sin, value=-1), (y * cos).addcmul(x, sin)
    if tokens.itemsize == 1:  # a cast to FP8 does not saturate
        result = result.clamp(torch.finfo(tokens.dtype).min, torch.finfo(tokens.dtype).max)
    return result.to(tokens.dtype)
