"""The gradients of a dense or ragged call that was checked and has run."""

import torch

from ._choice import features_of
from ._cpu_backward import backward_on_cpu, deltas
from ._gpu import feature_inputs
from ._kernels.backward import choose_backward_variant, run_backward
from ._options import Options
from ._score_mod.cpp import write_hook
from ._score_mod.slope import slope_steps


def gradients(
    tensors: tuple[torch.Tensor, ...],
    lse: torch.Tensor,
    dlse: torch.Tensor | None,
    scale: float,
    options: Options,
    deterministic: bool,
    layout: torch.memory_format,
) -> list[torch.Tensor]:
    """dQ, dK, dV, and the float32 gradient of the sinks, which is empty without them.

    `tensors` are Q, K, V, dO and the output. A ragged batch is a batch of one. The kernels follow `layout` if they can.
    """
    q, k, v, dout, out = tensors
    if q.numel() == 0 or k.numel() == 0 or (options.ragged and options.hides_everything):
        results, delta = [x.new_zeros(x.shape) for x in (q, k, v)], deltas(dout, out, dlse)
    elif q.is_cuda:
        delta = lse.new_empty(lse.shape if options.sinks is not None else 0)
        slope = write_hook(slope_steps(options.score_mod.steps), "UserScoreSlope") if options.score_mod else None
        variant = choose_backward_variant(q.dtype, q.shape[3], v.shape[3], features_of(options), slope, deterministic)
        lses = (lse.contiguous(), None if dlse is None else dlse.contiguous(), delta if delta.numel() else None)
        padded = run_backward(variant, tensors, lses, scale, feature_inputs(options), layout)
        results = [
            each if each.shape == x.shape else each[..., : x.shape[3]].contiguous()
            for each, x in zip(padded, (q, k, v), strict=True)
        ]
    else:
        delta = deltas(dout, out, dlse)
        results = backward_on_cpu((q, k, v, dout), lse, delta, scale, options)
    if options.sinks is None:
        return [*results, lse.new_empty(0)]
    by_row = -(options.sinks[:, None] - lse).exp() * delta
    return [*results, by_row.where(lse != -torch.inf, 0).sum((0, 2))]
