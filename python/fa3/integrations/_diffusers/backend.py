"""fa3 as a back end of diffusers' dispatcher, with the two passes that its context parallelism runs on each shard."""

import functools
from typing import Any

import torch
from diffusers.models import attention_dispatch as dispatch

from ..._attention.call import Call
from ..._attention.gradients import BACKWARD
from ..._attention.run import FORWARD, attend, taken_apart
from ..._base.signature import changed
from .sdpa import sdpa_call


@functools.cache
def backend(fp8: bool) -> Any:
    """The names are an enumeration, so this adds a member."""
    names, name = dispatch.AttentionBackendName, "fa3_fp8" if fp8 else "fa3"
    member = str.__new__(names, name)
    member._name_, member._value_ = name.upper(), name
    names._value2member_map_[name] = names._member_map_[name.upper()] = member
    register = dispatch._AttentionBackendRegistry.register(member, supports_context_parallel=True)
    register(functools.partial(_attention, fp8))
    return member


def _attention(
    fp8: bool,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """Takes and returns `(batch, seq, heads, dim)`, and the LSE as `(batch, seq, heads)`."""
    if attn_mask is not None and attn_mask.ndim == 2 and len(attn_mask) == len(query):
        is_sharded = _parallel_config is not None  # a rank may have the mask of all keys
        attn_mask = attn_mask[:, None, None] if is_sharded or attn_mask.shape[1] == key.shape[1] else attn_mask
    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse)
    if (sharding := getattr(_parallel_config, "context_parallel_config", None)) is not None:
        if sharding.ring_degree > 1 and (attn_mask is not None or dropout_p):
            raise NotImplementedError(
                "attn_mask or dropout_p is given, but diffusers' ring would use one shard's for all; use ulysses_degree"
            )
        passes = {"forward_op": functools.partial(_forward_on_shard, fp8), "backward_op": _backward_on_shard}
        return dispatch._templated_context_parallel_attention(*arguments, **passes, _parallel_config=_parallel_config)
    if (call := _call(*arguments[:-1])) is None:
        return dispatch._native_attention(*arguments)
    results = attend(changed(call, fp8=fp8, return_lse=return_lse))
    return tuple(x.transpose(1, 2) for x in results) if return_lse else results.transpose(1, 2)


def _call(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any) -> Call | None:
    return sdpa_call(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), *rest)


def _forward_on_shard(
    fp8: bool, ctx: Any, *arguments: Any, _save_ctx: bool = True, _parallel_config: Any = None
) -> Any:
    *arguments, return_lse = arguments  # type: ignore[assignment]
    if (call := _call(*arguments)) is None:
        raise NotImplementedError("context parallelism on fa3 takes 16-bit tensors with head dims up to 256")
    call = taken_apart(changed(call, fp8=fp8, return_lse=True))
    out, lse = (x.transpose(1, 2) for x in FORWARD.execute(call))
    if _save_ctx:
        ctx.save_for_backward(*(x.transpose(1, 2) for x in call[:3]), out, lse)
        ctx.fa3_call = changed(call, q=None, k=None, v=None)
    return (out, lse) if return_lse else out


def _backward_on_shard(ctx: Any, dout: torch.Tensor, *_: Any, **merged: Any) -> tuple[torch.Tensor, ...]:
    """The ring passes each shard's K and V, and the output and the LSE over all of them."""
    if merged and ctx.fa3_call.fp8:
        raise NotImplementedError("fp8 is on, but fa3 has no gradients for it in diffusers' ring; use ulysses_degree")
    saved = dict(zip(("query", "key", "value", "out", "lse"), ctx.saved_tensors, strict=True))
    q, k, v, out, lse = (merged.get(name, tensor).transpose(1, 2) for name, tensor in saved.items())
    call = changed(ctx.fa3_call, q=q, k=k, v=v, out=out, lse=lse.float(), dout=dout.transpose(1, 2))
    return tuple(x.transpose(1, 2) for x in BACKWARD.execute(call)[:3])
