"""The function that transformers' attention layers call."""

from typing import Any

import torch

from ..._attention.call import NO_WINDOW, Call
from ..._attention.policies.dropout import with_dropout
from ..._attention.run import attend
from ..._base.dtypes import INTEGERS
from ..._base.signature import changed
from ..._hooks.masks import MaskMod
from .batching import layers_window, through_cache
from .calls import ModelCall, innermost
from .keywords import check_keywords
from .loading import knows_only_eager, warn_of_other_layers
from .packing import Numbers, Offsets, Packing, given_offsets, may_wait_for, numbered, packing_of_positions
from .pattern import LazyMask, Pattern


def attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | Pattern | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    learnable_sink: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `(batch, heads, seq, dim)` and returns `(batch, seq, heads, dim)`."""
    check_keywords(module, others)
    if "read_index" in others:
        sliding_window = sliding_window or layers_window(module)
        if others.get("cache") is not None:
            key, value = through_cache(module, key, value, others)
    if attention_mask is None:
        pattern, bias = _without_mask(module, is_causal, sliding_window, query.shape[2], key.shape[2]), None
    else:
        pattern, bias = _read_mask(attention_mask, query, key.shape[2])
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    dtype = value.dtype
    if (query.dtype != dtype or key.dtype != dtype) and dtype.itemsize == 2:
        query, key = query.to(dtype), key.to(dtype)  # a float32 norm or rotation leaves these wider than the model
    if pattern.keys < key.shape[2]:
        key, value = key[:, :, : pattern.keys], value[:, :, : pattern.keys]
    sinks = s_aux if s_aux is not None else sinks if sinks is not None else learnable_sink
    token_sinks, sinks = (sinks, None) if sinks is not None and sinks.ndim == 4 else (None, sinks)
    mask = None if pattern.mask is None else pattern.mask.to(query.device)
    if indices is not None:
        chosen = _chosen_keys(indices, query, key.shape[2])
        mask = chosen if mask is None else mask & chosen
    bias = None if bias is None else bias[..., : key.shape[2]]
    call = Call(
        query, key, value, pattern.causal, scaling, pattern.window, softcap or 0.0, sinks, mask, bias=bias,
        deterministic=bool(others.get("deterministic")), return_lse=token_sinks is not None, heads_first=True,
    )  # fmt: skip
    call = with_dropout(call, dropout) if dropout else call
    packing = _find_packing(pattern, query, key, others)
    if packing is None and (indices is not None or type(attention_mask) is torch.Tensor):
        packing = _packing_of_other_layers(query, key, indices is not None)
    if isinstance(packing, Offsets) and mask is None and bias is None and token_sinks is None:
        return attend(_ragged(call, packing)).unflatten(0, (query.shape[0], query.shape[2])), None
    if packing is not None:
        call = changed(call, mask=_within_documents(numbered(packing, query, key), mask, query, key))
    if token_sinks is None:
        return attend(call).transpose(1, 2), None
    out, lse = attend(call)
    return (out * torch.sigmoid(lse[..., None] - token_sinks)).to(out.dtype).transpose(1, 2), None


def _without_mask(module: Any, is_causal: bool | None, window: int | None, queries: int, keys: int) -> Pattern:
    """A layer that is given no mask is taken at its word. transformers' own say nothing if they are not causal."""
    if is_causal is None:
        is_foreign = not type(module).__module__.startswith("transformers.")
        is_causal = getattr(module, "is_causal", is_foreign) and not knows_only_eager(type(module))
        is_causal = is_causal and (queries == keys or getattr(module, "is_decoder", True))  # or it resamples an image
    sides = (window - 1, window - 1) if window else NO_WINDOW
    pattern = Pattern(keys, bool(is_causal), sides, awaits_positions=bool(is_causal) and queries == keys > 1)
    if torch.compiler.is_compiling() or innermost.call is None or not pattern.awaits_positions:
        return pattern
    return innermost.call.patterns.setdefault((keys, sides), pattern)  # so that only one layer waits for the GPU


def _read_mask(mask: Any, q: torch.Tensor, keys: int) -> tuple[Pattern, torch.Tensor | None]:
    """The pattern, and a bias."""
    if isinstance(mask, Pattern):
        return mask, None
    if isinstance(mask, LazyMask) and not mask.pattern.is_outdated:
        if mask.shape == (q.shape[0], 1, q.shape[2], keys):
            return mask.pattern, None
        if mask.pattern.hides_nothing:  # eager attention gets None for it, which fits any shape
            return Pattern(keys), None
    if isinstance(mask, LazyMask):
        mask = mask.made()
    if (
        not isinstance(mask, torch.Tensor)
        or mask.ndim != 4
        or not (mask.is_floating_point() or mask.dtype == torch.bool)
    ):
        found = f"{mask.dtype} of shape {tuple(mask.shape)}" if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise TypeError(f"attention_mask is {found}, but must be boolean or additive, (batch, heads, seq_q, seq_k)")
    return (Pattern(keys), mask) if mask.is_floating_point() else (Pattern(keys, mask=mask[..., :keys]), None)


