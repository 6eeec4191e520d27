"""The forward pass, block by block with a running softmax."""

import einops
import torch

from ..._base.dtypes import output_dtype
from ..._base.spec import Tensors
from ..._operations.transpose import restore_v
from ..problem import Problem
from .blocks import blocks
from .quantize import round_through_fp8


def _attend_rows(
    problem: Problem, tensors: Tensors, qkv: Tensors, scale: torch.Tensor, batches: slice, rows: slice
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output as (batch, head, row, dim), and the LSE."""
    q, k, v = qkv
    grouped = einops.rearrange(q[:, rows].float(), "b s (h g) d -> b h g s d", h=k.shape[2])
    top = grouped.new_full((len(q), q.shape[2], grouped.shape[3], 1), torch.finfo(grouped.dtype).min)
    total, out = torch.zeros_like(top), top.new_zeros((*top.shape[:3], v.shape[3]))
    for block, visible in problem.visibility.key_blocks(tensors, batches, rows, q.shape[1], k.shape[1]):
        keys, values = (einops.rearrange(x[:, block.keys].float(), "b s h d -> b h 1 s d") for x in (k, v))
        scores = (grouped @ keys.mT).flatten(1, 2) * scale
        scores = problem.scores.transform(scores, tensors, block).where(visible, -torch.inf)
        previous, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - top).exp(), (previous - top).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        out = out * shrink + (weights.unflatten(1, grouped.shape[1:3]) @ values).flatten(1, 2)
    return torch.where(total == 0, 0, out / total), (top + total.log()).squeeze(-1)


def _attend_dense(
    problem: Problem, tensors: Tensors, qkv: Tensors, scales: list[torch.Tensor], batches: slice
) -> tuple[torch.Tensor, torch.Tensor]:
    (q, k, v), (score_scale, out_scale) = qkv, (scale[batches] for scale in scales)
    shifts: torch.Tensor | float = 0.0
    if problem.weights.quantizes and k.shape[1]:
        q, k, v, shifts = round_through_fp8(q, k, v, problem.packing, not problem.scores.transforms)
    parts = [_attend_rows(problem, tensors, (q, k, v), score_scale, batches, rows) for rows in blocks(0, q.shape[1])]
    out, lse = (torch.cat(each, dim=2) for each in zip(*parts, strict=True))
    out, lse = problem.weights.with_sinks(out, lse + shifts * score_scale[..., 0], tensors)
    return (out * out_scale).transpose(1, 2), lse


def attend_into(problem: Problem, tensors: Tensors, out: torch.Tensor, lse: torch.Tensor) -> None:
    """Both are batches, and `out` has tokens first. Tokens of no sequence keep their values."""
    inputs, sequences = problem.inputs, problem.sequences
    q, k, v = (spec.bind(tensors) for spec in inputs[:3])
    v = restore_v(v, inputs.keys, inputs.value_dim) if inputs.transposed_v else v
    sizes = (tensors, sequences.count, inputs.kv_heads)
    by_kv_head = (problem.scores.scale_by_head(*sizes), problem.weights.v_descale.by_head(*sizes))
    scales = [einops.repeat(each, "b h -> b (h g) 1 1", g=inputs.group) for each in by_kv_head]
    for batches, rows, *kv in sequences.pieces(tensors, q, k, v, problem.visibility.first_key):
        with torch.autocast("cpu", enabled=False):
            out[rows], lse[rows[0], :, rows[1]] = _attend_dense(problem, tensors, (q[rows], *kv), scales, batches)


def _fill_with_sinks(problem: Problem, tensors: Tensors, lse: torch.Tensor) -> None:
    if problem.weights.sinks:
        lse[:] = problem.weights.sinks.bind(tensors)[:, None]
        if problem.sequences.q_offsets:
            tokens, offsets = torch.arange(lse.shape[2], device=lse.device), problem.sequences.q_offsets.bind(tensors)
            lse.masked_fill_((tokens < offsets[0]) | (tokens >= offsets[-1]), -torch.inf)


def attend_in_pytorch(problem: Problem, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE, in new tensors. An empty problem may be on any device."""
    inputs, q, layout = problem.inputs, tensors[0], problem.inputs.layout
    out = q.new_empty_strided(*layout.result(inputs.q, inputs.value_dim), dtype=output_dtype(q.dtype)).zero_()
    lse = q.new_full(problem.lse_shape, -torch.inf, dtype=torch.float32)
    batched_lse = lse[None] if layout.ragged else lse
    if problem.is_empty:
        _fill_with_sinks(problem, tensors, batched_lse)
    else:
        attend_into(problem, tensors, layout.view(out), batched_lse)
    return out, lse
