"""Every implementation as functions of packed Q, K and V. One may offer several forms, of which the fastest counts."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fa3

from ..contenders import upstream_interface
from ..features import FLEX_OPTIONS
from ..shapes import FP8
from .data import Data

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _flash_style(data: Data, dense: Any, ragged: Any, unbounded: int | None = -1, **options: Any) -> Attend:
    """For the libraries that share FlashAttention's pair of functions."""
    case = data.case
    window = (case.window - 1, 0) if case.window else (unbounded, unbounded)
    options |= {"causal": case.causal, "window_size": window, "deterministic": case.deterministic}
    if case.dropout:  # a library that has none refuses the name
        options["dropout_p"] = case.dropout
    if case.is_dense:
        return lambda *inputs: dense(*map(data.batched, inputs), **options)
    options |= {"cu_seqlens_q": data.q_offsets, "cu_seqlens_k": data.k_offsets}
    return partial(ragged, max_seqlen_q=max(case.queries), max_seqlen_k=max(case.keys), **options)


def _on_pages(data: Data, function: Any, **options: Any) -> Attend:
    options |= {"page_table": data.table, "causal": data.case.causal}
    if data.case.ragged:
        options |= {"cu_seqlens_q": data.q_offsets, "max_seqlen_q": max(data.case.queries)}
    return lambda q, *_: function(q if data.case.ragged else data.batched(q), data.k_cache, data.v_cache, **options)


def _ours(data: Data) -> Iterator[Attend]:
    if data.case.top_k:
        yield lambda q, *_: fa3.forward_sparse(q, data.k_cache, data.v_cache, data.indices)
    elif data.case.page_size:
        yield _on_pages(data, fa3.forward_paged, cache_seqlens=data.lengths, fp8=data.case.dtype == FP8)
    else:
        yield _flash_style(
            data, fa3.forward, fa3.forward_varlen, mask=data.pattern and data.pattern.for_fa3(), bias=data.bias
        )


def _fa4(data: Data) -> Iterator[Attend]:
    if data.pattern or data.case.learned_bias or data.case.top_k:
        return
    fa4 = importlib.import_module("flash_attn.cute")
    for splits in (1,) if data.case.train else (1, 0):  # 0 lets it choose
        if data.case.page_size:
            attend = _on_pages(data, fa4.flash_attn_varlen_func, seqused_k=data.lengths, num_splits=splits)
        else:
            attend = _flash_style(data, fa4.flash_attn_func, fa4.flash_attn_varlen_func, None, num_splits=splits)
        yield partial(lambda attend, *inputs: attend(*inputs)[0], attend)


def _with_qv(upstream: Any, data: Data) -> Iterator[Attend]:
    """MLA, over the pages and over contiguous keys."""
    case, rotary = data.case, slice(data.case.value_dim, None)
    q, qv, k = data.q[..., rotary], data.q[..., : case.value_dim], data.k[..., rotary]
    options = {"qv": data.batched(qv), "cache_seqlens": data.lengths, "page_table": data.table, "causal": case.causal}
    caches = data.k_cache[..., rotary], data.v_cache
    yield lambda *_: upstream.flash_attn_with_kvcache(data.batched(q), *caches, **options)
    for splits in (1, 0):
        functions = upstream.flash_attn_func, upstream.flash_attn_varlen_func
        attend = _flash_style(data, *functions, qv=data.batched(qv) if case.is_dense else qv, num_splits=splits)
        yield partial(lambda attend, *_: attend(q, k, data.v), attend)


def _upstream(data: Data) -> Iterator[Attend]:
    upstream = upstream_interface()
    if data.pattern or data.case.learned_bias or (data.case.train and upstream.__name__ == "fa3_fwd_interface"):
        return
    if data.case.latent:
        yield from () if data.case.storage == FP8 else _with_qv(upstream, data)
        return
    # These read contiguous keys even where the case has pages, as a build may leave pages out.
    forms = [
        _flash_style(data, upstream.flash_attn_func, upstream.flash_attn_varlen_func, num_splits=splits)
        for splits in (1, 0)
    ]
    if data.case.page_size:
        forms.append(_on_pages(data, upstream.flash_attn_with_kvcache, cache_seqlens=data.lengths))
    if data.case.dtype == data.case.storage:
        yield from forms
    else:  # an FP8 cache needs FP8 queries, and their conversion is not timed
        q = data.q.to(data.case.storage)
        yield from (partial(lambda attend, _, k, v: attend(q, k, v), attend) for attend in forms)