def _chosen_keys(indices: torch.Tensor, q: torch.Tensor, keys: int) -> torch.Tensor:
    """DeepSeek-V3.2's lists, as a mask. Its heads have keys of their own here, so gathering those gains nothing."""
    if indices.shape[:-1] != (q.shape[0], q.shape[2]) or indices.dtype not in INTEGERS:
        raise ValueError(
            f"indices is {indices.dtype} of shape {tuple(indices.shape)}, but must be integers, (batch, seq_q, entries)"
        )
    columns = indices.long().where((indices >= 0) & (indices < keys), keys)
    return q.new_zeros((*indices.shape[:2], keys + 1), dtype=torch.bool).scatter_(2, columns, True)[:, None, :, :keys]


def _find_packing(pattern: Pattern, q: torch.Tensor, k: torch.Tensor, keywords: dict[str, Any]) -> Packing | None:
    if (offsets := given_offsets(keywords)) is not None:
        if offsets.queries is offsets.keys and q.shape[2] != k.shape[2]:
            raise ValueError(
                f"cu_seq_lens_q and cu_seq_lens_k are the same, but a layer has {q.shape[2]} queries and "
                f"{k.shape[2]} keys"
            )
        call = None if torch.compiler.is_compiling() else innermost.call
        if call is not None and call.offsets is not None and call.packing is None and not call.is_paged:
            warn_of_other_layers(call.config)  # no mask of ours has seen these offsets
        return offsets
    if torch.compiler.is_compiling():
        return pattern.packing
    if pattern.awaits_positions:
        pattern.awaits_positions, positions = False, keywords.get("position_ids")
        if positions is not None and positions.shape in ((1, q.shape[2]), (q.shape[0], q.shape[2])):
            present = None if pattern.mask is None else pattern.mask[:, 0, 0]
            pattern.packing = packing_of_positions(positions, q.shape[0], present)
    if pattern.packing is None and (call := innermost.call) is not None and not call.is_packing_settled:
        _refuse_unseen_packing(call)
    return pattern.packing


def _packing_of_other_layers(q: torch.Tensor, k: torch.Tensor, has_indices: bool) -> Packing | None:
    """For a layer that makes its own mask, in a model whose other layers take fa3's."""
    call = None if torch.compiler.is_compiling() else innermost.call
    if call is None or call.packing is None or not call.tokens == (len(q), q.shape[2]) == (len(k), k.shape[2]):
        return None
    if has_indices:
        raise NotImplementedError(
            "position_ids pack sequences, but this model picks keys across them; pass cu_seq_lens_q"
        )
    return call.packing


def _refuse_unseen_packing(call: ModelCall) -> None:
    """For a model that makes its own mask, and keeps the caller's positions and offsets from attention."""
    call.is_packing_settled = True
    if call.offsets is not None or (
        call.positions is not None
        and may_wait_for(call.positions)
        and packing_of_positions(call.positions, len(call.positions), None) is not None
    ):
        raise NotImplementedError(
            "cu_seq_lens_q or position_ids pack sequences, but this model makes its own mask, so fa3 cannot part them"
        )


def _ragged(call: Call, offsets: Offsets) -> Call:
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in call[:3])
    queries, keys = (each.to(q.device, torch.int32) for each in (offsets.queries, offsets.keys))
    return changed(
        call, q=q, k=k, v=v, kind="ragged", heads_first=False, cu_seqlens_q=queries, cu_seqlens_k=keys,
        max_seqlen_q=offsets.longest_queries, max_seqlen_k=offsets.longest_keys,
    )  # fmt: skip


def _within_documents(numbers: Numbers, mask: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor) -> MaskMod:
    queries, keys = numbers
    if mask is None:
        return lambda batch, _, query, key: queries[batch, query] == keys[batch, key]
    visible, has_heads = mask.expand(*q.shape[:3], k.shape[2]), mask.shape[1] > 1  # or one summary serves all heads
    return lambda batch, head, query, key: (
        (queries[batch, query] == keys[batch, key]) & visible[batch, head if has_heads else 0, query, key]
    )
