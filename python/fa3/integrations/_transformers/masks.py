"""Turns transformers' mask functions into fa3's options where it knows them, and into a boolean tensor elsewhere."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from ..._attention.call import NO_WINDOW
from .calls import ModelCall, innermost
from .loading import knows_only_eager, warn_of_other_layers
from .packing import (
    Offsets,
    Packing,
    may_wait_for,
    numbered,
    packing_of_positions,
    packing_of_starts,
    with_end_padding_apart,
)
from .pattern import LazyMask, Pattern

_UNKNOWN = "unknown"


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
    function, call = mask_function or masking_utils.causal_mask_function, innermost.call
    if isinstance(attention_mask, Pattern) or (call is not None and call.is_paged):
        return attention_mask
    may_skip = others.pop("allow_is_causal_skip", True) | others.pop("allow_is_bidirectional_skip", False)
    dtype, device = others.pop("dtype", torch.float32), others.setdefault("device", "cpu")
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)

    def boolean() -> torch.Tensor:
        return masking_utils.sdpa_mask(*sizes, function, attention_mask, allow_is_causal_skip=False, **others)

    present = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    present = None if present is None else present[:, kv_offset : kv_offset + kv_length].bool()
    rules = _find_rules(function)
    known = _known_pattern(rules, q_length, kv_length, q_offset - kv_offset, present)
    pattern, shape = known or Pattern(kv_length), (batch_size, 1, q_length, kv_length)
    if call is None:
        pattern.awaits_positions = pattern.causal and pattern.packing is None and pattern.keys == q_length > 1
    elif q_length > 1 and call.tokens == (batch_size, q_length):
        call.is_packing_settled = True
        if pattern.packing is None or call.offsets is not None:
            pattern.packing = _callers_packing(call, rules, (batch_size, q_length), pattern.keys, present)
        call.packing = pattern.packing
        if call.offsets is None and isinstance(pattern.packing, Offsets) and pattern.mask is not None:
            apart = with_end_padding_apart(pattern.packing, pattern.mask[:, 0, 0])
            pattern = pattern if apart is None else dataclasses.replace(pattern, mask=None, packing=apart)
    if pattern.packing is not None and not torch.compiler.is_compiling():
        warn_of_other_layers(others.get("config"))
    if known is None:
        pattern = Pattern(kv_length, mask=_within_documents(boolean(), pattern))

    def additive() -> torch.Tensor:
        visible = pattern.mask if known is None and pattern.mask is not None else _within_documents(boolean(), pattern)
        return torch.where(visible, torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)

    is_eager_only = knows_only_eager(type(others.get("config")))
    if is_eager_only and may_skip and pattern.hides_nothing:  # as for eager attention
        return None
    # A compiled graph can neither make nor take a LazyMask, and the steps on a static cache may be compiled.
    if not torch.compiler.is_compiling() and (q_length > 1 or may_skip):
        return LazyMask.of(pattern, additive, shape, dtype=dtype, device=device)
    return additive() if is_eager_only else _as_for_sdpa(pattern, shape, may_skip, boolean)


def _within_documents(visible: torch.Tensor, pattern: Pattern) -> torch.Tensor:
    if pattern.packing is None:
        return visible
    queries, keys = numbered(pattern.packing, visible, visible[..., : pattern.keys].mT)
    same = queries[:, None, :, None] == keys[:, None, None]
    return visible & torch.nn.functional.pad(same, (0, visible.shape[3] - pattern.keys))


def _as_for_sdpa(
    pattern: Pattern, shape: tuple[int, ...], may_skip: bool, boolean: Callable[[], torch.Tensor]
) -> torch.Tensor | Pattern | None:
    """Models that support SDPA take None and boolean masks, and those that let theirs be skipped leave it alone."""
    if pattern.packing is not None:
        return pattern
    if not pattern.causal and pattern.window == NO_WINDOW and pattern.mask is not None:
        return pattern.mask.expand(shape)
    if not may_skip:
        return boolean()
    return None if pattern.mask is None and pattern.window == NO_WINDOW and pattern.keys == shape[3] else pattern


def _known_pattern(
    rules: dict[str, Any], queries: int, slots: int, first_query: int | torch.Tensor, present: torch.Tensor | None
) -> Pattern | None:
    if _UNKNOWN in rules or "chunk" in rules or isinstance(first_query, torch.Tensor):
        return None
    # Ours align to the bottom right: the last key must be the last query's own.
    keys = first_query + queries if "causal" in rules or "window" in rules else slots
    if keys > slots or (keys < slots and "causal" not in rules):
        return None
    window = rules.get("window", NO_WINDOW)
    pattern = Pattern(keys, "causal" in rules, NO_WINDOW if window[0] >= max(keys, queries) - 1 else window)
    if present is not None and not (may_wait_for(present) and present[:, :keys].all()):
        pattern.mask = present[:, None, None, :keys]
    if "sequences" in rules:
        pattern.packing = packing_of_starts(rules["sequences"].diff() != 0)
    return pattern


def _callers_packing(
    call: ModelCall, rules: dict[str, Any], tokens: tuple[int, int], keys: int, present: torch.Tensor | None
) -> Packing | None:
    """What the model's arguments say, where transformers' mask function does not."""
    packing: Packing | None = call.offsets
    if packing is None and call.positions is not None and keys == tokens[1]:
        if call.attends_across and not may_wait_for(call.positions):
            return None
        packing = packing_of_positions(call.positions, tokens[0], None if present is None else present[:, :keys])
    if packing is not None and (call.attends_across or rules.get("chunk", keys) < keys):
        hindrance = "cross attention" if call.attends_across else "chunked attention"
        raise NotImplementedError(f"cu_seq_lens_q or position_ids pack sequences, but {hindrance} would not part them")
    return packing


def _find_rules(function: Callable[..., Any]) -> dict[str, Any]:
    """What a mask function is made of."""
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
        return {_UNKNOWN: True}
    held = inspect.getclosurevars(function).nonlocals
    match function.__qualname__.partition(".")[0], held:
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            return {"window": (size - 1, -1)}
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
            return {"window": (size, size)}
        case "chunked_overlay", {"chunk_size": int(size)}:
            return {"chunk": size}
        case "packed_sequence_mask_function", {"packed_sequence_mask": sequences}:
            return {"sequences": sequences}
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return _find_rules(inner)  # within a sequence that is a shift, which causal masks and windows ignore
        case "and_masks", {"mask_functions": parts}:
            rules: dict[str, Any] = {}
            for part in parts:
                found = _find_rules(part)
                rules |= found | ({_UNKNOWN: True} if found.keys() & rules.keys() else {})
            return rules
    return {_UNKNOWN: True}
