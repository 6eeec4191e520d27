"""Rotary position embedding of the queries and the new keys."""

from typing import Any

import torch

from .._checks import check_same_device, check_tensor, reads_values
from .._kernels.rotary import run_rotary


def check_tables(cos: Any, sin: Any, q: torch.Tensor) -> None:
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_tensor(name, table)
        check_same_device(name, table.device, q.device)
        if table.dtype not in (torch.float32, torch.bfloat16, torch.float16) or table.dtype != cos.dtype:
            raise TypeError(f"{name} has dtype {table.dtype}, but both tables must be float32, bfloat16 or float16")
        if table.ndim != 2 or table.shape != cos.shape or len(table) == 0 or 2 * table.shape[1] > q.shape[-1]:
            raise ValueError(
                f"{name} has shape {tuple(table.shape)}, but both tables must be (positions, rotary_dim / 2), "
                f"with a rotary_dim of at most {q.shape[-1]}"
            )


def rotate(
    tokens: torch.Tensor, tables: list[torch.Tensor], starts: torch.Tensor, offsets: torch.Tensor | None, *flags: bool
) -> torch.Tensor:
    return (_operator if torch.compiler.is_compiling() else _rotate)(tokens, tables, starts, offsets, *flags)


def _rotate(
    tokens: torch.Tensor,
    tables: list[torch.Tensor],
    starts: torch.Tensor,
    offsets: torch.Tensor | None,
    rising: bool,
    interleaved: bool,
) -> torch.Tensor:
    """Dense or ragged tokens, by the cosines and the sines. Unless `rising`, all of a sequence's are at its start."""
    if tokens.numel() == 0 or tables[0].numel() == 0 or len(starts) == 0:
        return tokens.clone(memory_format=torch.contiguous_format)
    offsets = None if offsets is None else offsets.contiguous()
    if reads_values(tokens):
        positions = _positions(tokens, starts, offsets, rising)
        least, most = map(int, positions.aminmax())
        if least < 0 or most >= len(tables[0]):
            raise ValueError(f"rotary_cos has {len(tables[0])} positions, but needs {least} to {most}")
        if not tokens.is_cuda:
            return _rotate_on_cpu(tokens, [table[positions].unsqueeze(-2).float() for table in tables], interleaved)
    tables = [table.contiguous() for table in tables]
    return run_rotary(tokens, tables, starts.contiguous(), offsets, rising, interleaved)


_operator = torch.library.custom_op("fa3::rotate", _rotate, mutates_args=())
_operator.register_fake(lambda tokens, *_: tokens.new_empty(tokens.shape))


def _positions(tokens: torch.Tensor, starts: torch.Tensor, offsets: torch.Tensor | None, rising: bool) -> torch.Tensor:
    index = torch.arange(tokens.shape[-3], dtype=torch.int32, device=tokens.device)
    if offsets is None:
        return starts[:, None] + index * rising
    owners = torch.searchsorted(offsets[1:-1], index, right=True)
    return (starts[owners] + (index - offsets[owners]) * rising).where((offsets[0] <= index) & (index < offsets[-1]), 0)


def _rotate_on_cpu(tokens: torch.Tensor, factors: list[torch.Tensor], interleaved: bool) -> torch.Tensor:
    (cos, sin), pairs, result = factors, factors[0].shape[-1], tokens.float().contiguous()
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    x, y = result[..., halves[0]], result[..., halves[1]]
    result[..., halves[0]], result[..., halves[1]] = x * cos - y * sin, y * cos + x * sin
    if tokens.itemsize == 1:  # a cast to FP8 does not saturate
        result = result.clamp(torch.finfo(tokens.dtype).min, torch.finfo(tokens.dtype).max)
    return result.to(tokens.dtype)
