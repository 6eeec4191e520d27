"""fa3::paged_attention and fa3::append_kv. They have no backward pass."""

from typing import Any

import torch

from .._append import run_append_call
from .._checks import check_flag, check_shape, check_tensor
from .._paged_call import PagedCall, check_splitting, run_paged_call
from .._ragged import check_longest
from . import arguments

_CACHE_NAMES = ("k_cache", "v_cache", "page_table", "cache_seqlens")


@torch.library.custom_op(
    "fa3::paged_attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor cache_seqlens, Tensor? cu_seqlens_q, "
    f"SymInt? max_seqlen_q, SymInt num_splits, bool batch_invariant, {arguments.SCHEMA}) -> (Tensor, Tensor)",
)
def _paged_attention(q: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    offsets, longest, num_splits, batch_invariant = rest[4:8]
    call = PagedCall(offsets, longest, num_splits, batch_invariant, *arguments.unflatten(rest[8:]), True)
    out, lse = run_paged_call(q, rest[:4], None, call)
    return out, lse


@_paged_attention.register_fake
def _(q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, *_rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return arguments.empty_results(q, v_cache.shape[-1])


def _check_tensors(names: tuple[str, ...], tensors: tuple[Any, ...], optional: bool = False) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is not None or not optional:
            check_tensor(name, tensor)


def call_paged_operator(q: Any, cache: tuple[Any, ...], out: Any, call: PagedCall) -> Any:
    _check_tensors(("q", *_CACHE_NAMES), (q, *cache))
    _check_tensors(("cu_seqlens_q", "sinks"), (call.offsets, call.options[3]), optional=True)
    check_shape("q", q.shape, call.offsets is not None)
    check_longest("max_seqlen_q", call.longest)
    check_splitting(call.num_splits, call.batch_invariant)
    check_flag("return_lse", call.return_lse)
    options = arguments.flatten(call.options, call.softmax_scale, call.descales, q.device)
    results = _paged_attention(q, *cache, call.offsets, call.longest, call.num_splits, call.batch_invariant, *options)
    return arguments.deliver(results, q, out, call.return_lse)


@torch.library.custom_op("fa3::append_kv", mutates_args=("k_cache", "v_cache"))
def _append_kv(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    k_factor: float | None,
    v_factor: float | None,
) -> None:
    descales = (k_factor if k_descale is None else k_descale, v_factor if v_descale is None else v_descale)
    run_append_call((k, v), (k_cache, v_cache), page_table, cache_seqlens, cu_seqlens, descales)


def call_append_operator(
    sources: tuple[Any, Any], caches: tuple[Any, Any], table: Any, lengths: Any, offsets: Any, descales: tuple[Any, Any]
) -> None:
    _check_tensors(("k", "v", *_CACHE_NAMES), (*sources, *caches, table, lengths))
    _check_tensors(("cu_seqlens",), (offsets,), optional=True)
    _append_kv(
        *sources,
        *caches,
        table,
        lengths,
        offsets,
        *arguments.split_descales(("k_descale", "v_descale"), descales, table.device),
    )
