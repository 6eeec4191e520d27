"""Refuses or names the models that take any `attn_implementation`, and then run attention of their own."""

import functools
import importlib.util
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedModel

NAME = "fa3"
NAMES = (NAME, f"paged|{NAME}")
_OWN_MODELS = "transformers.models."
# Settings that betray layers which reach across tokens, and are in no list of layer types.
_MIXING_SETTINGS = {"trigram_input": "trigram embedding", "pooling_epsilon": "pooling"}
_seen: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def checking_models(choose: Callable[..., str]) -> Callable[..., str]:
    def get_correct_attn_implementation(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        return _checked(model) if chosen == NAME else chosen

    return get_correct_attn_implementation


def _checked(model: Any) -> str:
    for part in _parts(model.config):
        if part._attn_implementation == NAME and not _may_use_fa3(part):
            if _has_own_attention(_code_of(type(part))):
                warnings.warn(_complaint(type(part)) + "; that part runs eager attention", stacklevel=2)
            part._attn_implementation = "eager"
    if type(model).__module__.startswith(_OWN_MODELS) and _has_own_attention(inspect.getmodule(model)):
        if not _may_use_fa3(model.config):
            raise NotImplementedError(_complaint(type(model.config)) + "; choose another attn_implementation")
        warnings.warn(f"{type(model).__name__} has attention of its own, and runs fa3 only in its parts", stacklevel=2)
    return NAME


def warn_if_unused(model: torch.nn.Module) -> None:
    """Once for each model, when its layers exist."""
    if model not in _seen:
        _seen.add(model)
        if not any(map(_asks_for_attention, {type(layer) for layer in model.modules()})):
            warnings.warn(f"no layer of {type(model).__name__} uses AttentionInterface, so none runs fa3", stacklevel=2)


def warn_of_other_layers(config: Any) -> None:
    """For a batch of packed documents."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    kinds = {*kinds, *(kind for setting, kind in _MIXING_SETTINGS.items() if getattr(config, setting, None))}
    if others := kinds - {"full_attention", "sliding_attention", "chunked_attention", "attention"}:
        warnings.warn(
            f"fa3 keeps packed documents apart in attention, but the model's {', '.join(sorted(others))} layers may "
            "carry one into the next",
            stacklevel=2,
        )


def _asks_for_attention(layer: type) -> bool:
    bases = (base for base in layer.__mro__ if base is not PreTrainedModel)  # which only checks the name there
    methods = (inspect.unwrap(x) for base in bases for x in vars(base).values() if inspect.isfunction(x))
    return any("ALL_ATTENTION_FUNCTIONS" in x.__code__.co_names for x in methods if inspect.isfunction(x))


@torch.compiler.assume_constant_result
def knows_only_eager(kind: type) -> bool:
    """Of a config's or a layer's family. It may add a boolean mask to its scores, and its `is_causal` may be wrong."""
    return _knows_only_eager(kind)


@functools.cache
def _knows_only_eager(kind: type) -> bool:
    members = vars(_code_of(kind) or object).values()
    models: list[Any] = [x for x in members if isinstance(x, type) and issubclass(x, PreTrainedModel)]
    return bool(models) and not any(model._supports_sdpa or model._supports_flash_attn for model in models)


def _complaint(kind: type) -> str:
    return f"{kind.__name__} does not use transformers' AttentionInterface, so its model cannot run fa3"


def _parts(config: Any) -> Iterator[Any]:
    return (part for name in config.sub_configs if (part := getattr(config, name, None)) is not None)


def _code_of(kind: type) -> ModuleType | None:
    """The module with the family's models, if it is one of transformers' own and has any."""
    name = kind.__module__.replace(".configuration_", ".modeling_")
    return importlib.import_module(name) if name.startswith(_OWN_MODELS) and importlib.util.find_spec(name) else None


def _may_use_fa3(config: Any) -> bool:
    code = _code_of(type(config))
    return code is None or _uses_interface(code) or any(map(_may_use_fa3, _parts(config)))


def _uses_interface(code: ModuleType | None) -> bool:
    """A family with a table of layer classes looks the name up there too, and does not find it."""
    return hasattr(code, "ALL_ATTENTION_FUNCTIONS") and not any(x.endswith("ATTENTION_CLASSES") for x in vars(code))


def _has_own_attention(code: ModuleType | None) -> bool:
    layers = (x for x in vars(code or object).values() if isinstance(x, type) and issubclass(x, torch.nn.Module))
    return not _uses_interface(code) and any("Attention" in layer.__name__ for layer in layers)
