"""Stands in for vLLM's FLASH_ATTN. vLLM still builds the metadata, and writes the cache."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, MultipleOf
from vllm.v1.attention.backends import flash_attn

from ..._attention.api import forward_paged
from ..._attention.call import NO_WINDOW
from ..._base.sizes import MAX_VALUE_DIM
from ..._operations.merge import merge_states
from . import refuse_any
from .kernels import LayerKind, compile_for
from .ragged import attend_ragged
from .vllm_shared import ReadingFp8, Refusing


class Backend(Refusing, flash_attn.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= MAX_VALUE_DIM


class Builder(flash_attn.FlashAttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.aot_schedule = False  # our kernels need no plan from the host
        layers, model = vllm_config.compilation_config.static_forward_context, vllm_config.model_config
        compile_for((layers[name].impl.kind(model.dtype, model.is_diffusion) for name in layer_names), device)


class Impl(ReadingFp8, flash_attn.FlashAttentionImpl):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._is_encoder = self.attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.vllm_flash_attn_version = 3  # with 4, vLLM would compile that library's kernels too

    def kind(self, dtype: torch.dtype, causal_by_request: bool) -> LayerKind:
        cache = (0, None) if self._is_encoder else (16, self._cache_dtype)
        options = self.sliding_window != NO_WINDOW, bool(self.logits_soft_cap), self.sinks is not None
        dims = self.head_size, self.head_size
        return LayerKind(dtype, dims, self.batch_invariant_enabled, *cache, *options, causal_by_request)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Tokens past the last request's are padding, and get zeros."""
        if output_scale is not None or output_block_scale is not None:
            refuse_any("vLLM", {"a quantised output": True})
        if attn_metadata is None:  # a run that only measures memory
            return output.zero_()
        offsets, longest = attn_metadata.query_start_loc, attn_metadata.max_query_len
        options = {"softmax_scale": self.scale, "softcap": self.logits_soft_cap, "sinks": self.sinks, "out": output}
        if self._is_encoder:
            lengths = offsets, offsets, longest, longest, self.batch_invariant_enabled
            return attend_ragged(query, key, value, *lengths, window_size=self.sliding_window, **options)
        if self._cache_dtype:
            kv_cache = kv_cache.view(self._cache_dtype)
        caches = kv_cache.transpose(1, 2).split_with_sizes((self.head_size, self.head_size), 3)
        options["batch_invariant"] = self.batch_invariant_enabled
        table = attn_metadata.block_table
        if getattr(attn_metadata, "use_cascade", False):
            return self._cascade(layer, query, caches, table, attn_metadata, options)
        options |= {"causal": attn_metadata.causal, "window_size": self._window(attn_metadata)}
        return self._attend(layer, query, caches, table, attn_metadata.seq_lens, offsets, longest, options)

    def _window(self, metadata: Any) -> tuple[int, int]:
        """A request that is not causal sees as far ahead as back."""
        window = self.sliding_window
        if window == NO_WINDOW or metadata.causal is True or window[1] != 0:
            return window
        return window[0], window[0]

    def _attend(
        self,
        layer: Any,
        query: torch.Tensor,
        caches: Any,
        table: torch.Tensor,
        lengths: torch.Tensor,
        offsets: torch.Tensor,
        longest: int,
        options: dict[str, Any],
    ) -> Any:
        if self._cache_dtype:
            k_descale, v_descale = (_descale(scale, table.shape[0]) for scale in (layer._k_scale, layer._v_scale))
            options = options | {"k_descale": k_descale, "v_descale": v_descale}
        return forward_paged(
            query, caches[0], caches[1], table, lengths, cu_seqlens_q=offsets, max_seqlen_q=longest, **options
        )

    def _cascade(
        self, layer: Any, query: torch.Tensor, caches: Any, table: torch.Tensor, metadata: Any, options: dict[str, Any]
    ) -> torch.Tensor:
        """The prefix that all requests share is read once, by all their queries as one request."""
        output, options["return_lse"] = options.pop("out"), True
        shared = table[:1], metadata.prefix_kv_lens, metadata.cu_prefix_query_lens, metadata.num_actual_tokens
        later_pages = table[:, metadata.common_prefix_len // caches[0].shape[1] :]
        own = later_pages, metadata.suffix_kv_lens, metadata.query_start_loc, metadata.max_query_len
        prefix = self._attend(layer, query, caches, *shared, options)
        suffix = self._attend(layer, query, caches, *own, options | {"causal": True, "sinks": None})
        return output.copy_(merge_states(*zip(prefix, suffix, strict=True))[0])


def _descale(scale: torch.Tensor, requests: int) -> torch.Tensor:
    """A layer has one scale, or one for each KV head."""
    return scale if scale.numel() == 1 else scale.expand(requests, -1)
