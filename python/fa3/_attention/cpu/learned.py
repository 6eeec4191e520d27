"""The gradient of the bias, or of a tensor that the hook reads."""

import torch

from ..._base.spec import Tensors
from ..call import BIAS
from ..problem import Problem
from .backward import visits


def learned_gradient_in_pytorch(
    problem: Problem,
    tensors: Tensors,
    dout: torch.Tensor,
    lse: torch.Tensor,
    delta: torch.Tensor,
    number: int,
    sums: torch.Tensor,
) -> None:
    """Adds to `sums`. `number` is BIAS, or that of one of the hook's tensors."""
    policy, (q, k, v) = problem.scores, (spec.bind(tensors) for spec in problem.inputs[:3])
    with torch.autocast("cpu", enabled=False):
        for batches, rows, *kv in problem.sequences.pieces(tensors, q, k, v, problem.visibility.first_key):
            by_row = (x[rows[0], :, rows[1]] for x in (lse, delta))
            for visit in visits(problem, tensors, (q[rows], *kv, dout[rows], *by_row), batches):
                inputs = policy.capped_and_biased(visit.scores, tensors, visit.block), *visit.block.indices(q.shape[2])
                if number == BIAS:
                    own = visit.block.of(sums[(None,) * (4 - sums.ndim)])
                    slopes = policy.hook.slopes(tensors, inputs) if policy.hook else 1.0
                    own += visit.times(slopes).sum_to_size(own.shape)
                elif hook := policy.hook:
                    for load in hook.loads_of(number):
                        terms = visit.times(hook.slopes(tensors, inputs, load))
                        elements = hook.elements(tensors, inputs, load).expand(terms.shape)
                        sums.view(-1).add_(torch.bincount(elements.flatten(), terms.flatten().double(), sums.numel()))
