"""Upstream's ways to lay out a batch without a cache, as one call of fa3's, forward or backward."""

from typing import Any, NamedTuple

import torch

from .._attention.call import Call
from .._attention.gradients import BACKWARD
from .._attention.run import FORWARD, attend, taken_apart
from .._base.checks import check_rank, check_same_device, check_tensor, check_writable
from .._base.dtypes import FP8
from .._base.offsets import check_longest, check_offset_tensor, check_offset_values
from .._base.signature import changed
from .._base.torch_private import is_intercepted
from ._alibi import alibi, check_slopes
from ._arguments import (
    as_dense,
    as_length,
    check_like,
    check_per_sequence,
    check_range,
    checks_values,
    descales_of_parts,
    even_offsets,
)
from ._no_gradients import run_without_gradients, wanting_gradients
from ._parts import Side, cut_into_chunks, cut_off_unused


class Layout(NamedTuple):
    """Of the queries or the keys, as the caller gave it."""

    offsets: Any = None  # None is dense
    longest: Any = None
    used: Any = None
    leftpad: Any = None


DENSE = Layout()


def make_call(
    inputs: tuple[Any, Any, Any],
    options: dict[str, Any],
    queries: Layout = DENSE,
    keys: Layout = DENSE,
    chunk: int = 0,
    slopes: Any = None,
) -> Call:
    """Dense tensors are flattened if it takes a ragged call to say what is asked."""
    (q, k, v), is_dense = inputs, queries.offsets is None
    is_whole = not chunk and queries.used is None and keys.used is None and keys.leftpad is None
    if is_whole and is_dense == (keys.offsets is None):
        if not is_dense:
            options = {**options, "kind": "ragged", "cu_seqlens_q": queries.offsets, "cu_seqlens_k": keys.offsets}
            options.update(max_seqlen_q=as_length(queries.longest), max_seqlen_k=as_length(keys.longest))
        if slopes is None:
            return Call(q, k, v, **options)
    q_side, k_side = _check_sides(inputs, queries, keys)
    batch = len(q_side.used)
    slopes = None if slopes is None else check_slopes(slopes, batch, q)
    if is_whole and is_dense == (keys.offsets is None):
        surplus = k.shape[1] - q.shape[1] if is_dense else k_side.used - q_side.used
        return Call(q, k, v, score_mod=alibi(slopes, surplus), **options)
    q, k, v = (x.flatten(0, -3) for x in inputs)
    parts = cut_into_chunks(q_side, k_side, chunk, len(k)) if chunk and batch else cut_off_unused(q_side, k_side)
    options = {**options, **descales_of_parts(options, parts.owners, batch)}
    # A bound need not hold for what is left over.
    if queries.used is None and not chunk:
        options["max_seqlen_q"] = inputs[0].shape[1] if is_dense else as_length(queries.longest)
    if keys.used is None and keys.leftpad is None:
        options["max_seqlen_k"] = inputs[1].shape[1] if keys.offsets is None else as_length(keys.longest)
    if slopes is not None:
        options["score_mod"] = alibi(slopes[parts.owners], parts.k_offsets.diff() - parts.q_offsets.diff())
    return Call(q, k, v, kind="ragged", cu_seqlens_q=parts.q_offsets, cu_seqlens_k=parts.k_offsets, **options)


def _check_sides(inputs: tuple[Any, Any, Any], queries: Layout, keys: Layout) -> tuple[Side, Side]:
    for name, tensor, layout in zip("qkv", inputs, (queries, keys, keys), strict=True):
        check_tensor(name, tensor, differentiable=True)
        check_rank(name, tensor.shape, layout.offsets is not None)
    q, k, v = inputs
    if k.shape[:-2] != v.shape[:-2]:
        raise ValueError(f"k and v have shapes {tuple(k.shape)} and {tuple(v.shape)}, but must have one length")
    check_same_device("k", k.device, q.device)
    sides = _check_side("q", q, queries), _check_side("k", k, keys)
    if len(sides[0].used) != len(sides[1].used):
        name = "k" if keys.offsets is None else "cu_seqlens_k"
        raise ValueError(f"{name} has a batch of {len(sides[1].used)}, but must have q's, {len(sides[0].used)}")
    return sides


def _check_side(side: str, tokens: torch.Tensor, layout: Layout) -> Side:
    offsets, longest, used, leftpad = layout
    if offsets is None:
        offsets = even_offsets(len(tokens), tokens.shape[1], tokens.device)
    else:
        check_offset_tensor(f"cu_seqlens_{side}", offsets, tokens, side)
        if not torch.compiler.is_compiling():  # which may not know it
            check_longest(f"max_seqlen_{side}", as_length(longest))
        if checks_values(offsets):
            check_offset_values(f"cu_seqlens_{side}", offsets.tolist(), side, len(tokens))
    for name, counts in ((f"seqused_{side}", used), (f"leftpad_{side}", leftpad)):
        if counts is not None:
            check_per_sequence(name, counts, len(offsets) - 1, offsets.device)
            if checks_values(offsets):
                check_range(name, counts, offsets.diff())
    whole = Side.of(offsets, used)
    return whole if leftpad is None else whole.skipping(leftpad)


def run_forward(call: Call, q: Any) -> Any:
    """The output, or that and the LSE, laid out as the caller's `q` is."""
    if getattr(q, "dtype", None) == FP8 and (wanting := wanting_gradients(call.q, call.k, call.v)):
        return run_without_gradients(lambda: run_forward(call, q), wanting, "FP8 inputs")
    results = attend(call)
    if call.q is q or q.ndim == 3:
        return results
    return as_dense(results, q) if call.return_lse else results.unflatten(0, q.shape[:2])


@torch.no_grad()
def run_backward(
    call: Call, inputs: tuple[Any, Any, Any], out: Any, lse: Any, dout: Any, into: tuple[Any, ...]
) -> None:
    """Writes dQ, dK and dV `into` the caller's tensors. `out` and `lse` may cover more keys than the call has."""
    call = taken_apart(call)
    if not is_intercepted():  # sizes may then be symbolic, and the operator checks them
        FORWARD.check_ahead(call)
    q, _, v = inputs
    if call.cu_seqlens_q is not None and call.cu_seqlens_k is not None and checks_values(q):
        for side, offsets, tokens in (("q", call.cu_seqlens_q, call.q), ("k", call.cu_seqlens_k, call.k)):
            check_offset_values(f"cu_seqlens_{side}", offsets.tolist(), side, len(tokens))
    if q.dtype == FP8:
        raise NotImplementedError("q is in FP8, but fa3 has no gradients for FP8 inputs")
    for name, tensor in (("out", out), ("dout", dout)):
        check_like(name, tensor, (*q.shape[:-1], v.shape[-1]), q.dtype, q.device)
    check_like("softmax_lse", lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]), torch.float32, q.device)
    for name, tensor, like in zip(("dq", "dk", "dv"), into, inputs, strict=True):
        if tensor is not None:
            check_like(name, tensor, like.shape, like.dtype, q.device)
            check_writable(name, tensor.shape, tensor.stride())
    if q.ndim != call.q.ndim:
        out, dout, lse = out.flatten(0, 1), dout.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    gradients = BACKWARD.execute(changed(call, out=out, lse=lse, dout=dout, return_lse=True))
    for tensor, gradient in zip(into, gradients, strict=False):
        if tensor is not None:
            tensor.copy_(gradient.view(tensor.shape))
