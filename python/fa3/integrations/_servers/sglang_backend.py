"""Stands in for the two functions that SGLang's FlashAttentionBackend calls. It keeps its metadata, and its cache."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from ..._attention.api import forward_paged
from ..._attention.call import NO_WINDOW
from ..._base.dtypes import FP8, FP8_STORAGE, SIXTEEN_BITS
from ..._base.sizes import MAX_SMALL_DIM
from ...compat._qv import with_qv
from . import refuse_any
from .kernels import LayerKind, compile_for
from .ragged import attend_ragged


def stand_in(_: None, backend: Any, model_runner: Any, *__: Any, **___: Any) -> None:
    """Runs after the back end's constructor, with its result and its arguments."""
    config, cache = model_runner.model_config, backend.kv_cache_dtype_str
    sees_images_whole = getattr(config.hf_text_config, "use_bidirectional_attention", None) == "vision"
    unsupported = {
        "the fa4 back end": backend.fa_impl_ver != 3,
        f"a cache of {cache}": cache == "mxfp8" or backend.kv_cache_dtype not in (*SIXTEEN_BITS, *FP8_STORAGE),
        "attention in both directions within images": config.is_multimodal and sees_images_whole,
    }
    refuse_any("SGLang", unsupported)
    invariant = backend.num_splits == 1
    functions = {
        "flash_attn_varlen_func": functools.partial(_without_cache, invariant),
        "flash_attn_with_kvcache": functools.partial(_with_cache, invariant),
    }
    backend._get_scheduler_metadata = None  # our kernels need no plan from the host
    if hasattr(backend, "_fa_kernels"):
        backend._fa_kernels = dict.fromkeys((3, 4), tuple(functions.values()))  # 4 is for head dims over 256
    else:  # before 1.0
        vars(backend).update(functions)
        vars(importlib.import_module("sglang.srt.layers.attention.flashattention_backend")).update(functions)
    compile_for(_kinds(backend, model_runner), backend.device)


def _kinds(backend: Any, model_runner: Any) -> Iterator[LayerKind]:
    layer_type = importlib.import_module("sglang.srt.layers.radix_attention").RadixAttention
    modules, dtype, invariant = list(model_runner.model.modules()), model_runner.dtype, backend.num_splits == 1
    has_sinks = any(getattr(module, "sinks", None) is not None for module in modules)  # each call brings its own
    storage = backend.kv_cache_dtype if backend.kv_cache_dtype in FP8_STORAGE and not backend.use_mla else None
    for layer in (module for module in modules if isinstance(module, layer_type)):
        dims = layer.head_dim, layer.v_head_dim
        kind = LayerKind(dtype, dims, invariant, softcap=bool(layer.logit_cap), sinks=has_sinks)
        kind = kind._replace(windowed=layer.sliding_window_size not in (None, -1))
        is_expanded = backend.use_mla and layer.head_dim <= MAX_SMALL_DIM
        if is_expanded or backend.fa_skip_kv_cache:
            yield kind
        if not backend.fa_skip_kv_cache:
            yield (paged := kind._replace(page_size=backend.page_size, cache_dtype=storage))
            if storage:  # SGLang rounds most queries to the cache's dtype
                yield paged._replace(dtype=storage)
                yield paged._replace(dtype=storage, half_output=dtype == torch.float16)


def _descales(given: dict[str, Any], k: torch.Tensor, requests: int) -> dict[str, Any]:
    """Each has one row over and over, but not always as often as the call has requests. 16 bits come with some too."""
    if k.dtype not in FP8_STORAGE:
        return {}
    return {name: descale[:1].expand(requests, -1) for name, descale in given.items() if descale is not None}


def _with_cache(
    invariant: bool,
    *,
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_q: int,
    softmax_scale: float,
    causal: bool,
    qv: torch.Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    return_softmax_lse: bool = False,
    out: torch.Tensor | None = None,
    **others: Any,
) -> Any:
    _refuse_unknown(others)
    q, k_cache, v_cache = with_qv(q, k_cache, v_cache, qv)
    return forward_paged(
        q, k_cache, v_cache, page_table, cache_seqlens,
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q, batch_invariant=invariant, causal=causal,
        softmax_scale=softmax_scale, window_size=window_size, softcap=softcap, sinks=sinks, fp8=q.dtype == FP8,
        return_lse=return_softmax_lse, out=out,
        **_descales({"k_descale": k_descale, "v_descale": v_descale}, k_cache, page_table.shape[0]),
    )  # fmt: skip


def _without_cache(
    invariant: bool,
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    return_softmax_lse: bool = False,
    out: torch.Tensor | None = None,
    **others: Any,
) -> Any:
    _refuse_unknown(others)
    return attend_ragged(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, invariant,
        causal=causal, softmax_scale=softmax_scale, window_size=window_size, softcap=softcap, sinks=sinks,
        return_lse=return_softmax_lse, out=out,
        **_descales({"k_descale": k_descale, "v_descale": v_descale}, k, cu_seqlens_q.shape[0] - 1),
    )  # fmt: skip


# They only tune FlashAttention. `cu_seqlens_k_new` comes with no new keys.
_HINTS = frozenset({"cu_seqlens_k_new", "max_seqlen_k", "num_splits", "pack_gqa", "scheduler_metadata", "ver"})


def _refuse_unknown(arguments: dict[str, Any]) -> None:
    """A model that needs more passes it in every call, and so also in those with which the server warms up."""
    if not _HINTS.issuperset(arguments):
        refuse_any(
            "SGLang", {f"attention with {name}": x is not None for name, x in arguments.items() if name not in _HINTS}
        )
