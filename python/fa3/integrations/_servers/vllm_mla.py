"""Stands in for vLLM's FLASH_ATTN_MLA, and for the FLASH_ATTN that runs MLA's long prefills over expanded heads."""

from typing import Any

import torch
from vllm.v1.attention.backends.mla import flashattn_mla
from vllm.v1.attention.backends.mla.prefill.flash_attn import FlashAttnPrefillBackend

from ..._attention.api import forward
from ..._attention.call import Call
from ..._attention.run import attend
from .kernels import LayerKind, compile_for
from .ragged import attend_ragged
from .vllm_shared import ReadingFp8, Refusing


class Backend(Refusing, flashattn_mla.FlashAttnMLABackend):
    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder


class Builder(flashattn_mla.FlashAttnMLAMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.fa_aot_schedule = False  # our kernels need no plan from the host
        layers, dtype = vllm_config.compilation_config.static_forward_context, vllm_config.model_config.dtype
        compile_for((kind for name in layer_names for kind in layers[name].impl.kinds(dtype)), device)


class Impl(ReadingFp8, flashattn_mla.FlashAttnMLAImpl):
    def kinds(self, dtype: torch.dtype) -> list[LayerKind]:
        latent, expanded = (self.head_size, self.kv_lora_rank), (self.qk_head_dim, self.v_head_dim)
        invariant = self.batch_invariant_enabled
        return [
            LayerKind(dtype, latent, invariant, 16, self._cache_dtype),
            LayerKind(dtype, expanded, invariant, also_dense=True),
        ]

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any) -> Any:
        decode, scale = attn_metadata.decode, layer._k_scale if self._cache_dtype else None
        cache = (kv_c_and_k_pe_cache.view(self._cache_dtype) if self._cache_dtype else kv_c_and_k_pe_cache).unsqueeze(2)
        q, q_tail = q if isinstance(q, tuple) else (q, None)
        call = Call(
            q,
            cache,
            cache.narrow(3, 0, self.kv_lora_rank),
            causal=True,
            softmax_scale=self.scale,
            k_descale=scale,
            v_descale=scale,
            kind="paged",
            cu_seqlens_q=decode.query_start_loc,
            max_seqlen_q=max(decode.max_query_len, 1),
            page_table=decode.block_table,
            cache_seqlens=decode.seq_lens,
            batch_invariant=self.batch_invariant_enabled,
            v_in_k=True,  # which `forward_paged` would have to find out in each call
            q_tail=q_tail,
        )
        return attend(call), None


class Prefill(FlashAttnPrefillBackend):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.flash_attn_varlen_func, self.requires_v_padding = _varlen, False


def _varlen(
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
    return_softmax_lse: bool,
    out: torch.Tensor | None,
    output_scale: None,
    num_splits: int = 0,
) -> Any:
    # A step seldom has two prompts, and a dense call needs no kernel to plan it. Prefill is never in a CUDA graph.
    is_alone = cu_seqlens_q.shape[0] == 2 and max_seqlen_q == q.shape[0] == k.shape[0]
    if causal and is_alone and num_splits != 1 and out is None:
        batch = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)  # quicker than indexing
        results = forward(*batch, causal=True, softmax_scale=softmax_scale, return_lse=return_softmax_lse)
        return (results[0].squeeze(0), results[1].squeeze(0)) if return_softmax_lse else results.squeeze(0)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, num_splits == 1
    return attend_ragged(
        q, k, v, *lengths, softmax_scale=softmax_scale, causal=causal, return_lse=return_softmax_lse, out=out
    )
