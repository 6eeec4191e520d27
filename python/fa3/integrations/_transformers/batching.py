"""Continuous batching (`generate_batch`). Its steps are ragged batches, over keys that its cache has gathered."""

from collections.abc import Callable
from typing import Any

import torch

from .loading import NAMES


def keeping_fa3(switch: Callable[..., None]) -> Callable[..., None]:
    """transformers would move to a flash-attn that it finds, and newer releases refuse names other than their own."""

    def switch_to_cb_friendly_attn(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation not in NAMES:
            switch(manager, model, *args, **kwargs)

    return switch_to_cb_friendly_attn


def layers_window(module: Any) -> int | None:
    """As the cache decides it. There is no mask to say so, and not every family passes its window."""
    window, kinds = (getattr(module.config, name, None) for name in ("sliding_window", "layer_types"))
    return window if kinds is None or kinds[module.layer_idx] == "sliding_attention" else None


def through_cache(
    module: Any, key: torch.Tensor, value: torch.Tensor, keywords: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns all keys and values, and leaves this layer's offsets in `keywords`. Newer releases do it in the layer."""
    cache = keywords["cache"]
    if "max_length_q" in keywords:  # from 5.19 on
        return cache.update(key, value, module.layer_idx, keywords)
    key, value = cache.update(key, value, module.layer_idx, keywords["read_index"], keywords["write_index"])
    kind = "sliding_attention" if layers_window(module) else "full_attention"
    for ours, theirs in (("cu_seq_lens_k",) * 2, ("max_length_q", "max_seqlen_q"), ("max_length_k", "max_seqlen_k")):
        keywords[ours] = given[kind] if isinstance(given := keywords[theirs], dict) else given
    return key.transpose(0, 1)[None], value.transpose(0, 1)[None]