def _flashinfer(data: Data) -> Iterator[Attend]:
    """Its MLA kernels alone, as each of its modules takes minutes to compile. Its plan is not timed."""
    case = data.case
    if not case.latent or case.top_k:
        return
    wrapper = importlib.import_module("flashinfer.mla").BatchMLAPagedAttentionWrapper
    counts = (data.lengths + case.page_size - 1) // case.page_size
    pages = data.table[torch.arange(data.table.shape[1], device=counts.device) < counts[:, None]]
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    dims = case.value_dim, case.dim - case.value_dim
    q, cache = [part.contiguous() for part in data.q.split(dims, 2)], data.k_cache[:, :, 0].split(dims, 2)
    scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if case.storage == FP8 else {}
    for backend in ("fa3", "fa2"):
        planned = wrapper(data.q.new_empty(2**28, dtype=torch.uint8), backend=backend)
        lengths = data.q_offsets, offsets, pages, data.lengths
        planned.plan(*lengths, case.heads, *dims, case.page_size, case.causal, case.dim**-0.5, case.dtype, case.storage)
        yield partial(lambda planned, *_: planned.run(*q, *cache, **scales), planned)


def _sdpa(backend: SDPBackend, data: Data) -> Iterator[Attend]:
    case = data.case

    def attend(repeats: int, *inputs: Tensor) -> Tensor:
        q, k, v = (data.batched(tensor).transpose(1, 2) for tensor in inputs)
        if repeats > 1:
            k, v = (tensor.repeat_interleave(repeats, dim=1) for tensor in (k, v))
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, data.bias, dropout_p=case.dropout, is_causal=case.causal, enable_gqa=q.shape[1] != k.shape[1]
            ).transpose(1, 2)

    if case.even and not case.window and not case.page_size and not data.pattern:
        # Repeated KV heads serve a back end that has no groups, and can give a backward pass more to run at once.
        yield from (partial(attend, repeats) for repeats in sorted({1, case.heads // case.kv_heads}))


def _flex(data: Data) -> Iterator[Attend]:
    case = data.case
    if case.page_size or case.dropout:
        return
    sequence_of = torch.repeat_interleave(data.lengths)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return case.sees(query, key) if case.even else case.sees(query, key) & (sequence_of[query] == sequence_of[key])

    blocks, length = None, case.keys[0] if case.even else sum(case.keys)
    if data.pattern:
        blocks = data.pattern.for_flex()
    elif case.causal or not case.even:
        blocks = create_block_mask(visible, None, None, length, length, data.q.device)
    table: Any = data.bias

    def add_bias(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + table[0, head, query, key]

    hook = add_bias if case.learned_bias else None
    torch.compiler.reset()
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attend(options: dict[str, Any], *inputs: Tensor) -> Tensor:
        q, k, v = ((data.batched(tensor) if case.even else tensor[None]).transpose(1, 2) for tensor in inputs)
        grouped = case.heads != case.kv_heads
        return compiled(q, k, v, hook, blocks, enable_gqa=grouped, kernel_options=options).transpose(1, 2)

    for options in FLEX_OPTIONS:  # its tiles are for the forward kernel
        yield partial(attend, {key if key == "USE_TMA" else f"fwd_{key}": value for key, value in options.items()})


PEERS: dict[str, Callable[[Data], Iterator[Attend]]] = {
    "fa4": _fa4,
    "upstream": _upstream,
    "flashinfer": _flashinfer,
    "cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "efficient": partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "flex": _flex,
}
CONTENDERS = {"fa3": _ours, **PEERS}


def step(attend: Attend, data: Data) -> list[Tensor]:
    """The output; in training, also the gradients of Q, K, V and any bias."""
    inputs = [tensor.detach().requires_grad_(data.case.train) for tensor in (data.q, data.k, data.v)]
    out = attend(*inputs)
    leaves = inputs if data.bias is None else [*inputs, data.bias]
    gradients = torch.autograd.grad(out, leaves, data.dout.view(out.shape)) if data.case.train else ()
    return [out.detach(), *gradients]
