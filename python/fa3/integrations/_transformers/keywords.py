"""Refuses the keywords that fa3 does not understand, since dropping one could change the result."""

from typing import Any

from .calls import handed_down
from .packing import OFFSET_KEYWORDS

_UNSUPPORTED = ("block_indices", "head_mask", "block_table")
_UNDERSTOOD = frozenset((
    *OFFSET_KEYWORDS, "position_ids", "deterministic",
    # Layers pass these on, and attention has no use for them.
    "use_cache", "cache", "past_key_values", "cache_position", "position_embeddings", "seq_idx", "return_dict",
    "output_attentions", "output_hidden_states", "output_router_logits", "num_items_in_batch", "labels",
    "logits_to_keep", "encoder_hidden_states", "encoder_attention_mask",
))  # fmt: skip


def check_keywords(module: Any, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name in _UNDERSTOOD or value is None or value is False:
            continue
        if name in _UNSUPPORTED or name not in handed_down:
            raise NotImplementedError(
                f"{type(module).__name__} passes {name}, which fa3 lacks; choose another attn_implementation"
            )
