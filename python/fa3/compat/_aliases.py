"""Lets fa3 answer to flash-attn's import names."""

import importlib.metadata
import sys
from typing import Any

from . import flash_attn


class _Release(importlib.metadata.Distribution):
    """Libraries ask for the installed version before they import."""

    def __init__(self, name: str, version: str, modules: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: fa3.compat under this name\n"
        self._texts = {"METADATA": metadata, "top_level.txt": modules}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        raise NotImplementedError(f"{self.name} stands for fa3.compat, and has no files")


class _Releases(importlib.metadata.DistributionFinder):
    _ALL = (
        _Release("flash_attn", flash_attn.__version__, "flash_attn"),
        _Release("flash_attn_3", "3.0.0", "flash_attn_3\nflash_attn_interface"),
    )

    def find_spec(self, *_: Any) -> None:
        """The modules themselves are in `sys.modules`."""

    def find_distributions(self, context: Any = None) -> list[_Release]:
        name = context and context.name
        return [each for each in self._ALL if not name or name.lower().replace("-", "_") == each.name]


def install_as_flash_attn() -> None:
    """Makes `import flash_attn` and `import flash_attn_interface` give fa3's modules, for the rest of this process.

    Call it before importing the code that needs them. Nothing is written to disk, and calling it again does no harm.

    Example:
        >>> fa3.compat.install_as_flash_attn()
        >>> from flash_attn import flash_attn_func
    """
    compat = sys.modules[__name__.rpartition(".")[0]]
    modules = {
        "flash_attn": flash_attn,
        "flash_attn.bert_padding": flash_attn.bert_padding,
        "flash_attn.flash_attn_interface": flash_attn.flash_attn_interface,
        **dict.fromkeys(("flash_attn_interface", "flash_attn_3", "flash_attn_3.flash_attn_interface"), compat),
    }
    for name, module in modules.items():
        if sys.modules.get(name, module) is not module:
            raise RuntimeError(f"{name} has been imported already, so its users would keep it; call this before that")
    sys.modules.update(modules)
    if not any(isinstance(finder, _Releases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Releases())
