"""The backward pass for CPU tensors, block by block."""

import einops
import torch

from ._cpu import block_indices, blocks, key_blocks, logits, pieces
from ._options import Options
from ._score_mod.slope import slope_steps
from ._score_mod.steps import evaluate


def _slopes(scores: torch.Tensor, options: Options, batches: slice, rows: slice, keys: slice) -> torch.Tensor | float:
    slopes: torch.Tensor | float = 1.0
    if options.softcap:
        capped = (scores / options.softcap).tanh()
        scores, slopes = capped * options.softcap, 1 - capped**2
    if hook := options.score_mod:
        places = block_indices(batches, scores.shape[1], rows, keys)
        slopes = slopes * evaluate(hook._replace(steps=slope_steps(hook.steps)), scores, *places)
    return slopes


def _add_dense(
    inputs: tuple[torch.Tensor, ...], gradients: list[torch.Tensor], scale: float, options: Options, batches: slice
) -> None:
    (q, k, v, dout, lse, delta), (dq, dk, dv), kv_heads = inputs, gradients, inputs[1].shape[2]
    for rows in blocks(0, q.shape[1]):
        queries, douts = (
            einops.rearrange(x[:, rows].float(), "b s (h g) d -> b h g s d", h=kv_heads) for x in (q, dout)
        )
        log_sums = lse[:, :, rows, None].masked_fill(lse[:, :, rows, None] == -torch.inf, torch.inf)
        for part, visible in key_blocks(options, rows, q.shape[1], k.shape[1]):
            keys, values = (einops.rearrange(x[:, part].float(), "b s h d -> b h 1 s d") for x in (k, v))
            scores, place = (queries @ keys.mT).flatten(1, 2) * scale, (options, batches, rows, part)
            weights = (logits(scores, *place).where(visible, -torch.inf) - log_sums).exp()
            dscores = weights * ((douts @ values.mT).flatten(1, 2) - delta[:, :, rows, None]) * _slopes(scores, *place)
            dscores = (dscores.where(weights != 0, 0) * scale).unflatten(1, queries.shape[1:3])
            dq[:, rows] += einops.rearrange(dscores @ keys, "b h g s d -> b s (h g) d")
            dk[:, part] += (dscores.mT @ queries).sum(2).transpose(1, 2)
            dv[:, part] += (weights.view_as(dscores).mT @ douts).sum(2).transpose(1, 2)


def deltas(dout: torch.Tensor, out: torch.Tensor, dlse: torch.Tensor | None) -> torch.Tensor:
    """What each row's weight gradients are measured against."""
    products = (dout.float() * out.float()).sum(3).transpose(1, 2)
    return products if dlse is None else products - dlse


def backward_on_cpu(
    tensors: tuple[torch.Tensor, ...], lse: torch.Tensor, delta: torch.Tensor, scale: float, options: Options
) -> list[torch.Tensor]:
    """`tensors` are Q, K, V and dO."""
    q, k, v, dout = tensors
    dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
    for (batches, rows, *kv), (_, _, *dkv) in zip(pieces(q, k, v, options), pieces(q, dk, dv, options), strict=True):
        by_row = (x[rows[0], :, rows[1]] for x in (lse, delta))
        with torch.autocast("cpu", enabled=False):
            _add_dense((q[rows], *kv, dout[rows], *by_row), [dq[rows], *dkv], scale, options, batches)
    return [gradient.to(q.dtype) for gradient in (dq, dk, dv)]
