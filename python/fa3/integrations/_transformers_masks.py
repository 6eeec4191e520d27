"""Turns transformers' mask functions into fa3's options where it knows them, and into a boolean tensor elsewhere."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from .._attention.call import NO_WINDOW
from ._packed_sequences import forget_positions, is_captured, packing_of_starts
from ._pattern import Pattern


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] | None = None,
    attention_mask: torch.Tensor | Pattern | None = None,
    **others: Any,
) -> torch.Tensor | Pattern | None:
    if isinstance(attention_mask, Pattern):  # `generate` makes a static cache's mask ahead of the model
        return attention_mask
    if not torch.compiler.is_compiling():
        _check_model(type(others.get("config")))
        forget_positions()
    function = mask_function or masking_utils.causal_mask_function
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    rules = _find_rules(function)
    if rules is not None and not isinstance(q_offset, torch.Tensor):
        # Ours align to the bottom right: the last key must be the last query's own.
        keys = q_offset + q_length - kv_offset if "causal" in rules or "window" in rules else kv_length
        may_skip = others.get("allow_is_causal_skip", True) or others.get("allow_is_bidirectional_skip", False)
        if keys == kv_length or (keys < kv_length and "causal" in rules):
            pattern = _pattern(rules, keys, None if padding is None else padding[:, kv_offset : kv_offset + keys])
            unwindowed = pattern.window == NO_WINDOW or pattern.window[0] >= max(keys, q_length) - 1
            if unwindowed and pattern.packing is None and keys == kv_length:
                if pattern.mask is None and may_skip:
                    return None
                if pattern.mask is not None and not pattern.causal:
                    return pattern.mask.expand(-1, -1, q_length, -1)
            # One query's mask is small, and a model that may not skip its mask may want to compute with it.
            if q_length > 1 and (may_skip or pattern.packing is not None):
                return pattern
    others.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return masking_utils.sdpa_mask(
        batch_size, q_length, kv_length, q_offset, kv_offset, function, attention_mask, **others
    )


def _check_model(config: type) -> None:
    """A model that does its own attention would take no mask to mean that all keys are seen."""
    code = sys.modules.get(config.__module__.replace(".configuration_", ".modeling_"))
    if code and code.__name__.startswith("transformers.models.") and not hasattr(code, "ALL_ATTENTION_FUNCTIONS"):
        raise NotImplementedError(
            f"the model of {config.__name__} does not use transformers' AttentionInterface, so it cannot run fa3; "
            "choose another attn_implementation"
        )


def _pattern(rules: dict[str, Any], keys: int, padding: torch.Tensor | None) -> Pattern:
    if padding is not None and not (torch.compiler.is_compiling() or is_captured(padding)) and padding.all():
        padding = None
    sequences = rules.get("sequences")
    packing = None if sequences is None else packing_of_starts(sequences.diff() != 0)
    mask = None if padding is None else padding[:, None, None].bool()
    return Pattern(keys, "causal" in rules, rules.get("window", NO_WINDOW), mask, packing)


def _find_rules(function: Callable[..., Any]) -> dict[str, Any] | None:
    """What a mask function is made of; or None if any part of it is unknown."""
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    # torch.compile cannot look into a closure.
    if (
        torch.compiler.is_compiling()
        or not inspect.isfunction(function)
        or function.__module__ != masking_utils.__name__
    ):
        return None
    held = inspect.getclosurevars(function).nonlocals
    match function.__qualname__.partition(".")[0], held:
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            return {"window": (size - 1, -1)}
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
            return {"window": (size, size)}
        case "packed_sequence_mask_function", {"packed_sequence_mask": sequences} if not is_captured(sequences):
            return {"sequences": sequences}
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return _find_rules(inner)  # within a sequence that is a shift, which these rules ignore
        case "and_masks", {"mask_functions": parts}:
            rules: dict[str, Any] = {}
            for part in parts:
                found = _find_rules(part)
                if found is None or found.keys() & rules.keys():
                    return None
                rules |= found
            return rules
    return None
