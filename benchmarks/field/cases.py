"""The shapes of real models."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..shapes import FP8

_DOCUMENTS = (5213, 33, 1200, 700, 2900, 411, 1800, 3000, 150, 977)


@dataclass(frozen=True)
class Case:
    title: str
    queries: tuple[int, ...]  # of each sequence
    keys: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    value_dim: int = 128
    causal: bool = True  # aligned to the bottom right
    window: int = 0  # how many keys a causal query sees, its own among them; 0 is all
    ragged: bool = False  # whether the sequences come packed end to end
    train: bool = False
    deterministic: bool = False
    dropout: float = 0.0  # only in training
    learned_bias: bool = False  # of each head, query and key, and shared by the batch; only in training
    documents: tuple[int, ...] = ()  # the lengths of those in one sequence, which a causal mask keeps apart
    block_share: float = 0.0  # of each head's 128 x 128 blocks, that a random mask leaves
    page_size: int = 0  # 0 is no paged cache
    latent: bool = False  # V is the first channels of K, as in MLA
    top_k: int = 0  # how many of its request's keys each query picks at random, from rows of 656 bytes
    dtype: torch.dtype = torch.bfloat16  # of the queries
    storage: torch.dtype = torch.bfloat16  # of the keys and values

    @property
    def even(self) -> bool:
        return len(set(self.queries)) == len(set(self.keys)) == 1

    @property
    def is_dense(self) -> bool:
        return self.even and not self.ragged

    @property
    def kv_bytes(self) -> int:
        return sum(self.keys) * self.kv_heads * (self.dim + self.value_dim * (not self.latent)) * self.storage.itemsize

    @property
    def shape(self) -> str:
        queries, keys = (
            f"{min(each)} to {max(each)}" if len(set(each)) > 1 else each[0] for each in (self.queries, self.keys)
        )
        dims = f"{self.dim}/{self.value_dim}" if self.dim != self.value_dim else self.dim
        lengths = f"{len(self.queries)} x {queries}{f' on {keys}' * (self.queries != self.keys)}"
        return f"{lengths}, {self.heads}/{self.kv_heads}, {dims}{', causal' * self.causal}"

    def sees(self, position: Any, key: Any) -> Any:
        """Whether a query sees a key of its sequence. `position` is that of the query's own key."""
        if not self.causal:
            return key >= 0
        return (key <= position) & (key > position - self.window) if self.window else key <= position


def dense(title: str, batch: int, length: int, heads: int, kv_heads: int, dim: int, **rest: Any) -> Case:
    keys, value_dim = rest.pop("keys", length), rest.pop("value_dim", dim)
    return Case(title, (length,) * batch, (keys,) * batch, heads, kv_heads, dim, value_dim, **rest)


def encoder(title: str, batch: int, length: int, heads: int, dim: int, **rest: Any) -> Case:
    return dense(title, batch, length, heads, heads, dim, causal=False, **rest)


def paged(title: str, batch: int, queries: int, keys: int, heads: tuple[int, int, int], **rest: Any) -> Case:
    return dense(title, batch, queries, *heads, keys=keys, **{"page_size": 16} | rest)


def mla(title: str, batch: int, queries: int, keys: int, heads: int, **rest: Any) -> Case:
    return paged(title, batch, queries, keys, (heads, 1, 576), value_dim=512, latent=True, **{"page_size": 64} | rest)


_LLAMA_HEADS = (32, 8, 128)
_LLAMA = dense("Llama 8k", 1, 8192, *_LLAMA_HEADS)
_PACKED = Case("documents", _DOCUMENTS, _DOCUMENTS, ragged=True)
_DEEPSEEK = dense("DeepSeek", 1, 4096, 128, 128, 192, value_dim=128)
_GPT_OSS = dense("gpt-oss full", 1, 8192, 64, 8, 64)
_GPT_OSS_WINDOW = replace(_GPT_OSS, title="gpt-oss window 128", window=128)
_FLUX = encoder("Flux", 1, 4608, 24, 128)
_VIT = encoder("ViT-B 197", 256, 197, 12, 64)

