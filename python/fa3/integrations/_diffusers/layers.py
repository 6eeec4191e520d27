"""Finds a model's attention layers, and switches each to fa3 and back."""

from collections.abc import Iterator
from typing import Any

import torch

from .backend import backend
from .sdpa import TakingSdpa


def attention_layers(model: torch.nn.Module) -> Iterator[Any]:
    for layer in model.modules():
        if getattr(layer, "processor", None) is not None or _calls_sdpa(layer):
            yield layer


def _calls_sdpa(layer: torch.nn.Module) -> bool:
    """As the autoencoders' blocks do, with no processor."""
    methods = (
        x for kind in type(layer).__mro__ if kind.__module__.startswith("diffusers.") for x in vars(kind).values()
    )
    return any("scaled_dot_product_attention" in x.__code__.co_names for x in methods if hasattr(x, "__code__"))


def _backend_of(layer: Any) -> Any:
    return getattr(getattr(layer, "processor", None), "_attention_backend", None)


class _Switch:
    """The hooks also cover a processor that is set later, as an IP-Adapter's is."""

    def __init__(self, layer: Any, fp8: bool) -> None:
        self.mode, self.previous = TakingSdpa(fp8), _backend_of(layer)
        self.hooks = [
            layer.register_forward_pre_hook(self.enter, prepend=True),
            layer.register_forward_hook(self.leave, always_call=True),
        ]

    def enter(self, layer: Any, *_: Any) -> None:
        if _backend_of(layer) is None:
            self.mode.__enter__()

    def leave(self, layer: Any, *_: Any) -> None:
        if _backend_of(layer) is None:
            self.mode.__exit__(None, None, None)


def switch(layer: Any, fp8: bool) -> None:
    restore(layer)
    layer._fa3_switch = _Switch(layer, fp8)
    if hasattr(getattr(layer, "processor", None), "_attention_backend"):
        layer.processor._attention_backend = backend(fp8)


def restore(layer: Any) -> None:
    if (found := vars(layer).pop("_fa3_switch", None)) is None:
        return
    for hook in found.hooks:
        hook.remove()
    ours = (backend(False), backend(True))
    if _backend_of(layer) in ours:  # layers may share a processor, so `previous` can be ours too
        layer.processor._attention_backend = None if found.previous in ours else found.previous
