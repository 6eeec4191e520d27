"""Lets a server's Python code be imported without its native libraries, and without a GPU."""

import functools
import importlib.machinery
import sys
from typing import Any
from unittest import mock

import torch


class _Mocks:
    """It comes after the real finders, and so is asked only for what they lack."""

    def __init__(self, prefixes: tuple[str, ...]) -> None:
        self._prefixes = prefixes

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        loader: Any = self
        return (
            importlib.machinery.ModuleSpec(name, loader, is_package=True) if name.startswith(self._prefixes) else None
        )

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec, __version__="0")

    def exec_module(self, _: Any) -> None:
        pass


def mock_if_absent(*prefixes: str) -> None:
    sys.meta_path.append(_Mocks(prefixes))


def import_vllm() -> None:
    """As on a Hopper GPU, with the plug-ins that its entry points name."""
    mock_if_absent("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa3_C", "xgrammar", "compressed_tensors")
    from vllm import platforms, plugins
    from vllm.platforms.cuda import CudaPlatform
    from vllm.platforms.interface import DeviceCapability

    if not torch.cuda.is_available():
        CudaPlatform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
        CudaPlatform.is_pin_memory_available = classmethod(lambda _: False)
    platforms._current_platform = CudaPlatform()
    plugins.load_general_plugins()


def import_sglang() -> None:
    """With the plug-ins that its entry points name."""
    import torch._inductor.compile_fx  # it and transformers must look for Triton before that is a mock
    import transformers

    # SGLang brings configurations that a newer transformers has too.
    transformers.AutoConfig.register = functools.partial(transformers.AutoConfig.register, exist_ok=True)
    mock_if_absent("sgl_", "xgrammar", "compressed_tensors", "triton", "torchvision", "flashinfer")
    grammars, triton = map(importlib.import_module, ("xgrammar", "triton"))
    vars(grammars)["StructuralTag"] = dict
    if not torch.cuda.is_available():
        triton.runtime.driver.active.get_current_target().backend = "cpu"
    importlib.import_module("sglang.srt.plugins").load_plugins()
