"""The backward pass, block by block."""

from collections.abc import Iterator
from typing import NamedTuple

import einops
import torch

from ..._base.spec import Tensors
from ..problem import Problem
from .blocks import Block, blocks
from .forward import attend_into


class Visit(NamedTuple):
    """A block of scores, as (batch, head, query, key). The operands have a KV head's group as an axis of its own."""

    block: Block
    queries: torch.Tensor
    keys: torch.Tensor
    douts: torch.Tensor
    scores: torch.Tensor  # before any transform
    weights: torch.Tensor
    kept: torch.Tensor  # the weights after dropout
    dlogits: torch.Tensor

    def times(self, slopes: torch.Tensor | float) -> torch.Tensor:
        """The logits' gradients, times slopes that may be anything where a score is hidden."""
        return (self.dlogits * slopes).where(self.weights != 0, 0)


def visits(problem: Problem, tensors: Tensors, piece: Tensors, batches: slice) -> Iterator[Visit]:
    (q, k, v, dout, lse, delta), policy = piece, problem.scores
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
            dlogits = weights * (dweights - delta[:, :, rows, None])
            yield Visit(block, queries, keys, douts, scores, weights, kept, dlogits)


def _add_dense(problem: Problem, tensors: Tensors, piece: Tensors, gradients: Tensors, batches: slice) -> None:
    (dq, dk, dv), policy = gradients, problem.scores
    for visit in visits(problem, tensors, piece, batches):
        block, queries, keys, douts, scores = visit[:5]
        dscores = (visit.times(policy.slopes(scores, tensors, block)) * policy.scale).unflatten(1, queries.shape[1:3])
        dq[:, block.rows] += einops.rearrange(dscores @ keys, "b h g s d -> b s (h g) d")
        dk[:, block.keys] += (dscores.mT @ queries).sum(2).transpose(1, 2)
        dv[:, block.keys] += (visit.kept.view_as(dscores).mT @ douts).sum(2).transpose(1, 2)


def differentiate_in_pytorch(
    problem: Problem,
    tensors: Tensors,
    dout: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    dlse: torch.Tensor | None,
) -> Tensors:
    """dQ, dK, dV, and each row's LSE and the delta that its weight gradients are measured against.

    The arguments are batches with tokens first. An empty problem may be on any device.
    """
    inputs, first_key = problem.inputs, problem.visibility.first_key
    q, k, v = (spec.bind(tensors) for spec in inputs[:3])
    lse = lse.clone() if problem.recomputes_row_terms else lse
    if problem.recomputes_row_terms and not problem.is_empty:
        out = torch.zeros_like(out, dtype=torch.float32)
        attend_into(
            problem._replace(weights=problem.weights._replace(quantizes=False, rounds_v=False)), tensors, out, lse
        )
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
    return *gradients, *(x.reshape(problem.lse_shape).contiguous() for x in (lse, delta))
