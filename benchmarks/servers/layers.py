"""One of vLLM's attention layers with its metadata builder, outside an engine. `import_vllm` must come first."""

import itertools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import CacheConfig, CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.attention.backends.mla.flashattn_mla import FlashAttnMLABackend
from vllm.v1.attention.backends.mla.prefill.flash_attn import FlashAttnPrefillBackend

from ..serving_cases import paginate

BLOCK, CONTEXT = 16, 32768
LATENT, ROTARY, EXPANDED = 512, 64, 128  # of MLA
_STORAGE = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int = 1
    dim: int = LATENT + ROTARY  # that is MLA
    window: int | None = None
    sinks: bool = False
    softcap: float | None = None
    cache: str = "auto"
    dtype: torch.dtype = torch.bfloat16

    @property
    def is_latent(self) -> bool:
        return self.dim == LATENT + ROTARY


# The kinds of layer that each cycles through, and how many it has. DeepSeek's heads are shared among eight GPUs.
MODELS = {
    "Llama-8B": ([Shape(32, 8, 128)], 32),
    "gpt-oss-20b": ([Shape(64, 8, 64, window=128, sinks=True), Shape(64, 8, 64, sinks=True)], 24),
    "DeepSeek-V3": ([Shape(16)], 61),
}


def own_backends(shape: Shape) -> dict[str, Any]:
    """The options with which a Layer runs vLLM's FlashAttention, whatever is registered under that name."""
    if shape.is_latent:
        return {"attn_backend": FlashAttnMLABackend, "prefill_backend": FlashAttnPrefillBackend}
    return {"attn_backend": FlashAttentionBackend}


def _config(shape: Shape) -> Any:
    config = VllmConfig(cache_config=CacheConfig(block_size=BLOCK, cache_dtype=shape.cache))
    sizes = {"kv_lora_rank": LATENT, "qk_nope_head_dim": EXPANDED, "qk_rope_head_dim": ROTARY, "v_head_dim": EXPANDED}
    config.model_config = SimpleNamespace(  # a real one would import a whole model
        dtype=shape.dtype,
        max_model_len=CONTEXT,
        **dict.fromkeys(("hf_config", "hf_text_config"), SimpleNamespace(**sizes)),
        get_num_attention_heads=lambda *_: shape.heads,
        get_num_kv_heads=lambda *_: shape.kv_heads,
        get_head_size=lambda: shape.dim,
        rswa_window=None,
        use_mla=shape.is_latent,
        **dict.fromkeys(("is_mm_prefix_lm", "is_diffusion", "is_hybrid", "enable_return_routed_experts"), False),
    )
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.max_cudagraph_capture_size = 512
    return config


class Step:
    """A batch of noise, and a cache that holds its keys. Under MLA the requests with few queries must come first."""

    def __init__(self, shape: Shape, queries: list[int], keys: list[int], device: str, scale: float = 1.0) -> None:
        def noise(tokens: int, *rest: int) -> torch.Tensor:
            return torch.randn(tokens, *rest, device=device, dtype=shape.dtype)

        self.queries, self.keys, self.q = queries, keys, noise(sum(queries), shape.heads, shape.dim)
        self.offsets = torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32, device=device)
        self.lengths = torch.tensor(keys, dtype=torch.int32, device=device)
        storage = _STORAGE.get(shape.cache, shape.dtype)
        rows = noise(sum(keys), shape.kv_heads, shape.dim * (1 if shape.is_latent else 2)).to(storage)
        self.rows = rows.to(shape.dtype) * scale  # what the cache stands for: K, and then V unless that is shared
        (cache,), (table,) = paginate(rows[None], self.lengths, BLOCK)
        self.table = torch.nn.functional.pad(table.clamp(min=0), (0, CONTEXT // BLOCK - table.shape[1]))
        cache = cache[:, :, 0] if shape.is_latent else cache.transpose(1, 2)
        self.cache, self.out = cache.view(torch.uint8) if storage.itemsize == 1 else cache, torch.empty_like(self.q)
        if shape.is_latent:
            self.absorbed = tuple(part.contiguous() for part in self.q.split((LATENT, ROTARY), 2))
            dims = EXPANDED + ROTARY, EXPANDED + ROTARY, EXPANDED
            self.expanded = [noise(sum(queries), shape.heads, dim) for dim in dims]

    def common_metadata(self, causal: bool | torch.Tensor = True) -> Any:
        return CommonAttentionMetadata(
            query_start_loc=self.offsets,
            query_start_loc_cpu=self.offsets.cpu(),
            seq_lens=self.lengths,
            seq_lens_cpu_upper_bound=self.lengths.cpu(),
            num_reqs=len(self.keys),
            num_actual_tokens=sum(self.queries),
            max_query_len=max(self.queries),
            max_seq_len=max(self.keys),
            block_table_tensor=self.table,
            slot_mapping=self.lengths.new_full((sum(self.queries),), -1, dtype=torch.int64),
            causal=causal,
        )


class Layer:
    def __init__(self, shape: Shape, device: str, **options: Any) -> None:
        """vLLM chooses the back end, unless `options` name one."""
        self.shape, self.config = shape, _config(shape)
        self.sinks = torch.linspace(-1, 6, shape.heads, device=device).to(shape.dtype) if shape.sinks else None
        options |= {"cache_config": self.config.cache_config, "prefix": "layers.0.attention"}
        with set_current_vllm_config(self.config), set_default_torch_dtype(shape.dtype), torch.device(device):
            self.module = self._latent(options) if shape.is_latent else self._plain(options)
        self.device = torch.device(device)

    def _plain(self, options: dict[str, Any]) -> Any:
        shape = self.shape
        options |= {"logits_soft_cap": shape.softcap, "per_layer_sliding_window": shape.window, "sinks": self.sinks}
        return Attention(shape.heads, shape.dim, 1 / math.sqrt(shape.dim), shape.kv_heads, **options)

    def _latent(self, options: dict[str, Any]) -> Any:
        sizes = EXPANDED, ROTARY, EXPANDED, None, LATENT
        heads, scale, prefill = self.shape.heads, 1 / math.sqrt(EXPANDED + ROTARY), options.pop("prefill_backend", None)
        module = MLAAttention(heads, scale, *sizes, torch.nn.Identity(), **options)
        module.impl.dcp_world_size = 1  # as the layer's first call would set it
        if prefill:
            module.prefill_backend = prefill(heads, scale, LATENT, EXPANDED, ROTARY, EXPANDED, self.config)
        return module

    def new_builder(self) -> Any:
        with set_current_vllm_config(self.config):
            builder = self.module.attn_backend.get_builder_cls()
            return builder(self._cache_spec(), [self.module.layer_name], self.config, self.device)

    def _cache_spec(self) -> Any:
        if hasattr(self.module, "get_kv_cache_spec"):  # before 0.36
            return self.module.get_kv_cache_spec(self.config)
        return self.module.get_kv_cache_config(self.config).spec

    def attend(self, step: Step, metadata: Any) -> list[torch.Tensor]:
        """The output; under MLA, those of the absorbed and of the expanded requests."""
        module, impl = self.module, self.module.impl
        if not self.shape.is_latent:
            return [impl.forward(module, step.q, step.q, step.q, step.cache, metadata, step.out)]
        results, split = [], metadata.num_decode_tokens
        if metadata.num_decodes:
            results.append(impl.forward_mqa(tuple(q[:split] for q in step.absorbed), step.cache, metadata, module)[0])
        if metadata.num_prefills:
            inputs = (each[split:] for each in step.expanded)
            results.append(metadata.prefill.prefill_backend.run_prefill_new_tokens(*inputs, False))
        return results
