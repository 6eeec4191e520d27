"""Notes what each model was called with. Many families tell neither the mask function nor attention about packing."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch

from .loading import NAMES, warn_if_unused
from .packing import OFFSET_KEYWORDS, Offsets, Packing, given_offsets
from .pattern import Pattern


@dataclasses.dataclass
class ModelCall:
    config: Any
    tokens: tuple[int, ...] | None  # (batch, seq), or None for images and sound
    positions: torch.Tensor | None
    offsets: Offsets | None
    attends_across: bool  # to an encoder
    is_paged: bool  # a step of continuous batching
    is_packing_settled: bool  # by a mask: the caller's own, or one that fa3 has made
    packing: Packing | None = None  # that such a mask has found
    patterns: dict[Any, Pattern] = dataclasses.field(default_factory=dict)  # of the layers that get no mask


class _Innermost(threading.local):
    call: ModelCall | None = None


innermost = _Innermost()
handed_down: set[str] = set()  # a model passes its own spare keywords on to attention


def noting_calls(call_model: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if model.config._attn_implementation not in NAMES:
            return call_model(model, *args, **kwargs)
        outer, call = innermost.call, _describe(model, args, kwargs)
        if outer is None and not torch.compiler.is_compiling():
            warn_if_unused(model)
        if outer is not None and outer.offsets is not None and outer.tokens not in (None, call.tokens):
            if call.tokens is not None:
                raise NotImplementedError(
                    f"cu_seq_lens_q is for tokens of shape {outer.tokens}, but {type(model).__name__} gets "
                    f"{call.tokens}; do not pack sequences for this model"
                )
            # A tower for images or sound is handed the text's offsets.
            kwargs = {name: value for name, value in kwargs.items() if name not in OFFSET_KEYWORDS}
            call.offsets = None
        for name in kwargs:
            if name not in handed_down:  # torch.compile would repeat an `add` in every call
                handed_down.add(name)
        innermost.call = call
        try:
            return call_model(model, *args, **kwargs)
        finally:
            innermost.call = outer

    return __call__


def _describe(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall:
    given = {**dict(zip(_parameter_names(type(model)), args, strict=False)), **kwargs} if args else kwargs
    ids, embedded, positions = (given.get(name) for name in ("input_ids", "inputs_embeds", "position_ids"))
    tokens = None
    if isinstance(ids, torch.Tensor) and ids.ndim == 2:
        tokens = tuple(ids.shape)
    elif isinstance(embedded, torch.Tensor) and embedded.ndim == 3:
        tokens = tuple(embedded.shape[:2])
    if not (tokens and tokens[1] > 1 and isinstance(positions, torch.Tensor) and positions.shape[-1:] == tokens[1:]):
        positions = None
    elif positions.ndim == 3:  # of four rotary axes the first is the text's own; three are an image's
        positions = positions[0] if len(positions) == 4 else None
    has_encoder = getattr(model.config, "is_encoder_decoder", False)
    attends_across = has_encoder or given.get("encoder_hidden_states") is not None
    has_own_mask = getattr(mask := given.get("attention_mask"), "ndim", 4) != 2 and mask is not None
    is_paged = "read_index" in given
    return ModelCall(model.config, tokens, positions, given_offsets(given), attends_across, is_paged, has_own_mask)


@torch.compiler.assume_constant_result
def _parameter_names(model: type) -> tuple[str, ...]:
    return _cached_parameter_names(model)


@functools.cache
def _cached_parameter_names(model: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(model.forward).parameters)[1:]
