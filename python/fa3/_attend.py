"""What all calls share once their inputs are checked: the outputs, and the choice of device."""

import functools
from typing import Any

import torch

from ._checks import check_scale
from ._cpu import attend_on_cpu
from ._gpu import attend_on_gpu
from ._kernels.call import Scales
from ._kernels.common import FP8, is_addressable, round_up
from ._memory import may_overlap
from ._options import Options
from ._transposed_v import TransposedV
from ._validate import Problem, split_descale

_plain_scales = functools.lru_cache(maxsize=64)(Scales)


def gather_scales(
    softmax_scale: Any, problem: Problem, descales: tuple[Any, Any, Any], k: torch.Tensor, sequences: int
) -> Scales:
    scale = problem.head_dim**-0.5 if softmax_scale is None else check_scale("softmax_scale", softmax_scale)
    if descales[0] is None and descales[1] is None and descales[2] is None:
        return _plain_scales(scale)
    if descales[0] is not None and problem.dtype.itemsize > 1:
        raise ValueError(f"q_descale is only for {FP8} inputs, but q is {problem.dtype}")
    (q_factor, q_tensor), (k_factor, k_tensor), (v_factor, v_tensor) = (
        split_descale(f"{name}_descale", descale, k, sequences) for name, descale in zip("qkv", descales, strict=True)
    )
    score = check_scale("softmax_scale * q_descale * k_descale", scale * q_factor * k_factor)
    return Scales(score, v_factor, q_tensor, k_tensor, v_tensor)


def attend(
    problem: Problem,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    out: torch.Tensor | None,
    scales: Scales,
    options: Options,
    fp8: bool,
    fast_softmax: bool,
    return_lse: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    batch, queries, _, heads, _, head_dim, value_dim, _, _, out_dtype, empty = problem
    captured = options.score_mod.tensors if options.score_mod else ()
    if out is not None and _can_write_in_place(out, q, k, v, *captured):
        target = out
    elif value_dim == head_dim and value_dim % 8 == 0:  # the quickest way to allocate
        target = torch.empty_like(q, dtype=out_dtype, memory_format=torch.contiguous_format)
    else:
        target = q.new_empty((batch, queries, heads, round_up(value_dim, 8)), dtype=out_dtype)
    result = target if value_dim % 8 == 0 else target[..., :value_dim]
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if return_lse else None

    if empty or ((options.ragged or options.paged) and options.hides_everything):
        _fill_without_keys(target, lse, options)
    elif q.is_cuda:
        attend_on_gpu(problem, q, k, v, target, lse, scales, options, fp8, fast_softmax)
    else:
        attend_on_cpu(q, k, v, result, lse, scales, options, fp8)
    if out is None:
        return (result if result is target else result.contiguous()), lse
    torch.autograd.graph.increment_version(out)
    return (out if result is out else out.copy_(result)), lse


def attend_as_given(
    problem: Problem,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    out: torch.Tensor | None,
    scales: Scales,
    options: Options,
    *modes: bool,
) -> Any:
    """`attend` on tensors in the caller's shapes. Returns the output, or that and the LSE."""
    if not options.ragged:
        out, lse = attend(problem, q, k, v, out, scales, options, *modes)
        return out if lse is None else (out, lse)
    assert isinstance(v, torch.Tensor)
    k, v = (k, v) if options.paged else (k.unsqueeze(0), v.unsqueeze(0))
    target = None if out is None else out.unsqueeze(0)
    result, lse = attend(problem, q.unsqueeze(0), k, v, target, scales, options, *modes)
    out = result[0] if out is None else out
    return out if lse is None else (out, lse[0])


def _fill_without_keys(out: torch.Tensor, lse: torch.Tensor | None, options: Options) -> None:
    out.zero_()
    if lse is None:
        return
    lse[:] = -torch.inf if options.sinks is None else options.sinks[:, None]
    if options.ragged:
        tokens, offsets = torch.arange(lse.shape[2], device=lse.device), options.ragged.q_offsets
        lse.masked_fill_((tokens < offsets[0]) | (tokens >= offsets[-1]), -torch.inf)


def _can_write_in_place(out: torch.Tensor, *inputs: torch.Tensor | TransposedV) -> bool:
    """False if TMA cannot address `out`, or if writing it might change an input that is still to be read."""
    plain = [tensor for tensor in inputs if not isinstance(tensor, TransposedV)]
    return not may_overlap(out, *plain) and is_addressable(out)
