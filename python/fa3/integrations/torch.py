"""Runs PyTorch's `scaled_dot_product_attention` and `varlen_attn` on fa3's kernels.

The kernels of PyTorch's flash and cuDNN operators are replaced, so a compiled graph follows the switch without being
compiled again. So is SDPA's own, as a short cut for eager inference. A call that fa3 declines runs where it would have.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._base.torch_private import forget_dispatch, is_flash_enabled, key_set, unregister
from ._aten import KERNELS, whole_sdpa

__all__ = ["activate", "deactivate"]

_DISPATCH_KEY = "CUDA"
_SDPA = "scaled_dot_product_attention"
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
    """Runs PyTorch's attention on fa3's kernels, at once and in all threads.

    Returns:
        A handle that undoes it: call its `remove()`, or use it in `with`. `deactivate()` does so too.

    Example:
        >>> q, k, v = torch.randn(3, 2, 4, 256, 64, device="cuda", dtype=torch.bfloat16)
        >>> with fa3.integrations.torch.activate():
        ...     out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    """
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(f"fa3.integrations.torch needs PyTorch 2.9 or newer, but this is {torch.__version__}")
    with _lock, warnings.catch_warnings():
        if _libraries:
            return _Activation(None)
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("aten", "IMPL")
        for name, kernel in KERNELS.items():
            _put_in_front(library, name, _DISPATCH_KEY, kernel)
        for key in (f"Autograd{_DISPATCH_KEY}", _DISPATCH_KEY):  # inference mode skips the first
            _put_in_front(library, _SDPA, key, whole_sdpa)
        _libraries.append(library)
        _forget_dispatch()
        return _Activation(library)


def deactivate() -> None:
    """Gives PyTorch its own kernels back. It does nothing if fa3 is not active.

    Example:
        >>> fa3.integrations.torch.deactivate()
    """
    with _lock:
        if _libraries:
            unregister(_libraries.pop())
            _forget_dispatch()


def _forget_dispatch() -> None:
    """Or SDPA, once traced with fa3's kernels in place, would be traced without its gradients after they have gone."""
    for name in (*KERNELS, _SDPA):
        forget_dispatch(getattr(torch.ops.aten, name).default)


def _put_in_front(library: torch.library.Library, name: str, key: str, kernel: Callable[..., Any]) -> None:
    try:
        original = torch.library.get_kernel(getattr(torch.ops.aten, name).default, key)
    except RuntimeError:  # a build of PyTorch without CUDA has no such kernel, and makes no such call
        return
    keys = key_set(key)  # the dispatcher would pass its own, at a microsecond a call

    def run(*arguments: Any, **options: Any) -> Any:
        # A caller who has turned the flash back end off is asking for another.
        results = kernel(*arguments, **options) if is_flash_enabled() else None
        return original.call_boxed(keys, *arguments, **options) if results is None else results

    library.impl(name, run, key)
