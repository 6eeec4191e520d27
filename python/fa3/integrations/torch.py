"""Runs PyTorch's `scaled_dot_product_attention` and `varlen_attn` on fa3's kernels.

The kernels of PyTorch's flash and cuDNN operators are replaced. PyTorch chooses a back end as ever, so a call that fa3
declines runs where it would have, and a compiled graph follows the switch without being compiled again.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ._aten import KERNELS

__all__ = ["activate", "deactivate"]

_DISPATCH_KEY = "CUDA"
_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # one while active


class _Activation:
    """Undoes what the call that returned it did, which is nothing if fa3 was active already."""

    def __init__(self, library: torch.library.Library | None) -> None:
        self._library = library

    def remove(self) -> None:
        if self._library in _libraries:
            deactivate()

    def __enter__(self) -> "_Activation":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def activate() -> _Activation:
    """Takes effect at once, in all threads. Undo it with `deactivate()` or the result's `remove()`, or use `with`."""
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(f"fa3.integrations.torch needs PyTorch 2.9 or newer, but this is {torch.__version__}")
    with _lock, warnings.catch_warnings():
        if _libraries:
            return _Activation(None)
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("aten", "IMPL")
        for name, kernel in KERNELS.items():
            library.impl(name, _in_front_of_original(name, kernel), _DISPATCH_KEY, with_keyset=True)
        _libraries.append(library)
        return _Activation(library)


def deactivate() -> None:
    """Gives PyTorch its own kernels back."""
    with _lock:
        if _libraries:
            _libraries.pop()._destroy()


def _in_front_of_original(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    original = torch.library.get_kernel(getattr(torch.ops.aten, name).default, _DISPATCH_KEY)

    def run(keys: Any, *arguments: Any, **options: Any) -> Any:
        with torch.no_grad():  # autograd has been through the call, yet its inputs still require gradients
            # A caller who has turned the flash back end off is asking for another.
            results = kernel(*arguments, **options) if torch.backends.cuda.flash_sdp_enabled() else None
        return original.call_boxed(keys, *arguments, **options) if results is None else results

    return run
