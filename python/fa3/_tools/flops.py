"""Teaches PyTorch's FlopCounterMode our operators.

They count as its own attention does: every query meets every key of its sequence, whatever a mask hides.
"""

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .._attention.call import Call
from .._attention.gradients import BACKWARD
from .._attention.maxima import WITH_MAXIMA
from .._attention.run import FORWARD
from .._base.torch_private import has_values
from .._operations.segment_gemm import SEGMENT_GEMM


def _lengths(offsets: torch.Tensor, longest: int | None, tokens: int) -> list[int]:
    count = offsets.shape[0] - 1
    if has_values(offsets):
        return offsets.diff().tolist()
    return [tokens // max(count, 1) if longest is None else longest] * count


def _scores(call: Call) -> int:
    """Fake tensors have no lengths to read, so their bounds count; or equal shares, or all that a page table holds."""
    q, k = call.q, call.k
    if call.kind == "sparse" and call.page_table is not None:
        return q.shape[-2] * call.page_table.numel()
    if call.cu_seqlens_q is None:
        queries = [q.shape[1]] * q.shape[0] if call.kind else [q.shape[0] * q.shape[1]]
    else:
        queries = _lengths(call.cu_seqlens_q, call.max_seqlen_q, q.shape[0])
    if call.page_table is not None and call.cache_seqlens is not None:
        capacity = call.page_table.shape[1] * k.shape[1]
        keys = call.cache_seqlens.tolist() if has_values(call.cache_seqlens) else [capacity] * len(queries)
    else:
        keys = [k.shape[1]] if call.cu_seqlens_k is None else _lengths(call.cu_seqlens_k, call.max_seqlen_k, k.shape[0])
    return q.shape[-2] * sum(rows * columns for rows, columns in zip(queries, keys, strict=True))


@register_flop_formula([FORWARD.operator.packet, WITH_MAXIMA.operator.packet], get_raw=True)
def _forward(*arguments: Any, out_val: Any, **_: Any) -> int:
    call = FORWARD.operator.unflatten(arguments)
    return 2 * _scores(call) * (call.q.shape[-1] + out_val[0].shape[-1])


@register_flop_formula(BACKWARD.operator.packet, get_raw=True)
def _backward(*arguments: Any, **_: Any) -> int:
    call = BACKWARD.operator.unflatten(arguments)
    return 2 * _scores(call) * (3 * call.q.shape[-1] + 2 * call.v.shape[-1])


@register_flop_formula(SEGMENT_GEMM.operator.packet, get_raw=True)
def _segment_gemm(x: torch.Tensor, weights: torch.Tensor, *_: Any, **__: Any) -> int:
    return 2 * x.shape[0] * weights.shape[1] * weights.shape[2]
