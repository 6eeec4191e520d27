"""The forward pass, block by block with a running softmax."""

import einops
import torch

from ..._base.plan import USUAL_GPU
from ..._base.scaled_rows import LATENT, unpack_rows
from ..._base.spec import Tensors
from ..._operations.transpose import restore_v
from ..choice import choose_forward
from ..kernels.forward import ForwardChoice
from ..problem import Problem
from .blocks import BLOCK, blocks
from .quantize import round_q_and_k, round_v, seen_keys
from .softmax import RoundingSoftmax, Softmax


def _attend_rows(
    problem: Problem,
    tensors: Tensors,
    qkv: Tensors,
    scale: torch.Tensor,
    place: tuple[slice, slice],
    rounding: ForwardChoice | None,
) -> Tensors:
    """The output as (batch, head, row, dim), the LSE, and the largest score. `place` is the batches and the rows."""
    (q, k, v), block_keys = qkv, rounding.variant.tiling.block_keys if rounding else BLOCK
    grouped = einops.rearrange(q[:, place[1]].float(), "b s (h g) d -> b h g s d", h=k.shape[2])
    shape = len(q), q.shape[2], grouped.shape[3]
    softmax = RoundingSoftmax(shape, rounding) if rounding else Softmax(shape)
    out, maxima = grouped.new_zeros((*shape, v.shape[3])), grouped.new_full(shape, -torch.inf)
    sizes = q.shape[2], q.shape[1], k.shape[1]
    for block, visible in problem.visibility.key_blocks(tensors, *place, sizes, block_keys, bool(rounding)):
        keys, values = (einops.rearrange(x[:, block.keys].float(), "b s h d -> b h 1 s d") for x in (k, v))
        scores = (grouped @ keys.mT).flatten(1, 2) * scale
        scores = problem.scores.transform(scores, tensors, block).where(visible, -torch.inf)
        weights, shrink = softmax.weigh(scores)
        if problem.weights.tracks_maxima:
            maxima = maxima.maximum(scores.amax(-1))
        if dropout := problem.weights.dropout:
            weights = weights * dropout.factors(tensors, block, q.shape[2])
        out = out * shrink + (weights.unflatten(1, grouped.shape[1:3]) @ values).flatten(1, 2)
    total = softmax.total
    return torch.where(total == 0, 0, out / total), (softmax.top + total.log()).squeeze(-1), maxima


def _attend_dense(
    problem: Problem,
    tensors: Tensors,
    qkv: Tensors,
    scales: list[torch.Tensor],
    batches: slice,
    choice: ForwardChoice | None,
) -> Tensors:
    """`choice` is the kernel whose rounding is followed, if the call quantizes."""
    (q, k, v), (score_scale, out_scale) = qkv, (scale[batches] for scale in scales)
    shifts: torch.Tensor | float = 0.0
    rounding = None
    if choice and k.shape[1]:
        seen = seen_keys(problem, tensors, batches, q, k)
        q, k, shifts = round_q_and_k(q, k, seen, choice.variant.tiling.block_keys, problem.centred[0])
        if problem.weights.rounds_v:
            (v, v_mean), rounding = round_v(v, seen, problem.centred[1]), choice
    places = ((batches, rows) for rows in blocks(0, q.shape[1]))
    parts = [_attend_rows(problem, tensors, (q, k, v), score_scale, place, rounding) for place in places]
    out, lse, maxima = (torch.cat(each, dim=2) for each in zip(*parts, strict=True))
    if rounding:
        out = (
            out
            + einops.repeat(v_mean, "b 1 h d -> b (h g) 1 d", g=problem.inputs.group) * (lse != -torch.inf)[..., None]
        )
    shifts = shifts * score_scale[..., 0]
    out, lse = problem.weights.with_sinks(out, lse + shifts, tensors)
    return (out * out_scale).transpose(1, 2), lse, maxima + shifts


def attend_into(problem: Problem, tensors: Tensors, out: torch.Tensor, *by_row: torch.Tensor) -> None:
    """`by_row` is the LSE, and perhaps the maxima. All are batches, and `out` has tokens first.

    Tokens of no sequence keep their values.
    """
    inputs, sequences = problem.inputs, problem.sequences
    q, k, v = (spec.bind(tensors) for spec in inputs[:3])
    v = restore_v(v, inputs.keys, inputs.value_dim) if inputs.transposed_v else v
    sizes = (tensors, sequences.count, inputs.kv_heads)
    by_kv_head = (problem.scores.scale_by_head(*sizes), problem.weights.v_descale.by_head(*sizes))
    scales = [einops.repeat(each, "b h -> b (h g) 1 1", g=inputs.group) for each in by_kv_head]
    choice = choose_forward(problem, 0, USUAL_GPU.multiprocessors) if problem.weights.quantizes else None
    for batches, rows, *kv in sequences.pieces(tensors, q, k, v, problem.visibility.first_key):
        if inputs.scaled_rows:
            kv = [unpack_rows(kv[0]), unpack_rows(kv[1])[..., :LATENT]]
        with torch.autocast("cpu", enabled=False):
            out[rows], *found = _attend_dense(problem, tensors, (q[rows], *kv), scales, batches, choice)
        for whole, own in zip(by_row, found, strict=False):
            whole[rows[0], :, rows[1]] = own


def _fill_with_sinks(problem: Problem, tensors: Tensors, lse: torch.Tensor) -> None:
    if problem.weights.sinks:
        lse[:] = problem.weights.sinks.bind(tensors)[:, None]
        if problem.sequences.q_offsets:
            tokens, offsets = torch.arange(lse.shape[2], device=lse.device), problem.sequences.q_offsets.bind(tensors)
            lse.masked_fill_((tokens < offsets[0]) | (tokens >= offsets[-1]), -torch.inf)


def attend_in_pytorch(problem: Problem, tensors: Tensors) -> Tensors:
    """The output, the LSE and any maxima, in new tensors. An empty problem may be on any device."""
    inputs, q, layout = problem.inputs, tensors[0], problem.inputs.layout
    out = q.new_empty_strided(*layout.result(inputs.q, inputs.value_dim), dtype=inputs.out_dtype).zero_()
    lse = q.new_full(problem.lse_shape, -torch.inf, dtype=torch.float32)
    by_row = [lse, lse.clone()] if problem.weights.tracks_maxima else [lse]
    batched = [each[None] if layout.ragged else each for each in by_row]
    if problem.is_empty:
        _fill_with_sinks(problem, tensors, batched[0])
    else:
        attend_into(problem, tensors, layout.view(out), *batched)
    return out, *by_row
