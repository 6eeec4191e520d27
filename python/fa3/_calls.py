"""A dense or ragged call as it runs, outside autograd and torch.compile."""

from typing import Any, NamedTuple

import torch

from ._attend import attend, attend_as_given, gather_scales
from ._backward import gradients
from ._checks import check_flag
from ._kernels.call import Scales
from ._kernels.rows import Ragged
from ._options import CAUSAL, FULL, Options, check_options
from ._ragged import check_offsets
from ._transposed_v import TransposedV
from ._validate import Descale, Problem, check_inputs, check_modes, check_out


class Call(NamedTuple):
    """The arguments besides Q, K, V and `out`, not yet checked."""

    options: tuple[Any, ...]  # causal, window_size, softcap, sinks, mask and score_mod
    softmax_scale: float | None
    descales: tuple[Descale, Descale, Descale]
    modes: tuple[bool, bool, bool, bool]  # fp8, fast_softmax, deterministic and return_lse
    offsets: tuple[torch.Tensor, torch.Tensor] | None = None
    longest: tuple[int | None, int | None] = (None, None)


def check_call(q: Any, k: Any, v: Any, out: Any, call: Call) -> tuple[Problem, Scales, Options]:
    options, softmax_scale, descales, modes, offsets, longest = call
    problem = check_inputs(q, k, v, offsets is not None)
    check_modes(problem.dtype, *modes)
    ragged, sequences = None, problem.batch
    if offsets is None:
        longest = (problem.queries, problem.keys)
    else:
        check_offsets(q, k, offsets, longest, options[4])
        queries, keys = (most if hint is None else hint for hint, most in zip(longest, problem[1:3], strict=True))
        ragged = Ragged(offsets[0].contiguous(), offsets[1].contiguous(), queries, keys)
        sequences = ragged.sequences
    scales = gather_scales(softmax_scale, problem, descales, k, sequences)
    if out is not None:
        check_out(out, q, problem.value_dim)
    return problem, scales, check_options(q, (sequences, problem.heads, *longest), ragged, None, *options)


def run_call(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor | TransposedV, out: torch.Tensor | None, call: Call
) -> Any:
    problem, scales, options = check_call(q, k, v, out, call)
    fp8, fast_softmax, _, return_lse = call.modes
    return attend_as_given(problem, q, k, v, out, scales, options, fp8, fast_softmax, return_lse)


def run_plain_call(
    q: Any, k: Any, v: Any, causal: bool, softmax_scale: float | None, modes: tuple[bool, bool, bool, bool]
) -> Any:
    """As run_call on a dense batch with no other option, in less time."""
    problem, (fp8, fast_softmax, deterministic, return_lse) = check_inputs(q, k, v), modes
    check_modes(problem.dtype, fp8, fast_softmax, deterministic, return_lse)
    check_flag("causal", causal)
    scales, options = gather_scales(softmax_scale, problem, (None, None, None), k, 0), CAUSAL if causal else FULL
    out, lse = attend(problem, q, k, v, None, scales, options, fp8, fast_softmax, return_lse)
    return out if lse is None else (out, lse)


def differentiate_call(
    tensors: tuple[torch.Tensor, ...],
    lse: torch.Tensor,
    dlse: torch.Tensor | None,
    call: Call,
    layout: torch.memory_format = torch.contiguous_format,
) -> list[torch.Tensor]:
    """`tensors` are Q, K, V, dO and the output. Returns the gradients of Q, K, V and the sinks."""
    q, k, v = tensors[:3]
    _, scales, options = check_call(q, k, v, None, call)
    deterministic = call.modes[2] or torch.are_deterministic_algorithms_enabled()
    if call.offsets is None:
        return gradients(tensors, lse, dlse, scales.score, options, deterministic, layout)
    batched = tuple(tensor.unsqueeze(0) for tensor in tensors)
    *results, dsinks = gradients(
        batched, lse[None], None if dlse is None else dlse[None], scales.score, options, deterministic, layout
    )
    return [*(result[0] for result in results), dsinks]
