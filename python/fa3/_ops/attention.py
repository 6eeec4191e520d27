"""fa3::attention, for dense and ragged batches, and its backward pass."""

from typing import Any

import torch

from .._calls import Call, differentiate_call, run_call
from .._checks import check_device, check_same_device, check_shape, check_tensor
from .._kernels.common import FP8
from .._ragged import check_longest
from .._transposed_v import TransposedV
from .._validate import check_modes, check_out
from . import arguments

_ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, {arguments.SCHEMA}, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, SymInt[] transposed_shape, bool fp8, bool fast_softmax, "
    "bool deterministic"
)
_SINKS, _TENSORS = 5, 5 + arguments.TENSORS
Tensors = tuple[torch.Tensor, ...]


def _call_of(q_offsets: Any, k_offsets: Any, *rest: Any) -> Call:
    longest_q, longest_k, _, fp8, fast_softmax, deterministic = rest[arguments.COUNT :]
    offsets = None if q_offsets is None else (q_offsets, k_offsets)
    modes = (fp8, fast_softmax, deterministic, True)
    return Call(*arguments.unflatten(rest[: arguments.COUNT]), modes, offsets, (longest_q, longest_k))


@torch.library.custom_op("fa3::attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> Tensors:
    out, lse = run_call(q, k, TransposedV(v, torch.Size(rest[-4])) if rest[-4] else v, None, _call_of(*rest))
    return out.detach(), lse.detach()  # autograd must not take a ragged result for a view


@_attention.register_fake
def _(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any) -> Tensors:
    return arguments.empty_results(q, (rest[-4] or v.shape)[-1])


@torch.library.custom_op(
    "fa3::attention_backward",
    mutates_args=(),
    schema=f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def _attention_backward(
    dout: torch.Tensor, dlse: torch.Tensor | None, out: torch.Tensor, lse: torch.Tensor, *rest: Any
) -> Tensors:
    return tuple(differentiate_call((*rest[:3], dout, out), lse, dlse, _call_of(*rest[3:])))


@_attention_backward.register_fake
def _(dout: torch.Tensor, dlse: torch.Tensor | None, out: torch.Tensor, lse: torch.Tensor, *rest: Any) -> Tensors:
    return *(x.new_empty(x.shape) for x in rest[:3]), lse.new_empty(0 if rest[_SINKS] is None else rest[_SINKS].shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_TENSORS], *inputs[_TENSORS])
    ctx.constants = inputs[_TENSORS + 1 :]


def _backward(ctx: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    sinks, captured = tensors[_SINKS], tensors[_TENSORS:]
    dout = torch.zeros_like(out) if dout is None else dout
    *dqkv, dsinks = _attention_backward(dout, dlse, out, lse, *tensors[:_TENSORS], captured, *ctx.constants)
    results: list[Any] = [*dqkv, None, None, None if sinks is None else dsinks.to(sinks.dtype)]
    # An empty list counts as a list of tensors.
    unused: Any = ([] if isinstance(each, list) and not each else None for each in ctx.constants)
    return *results, *[None] * (_TENSORS - len(results)), [None] * len(captured), *unused


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError("fa3's attention has no second derivative: its backward pass cannot be differentiated")


_attention.register_autograd(_backward, setup_context=_save)
_attention_backward.register_autograd(_refuse_second_derivative)


def _operands(q: Any, k: Any, v: Any, call: Call) -> tuple[Any, ...]:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if call.offsets is not None or name != "v" or not isinstance(v, TransposedV):
            check_tensor(name, tensor, differentiable=getattr(tensor, "dtype", None) != FP8)
        check_shape(name, tensor.shape, call.offsets is not None)
        check_same_device(name, tensor.device, q.device)
    check_device("q", q.device)
    check_modes(q.dtype, *call.modes)
    if q.dtype == FP8 and call.options[3] is not None:
        check_tensor("sinks", call.options[3])
    if call.offsets is not None:
        for side, offsets, longest in zip("qk", call.offsets, call.longest, strict=True):
            check_tensor(f"cu_seqlens_{side}", offsets)
            check_same_device(f"cu_seqlens_{side}", offsets.device, q.device)
            check_longest(f"max_seqlen_{side}", longest)
    values, transposed_shape = (v._data, list(v.shape)) if isinstance(v, TransposedV) else (v, [])
    options = arguments.flatten(call.options, call.softmax_scale, call.descales, q.device)
    return (q, k, values, *(call.offsets or (None, None)), *options, *call.longest, transposed_shape, *call.modes[:3])


def call_operator(q: Any, k: Any, v: Any, out: Any, call: Call) -> Any:
    operands = _operands(q, k, v, call)
    if out is not None and torch.is_grad_enabled():
        check_out(out, q, v.shape[-1])
        if any(getattr(tensor, "requires_grad", False) for tensor in (q, k, v, call.options[3])):
            raise NotImplementedError("out is given, but an input requires a gradient; use the returned tensor instead")
    return arguments.deliver(_attention(*operands), q, out, call.modes[3])
