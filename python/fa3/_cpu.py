"""Attention for CPU tensors: blockwise in PyTorch, so that memory stays linear in the lengths."""

from collections.abc import Iterator

import einops
import torch

from ._cpu_quantize import round_through_fp8
from ._kernels.call import Scales
from ._kernels.common import FP8
from ._options import Options
from ._packed_mask import unpack_block
from ._paged_cache import read_request
from ._score_mod.steps import evaluate
from ._transposed_v import TransposedV, restore_v

_BLOCK = 512


def blocks(start: int, stop: int) -> Iterator[slice]:
    return (slice(at, min(at + _BLOCK, stop)) for at in range(start // _BLOCK * _BLOCK, stop, _BLOCK))


def _indices(part: slice, axis: int) -> torch.Tensor:
    """Along one axis of (batch, head, query, key)."""
    return torch.arange(part.start, part.stop, device="cpu").view(-1, *(1,) * (3 - axis))


def block_indices(batches: slice, heads: int, rows: slice, keys: slice) -> Iterator[torch.Tensor]:
    return (_indices(part, axis) for axis, part in enumerate((batches, slice(0, heads), rows, keys)))


def key_blocks(options: Options, rows: slice, queries: int, keys: int) -> Iterator[tuple[slice, torch.Tensor]]:
    """The blocks that these rows see by position, and which of their scores."""
    (left, right), diagonal = options.bounds, _indices(rows, 2) + keys - queries
    for part in blocks(max(int(diagonal[0]) - left, 0), min(int(diagonal[-1]) + right + 1, keys)):
        distance = _indices(part, 3) - diagonal
        yield part, (distance >= -left) & (distance <= right)


def logits(scores: torch.Tensor, options: Options, batches: slice, rows: slice, keys: slice) -> torch.Tensor:
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    if options.score_mod:
        places = block_indices(batches, scores.shape[1], rows, keys)
        scores = evaluate(options.score_mod, scores, *places).expand(scores.shape)
    if options.mask:
        scores = scores.where(unpack_block(options.mask, batches, rows, keys), -torch.inf)
    return scores


def _attend_rows(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: torch.Tensor,
    options: Options,
    batches: slice,
    rows: slice,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output as (batch, head, row, dim), and the LSE."""
    grouped = einops.rearrange(q[:, rows].float(), "b s (h g) d -> b h g s d", h=k.shape[2])
    top = grouped.new_full((len(q), q.shape[2], grouped.shape[3], 1), torch.finfo(grouped.dtype).min)
    total, out = torch.zeros_like(top), top.new_zeros((*top.shape[:3], v.shape[3]))
    for part, visible in key_blocks(options, rows, q.shape[1], k.shape[1]):
        keys, values = (einops.rearrange(x[:, part].float(), "b s h d -> b h 1 s d") for x in (k, v))
        scores = logits((grouped @ keys.mT).flatten(1, 2) * scale, options, batches, rows, part).where(
            visible, -torch.inf
        )
        previous, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - top).exp(), (previous - top).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        out = out * shrink + (weights.unflatten(1, grouped.shape[1:3]) @ values).flatten(1, 2)
    return torch.where(total == 0, 0, out / total), (top + total.log()).squeeze(-1)


def _attend_dense(
    inputs: tuple[torch.Tensor, ...], scales: list[torch.Tensor], options: Options, batches: slice, packing: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`packing` is that of the GPU's tiles if the inputs are to be quantised, and otherwise None."""
    (q, k, v), (score_scale, out_scale) = inputs, (scale[batches] for scale in scales)
    shifts: torch.Tensor | float = 0.0
    if packing and k.shape[1]:
        q, k, v, shifts = round_through_fp8(q, k, v, packing, not options.transforms_scores)
    parts = [_attend_rows(q, k, v, score_scale, options, batches, rows) for rows in blocks(0, q.shape[1])]
    out, lse = (torch.cat(each, dim=2) for each in zip(*parts, strict=True))
    lse = lse + shifts * score_scale[..., 0]
    if options.sinks is not None:
        sinks = options.sinks[:, None]
        out = out * torch.where(lse == -torch.inf, 0, (lse - sinks).sigmoid())[..., None]
        lse = torch.logaddexp(lse, sinks)
    return (out * out_scale).transpose(1, 2), lse


def _scales_by_head(scales: Scales, sequences: int, heads: int, kv_heads: int) -> list[torch.Tensor]:
    """The factors of the scores and of the output, as (batch, head, 1, 1)."""
    q, k, v = (1.0 if tensor is None else tensor for tensor in (scales.q, scales.k, scales.v))
    factors = (torch.as_tensor(x, dtype=torch.float32, device="cpu") for x in (scales.score * q * k, scales.out * v))
    return [
        einops.repeat(factor.expand(sequences, kv_heads), "b h -> b (h g) 1 1", g=heads // kv_heads)
        for factor in factors
    ]


def pieces(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
) -> Iterator[tuple[slice, tuple[slice, slice], torch.Tensor, torch.Tensor]]:
    """Dense problems: their sequences, where in Q their rows are, and their K and V."""
    ragged, paged, whole = options.ragged, options.paged, slice(None)
    if not ragged and not paged:
        yield slice(0, len(q)), (whole, whole), k, v
        return
    for index in range(ragged.sequences if ragged else len(q)):
        sequence = slice(index, index + 1)
        rows = (whole, slice(*ragged.q_offsets[index : index + 2].tolist())) if ragged else (sequence, whole)
        if q[rows].shape[1] == 0:
            continue
        if paged:
            length = int(paged.lengths[index])
            span = (paged.table[index], options.first_key(q[rows].shape[1], length), length)
            yield sequence, rows, read_request(k, *span), read_request(v, *span)
        elif ragged:
            keys = slice(*ragged.k_offsets[index : index + 2].tolist())
            yield sequence, rows, k[:, keys], v[:, keys]


def attend_on_cpu(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    scales: Scales,
    options: Options,
    fp8: bool,
) -> None:
    values, ragged = restore_v(v) if isinstance(v, TransposedV) else v, options.ragged
    factors = _scales_by_head(scales, ragged.sequences if ragged else len(q), q.shape[2], k.shape[2])
    packing = options.packing(q.shape[1], q.shape[2] // k.shape[2]) if fp8 and q.dtype != FP8 else None
    if ragged:
        out.zero_()
        if lse is not None:
            lse.fill_(-torch.inf)
    for sequences, rows, *keys_and_values in pieces(q, k, values, options):
        with torch.autocast("cpu", enabled=False):
            out[rows], log_sums = _attend_dense((q[rows], *keys_and_values), factors, options, sequences, packing)
        if lse is not None:
            lse[rows[0], :, rows[1]] = log_sums
