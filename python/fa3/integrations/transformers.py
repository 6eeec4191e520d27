"""Makes `attn_implementation="fa3"` available in Hugging Face transformers."""

from typing import Any

import torch

from .._attention.api import forward_varlen
from .._attention.call import NO_WINDOW, Call
from .._attention.run import attend
from .._hooks.record import ScoreMod
from ._packed_sequences import Packing, packing_of_positions, same_sequence
from ._pattern import Pattern

__all__ = ["register"]


def register() -> None:
    """Lets models take `attn_implementation="fa3"`. Call it before loading one; calling it again does no harm.

    Example:
        >>> fa3.integrations.transformers.register()
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface

        from ._transformers_masks import make_mask
    except ImportError as error:
        raise ImportError("fa3.integrations.transformers needs transformers 5: pip install transformers") from error
    AttentionInterface.register("fa3", _attention)
    AttentionMaskInterface.register("fa3", make_mask)


def _attention(
    module: torch.nn.Module,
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
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `(batch, heads, seq, dim)` and returns `(batch, seq, heads, dim)`."""
    _refuse_unsupported(dropout, others)
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    pattern, bias = _read_mask(attention_mask, causal, sliding_window, key.shape[2])
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    dtype = value.dtype
    if (query.dtype != dtype or key.dtype != dtype) and dtype.itemsize == 2:
        query, key = query.to(dtype), key.to(dtype)  # a float32 norm or rotation leaves these wider than the model
    if pattern.keys < key.shape[2]:
        key, value = key[:, :, : pattern.keys], value[:, :, : pattern.keys]
    packing, mask = _find_packing(pattern, query, others), pattern.mask
    cap, deterministic = softcap or 0.0, bool(others.get("deterministic"))
    if packing is not None and mask is None and bias is None:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        out = forward_varlen(
            q,
            k,
            v,
            *(each.to(q.device, torch.int32) for each in packing[:2]),
            max_seqlen_q=packing.longest_queries,
            max_seqlen_k=packing.longest_keys,
            causal=pattern.causal,
            softmax_scale=scaling,
            window_size=pattern.window,
            softcap=cap,
            sinks=s_aux,
            deterministic=deterministic,
        )
        return out.unflatten(0, (query.shape[0], query.shape[2])), None
    mask = None if mask is None else mask.to(query.device)
    if packing is not None:
        mask = same_sequence(packing, query, key) if mask is None else mask & same_sequence(packing, query, key)
    hook = None if bias is None else _adding(bias[..., : key.shape[2]].expand(*query.shape[:3], key.shape[2]))
    options = (pattern.causal, scaling, pattern.window, cap, s_aux, mask, hook)
    return attend(Call(query, key, value, *options, deterministic=deterministic, heads_first=True)).transpose(
        1, 2
    ), None


def _refuse_unsupported(dropout: float, others: dict[str, Any]) -> None:
    if dropout:
        raise NotImplementedError(
            f"the model's attention dropout is {dropout}, but fa3 accepts only 0. Set it to 0 in the config "
            "(often `attention_dropout`), call model.eval(), or choose another attn_implementation"
        )
    for name in ("indices", "block_indices", "head_mask"):
        if others.get(name) is not None:
            raise NotImplementedError(f"the model passes {name}, which fa3 lacks; choose another attn_implementation")


def _read_mask(mask: Any, causal: bool, window: int | None, keys: int) -> tuple[Pattern, torch.Tensor | None]:
    """The pattern, and a bias. The module's settings count only where there is no mask to say it all."""
    if isinstance(mask, Pattern):
        return mask, None
    if mask is None:
        return Pattern(keys, causal, (window - 1, window - 1) if window else NO_WINDOW), None
    if (
        not isinstance(mask, torch.Tensor)
        or mask.ndim != 4
        or not (mask.is_floating_point() or mask.dtype == torch.bool)
    ):
        found = f"{mask.dtype} of shape {tuple(mask.shape)}" if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise TypeError(f"attention_mask is {found}, but must be boolean or additive, (batch, heads, seq_q, seq_k)")
    return (Pattern(keys), mask) if mask.is_floating_point() else (Pattern(keys, mask=mask[..., :keys]), None)


def _find_packing(pattern: Pattern, q: torch.Tensor, others: dict[str, Any]) -> Packing | None:
    if others.get("cu_seq_lens_q") is not None and others.get("cu_seq_lens_k") is not None:
        longest = (others.get(name) for name in ("max_length_q", "max_length_k"))
        hints = (each if isinstance(each, int) else None for each in longest)  # reading a tensor would wait for the GPU
        return Packing(others["cu_seq_lens_q"], others["cu_seq_lens_k"], *hints)
    # transformers looks at the positions only when there is no cache, but by default it makes one even in training.
    positions = others.get("position_ids")
    whole = pattern.causal and pattern.mask is None and pattern.packing is None and pattern.keys == q.shape[2] > 1
    if whole and positions is not None and positions.ndim == 2 and not torch.compiler.is_compiling():
        return packing_of_positions(positions, q.shape[0], q.shape[2])
    return pattern.packing


def _adding(bias: torch.Tensor) -> ScoreMod:
    return lambda score, batch, head, query, key: score + bias[batch, head, query, key]