_TRAINED = [
    _LLAMA,
    dense("Llama 4 x 2k", 4, 2048, *_LLAMA_HEADS),
    dense("Llama, one KV head a GPU", 1, 8192, 8, 1, 128),
    replace(_LLAMA, title="Llama deterministic", deterministic=True),
    _PACKED,
    _DEEPSEEK,
    dense("Gemma", 2, 8192, 8, 4, 256),
    dense("Phi d96", 2, 4096, 32, 32, 96),
    _GPT_OSS,
    _GPT_OSS_WINDOW,
    dense("GPT-2", 32, 1024, 12, 12, 64),
    _FLUX,
    _VIT,
]
GROUPS = {
    "training": [replace(case, train=True) for case in _TRAINED],
    "forward": [
        _LLAMA,
        dense("Llama 2k", 1, 2048, *_LLAMA_HEADS),
        dense("Llama 512", 1, 512, *_LLAMA_HEADS),
        dense("Llama 4k, 4/1 heads", 1, 4096, 4, 1, 128),
        _PACKED,
        _GPT_OSS,
        _GPT_OSS_WINDOW,
        dense("Gemma window 1k", 1, 16384, 8, 4, 256, window=1024),
        dense("Qwen3-Next", 1, 8192, 16, 2, 256),
        _DEEPSEEK,
        _FLUX,
        encoder("Wan cross", 1, 32760, 40, 128, keys=512),
        encoder("SDXL", 2, 4096, 10, 64),
        encoder("SDXL cross", 2, 4096, 10, 64, keys=77),
        encoder("temporal 24", 4096, 24, 10, 64),
        encoder("Swin 49", 4096, 49, 4, 32),
        encoder("BERT 128", 256, 128, 12, 64),
        _VIT,
        encoder("SigLIP d72", 32, 729, 16, 72),
        encoder("Whisper", 16, 1500, 20, 64),
        encoder("Qwen-VL windows", 256, 64, 16, 80, ragged=True),
    ],
    "serving": [
        paged("decode 64 x 4k", 64, 1, 4096, _LLAMA_HEADS),
        paged("decode 256 x 256", 256, 1, 256, _LLAMA_HEADS),
        paged("decode 1 x 32k", 1, 1, 32768, _LLAMA_HEADS),
        paged("decode, 4 queries", 64, 4, 4096, (64, 4, 128)),
        paged("decode, FP8 cache", 64, 1, 4096, _LLAMA_HEADS, storage=FP8),
        paged("decode, 8 queries, FP8 cache", 64, 8, 4096, _LLAMA_HEADS, storage=FP8),
        paged("decode gpt-oss", 64, 1, 8192, (64, 8, 64)),
        paged("decode Gemma", 64, 1, 4096, (8, 4, 256)),
        paged("prefill", 2, 8192, 8192, _LLAMA_HEADS),
        paged("prefill, page 1", 2, 8192, 8192, _LLAMA_HEADS, page_size=1),
        paged("prefill, all FP8", 2, 8192, 8192, _LLAMA_HEADS, storage=FP8, dtype=FP8),
        Case("a 2k chunk with 63 decodes", (2048, *[1] * 63), (6144, *[3000] * 63), ragged=True, page_size=16),
    ],
    "features": [
        encoder("dropout 0.1, BERT", 32, 512, 12, 64, train=True, dropout=0.1),
        encoder("dropout 0.1, 4k", 2, 4096, 16, 128, train=True, dropout=0.1),
        encoder("learned bias, T5", 32, 512, 12, 64, train=True, learned_bias=True),
        encoder("learned bias, pair", 384, 384, 4, 32, train=True, learned_bias=True),
        encoder("document mask", 1, sum(_PACKED.keys), 16, 128, train=True, documents=_PACKED.keys),
        encoder("an eighth of the blocks", 1, 32768, 12, 128, train=True, block_share=1 / 8),
        encoder("an eighth of the blocks, forward", 1, 32768, 12, 128, block_share=1 / 8),
    ],
    "large": [
        encoder("VAE", 1, 16384, 1, 512),
        encoder("VAE, training", 1, 16384, 1, 512, train=True),
        dense("Gemma 4", 1, 8192, 32, 4, 512),
        dense("Gemma 4, training", 1, 4096, 32, 4, 512, train=True),
        paged("decode Gemma 4", 32, 1, 4096, (32, 4, 512)),
        mla("MLA, 16 heads", 128, 1, 4096, 16),
        mla("MLA, 16 heads, page 1", 128, 1, 4096, 16, page_size=1),
        mla("MLA, 16 heads, FP8 cache", 128, 1, 4096, 16, storage=FP8),
        mla("MLA, 32 heads", 128, 1, 4096, 32),
        mla("MLA, 128 heads, 2 queries", 128, 2, 4096, 128),
        mla("MLA, top-k 2048", 128, 2, 4096, 128, storage=FP8, top_k=2048, causal=False),
    ],
}
