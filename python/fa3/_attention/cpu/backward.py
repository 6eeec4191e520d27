"""The backward pass, block by block."""

import einops
import torch

from ..._base.spec import Tensors
from ..problem import Problem
from .blocks import blocks
from .forward import attend_into


def _add_dense(problem: Problem, tensors: Tensors, piece: Tensors, gradients: Tensors, batches: slice) -> None:
    (q, k, v, dout, lse, delta), (dq, dk, dv), policy = piece, gradients, problem.scores
    for rows in blocks(0, q.shape[1]):
        queries, douts = (
            einops.rearrange(x[:, rows].float(), "b s (h g) d -> b h g s d", h=k.shape[2]) for x in (q, dout)
        )
        log_sums = lse[:, :, rows, None].masked_fill(lse[:, :, rows, None] == -torch.inf, torch.inf)
        for block, visible in problem.visibility.key_blocks(
            tensors, batches, rows, (q.shape[2], q.shape[1], k.shape[1])
        ):
            keys, values = (einops.rearrange(x[:, block.keys].float(), "b s h d -> b h 1 s d") for x in (k, v))
            scores = (queries @ keys.mT).flatten(1, 2) * policy.scale
            weights = (policy.transform(scores, tensors, block).where(visible, -torch.inf) - log_sums).exp()
            kept, dweights = weights, (douts @ values.mT).flatten(1, 2)
            if dropout := problem.weights.dropout:
                factors = dropout.factors(tensors, block, q.shape[2])
                kept, dweights = weights * factors, dweights * factors
            dscores = weights * (dweights - delta[:, :, rows, None]) * policy.slopes(scores, tensors, block)
            dscores = (dscores.where(weights != 0, 0) * policy.scale).unflatten(1, queries.shape[1:3])
            dq[:, rows] += einops.rearrange(dscores @ keys, "b h g s d -> b s (h g) d")
            dk[:, block.keys] += (dscores.mT @ queries).sum(2).transpose(1, 2)
            dv[:, block.keys] += (kept.view_as(dscores).mT @ douts).sum(2).transpose(1, 2)


def differentiate_in_pytorch(
    problem: Problem,
    tensors: Tensors,
    dout: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    dlse: torch.Tensor | None,
) -> Tensors:
    """dQ, dK, dV, and the delta that each row's weight gradients are measured against.

    The arguments are batches with tokens first. An empty problem may be on any device.
    """
    inputs, first_key = problem.inputs, problem.visibility.first_key
    q, k, v = (spec.bind(tensors) for spec in inputs[:3])
    if problem.recomputes_row_terms and not problem.is_empty:
        out, lse = torch.zeros_like(out, dtype=torch.float32), lse.clone()
        attend_into(problem._replace(weights=problem.weights._replace(quantizes=False)), tensors, out, lse)
    delta = (dout.float() * out.float()).sum(3).transpose(1, 2) - (0 if dlse is None else dlse)
    dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
    pieces = (
        () if problem.is_empty else problem.sequences.pieces(tensors, q, *kv, first_key) for kv in ((k, v), (dk, dv))
    )
    for (batches, rows, *kv), (_, _, *dkv) in zip(*pieces, strict=True):
        by_row = (x[rows[0], :, rows[1]] for x in (lse, delta))
        with torch.autocast("cpu", enabled=False):
            _add_dense(problem, tensors, (q[rows], *kv, dout[rows], *by_row), (dq[rows], *dkv), batches)
    gradients = [q.new_empty_strided(*inputs.layout.result(spec, spec.shape[3])) for spec in inputs[:3]]
    for gradient, total in zip(gradients, (dq, dk, dv), strict=True):
        inputs.layout.view(gradient).copy_(total)
    return *gradients, delta
