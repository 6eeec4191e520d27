"""Runs the attention of a diffusers pipeline or model on fa3's kernels."""

from typing import Any

import torch

from .._base.checks import check_flag

__all__ = ["activate", "deactivate"]


def activate(model: Any, *, fp8: bool = False) -> None:
    """Switches a pipeline or a model to fa3. Other models in the process stay as they are.

    Args:
        model: a pipeline, whose text encoders are left alone, or any module that holds diffusers' layers.
        fp8: multiply in FP8, as `fa3.forward` does with it. A pipeline's autoencoders stay in 16 bits.

    Example:
        >>> from diffusers.models.attention_processor import Attention
        >>> layer = Attention(128, heads=2).to("cuda", torch.bfloat16)
        >>> fa3.integrations.diffusers.activate(layer)
    """
    fp8, parts = check_flag("fp8", fp8), _parts(model)
    from ._diffusers.layers import attention_layers, switch

    layers = [(layer, "vae" in name) for name, part in parts.items() for layer in attention_layers(part)]
    if not layers:
        raise ValueError(f"model is a {type(model).__name__} with no attention layer that fa3 can run")
    for layer, is_autoencoder in layers:
        switch(layer, fp8 and not is_autoencoder)


def deactivate(model: Any) -> None:
    """Gives a pipeline or a model back the attention that it had.

    Args:
        model: what `activate` was given, or a part of it.

    Example:
        >>> fa3.integrations.diffusers.deactivate(torch.nn.Identity())
    """
    parts = _parts(model)
    from ._diffusers.layers import restore

    for part in parts.values():
        for layer in part.modules():
            restore(layer)


def _parts(model: Any) -> dict[str, torch.nn.Module]:
    if isinstance(model, torch.nn.Module):
        return {"": model}
    if not isinstance(parts := getattr(model, "components", None), dict):
        raise TypeError(f"model must be a diffusers pipeline or a torch.nn.Module, got {type(model).__name__}")
    return {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
