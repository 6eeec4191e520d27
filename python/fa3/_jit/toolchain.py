"""Finds NVRTC and the headers that it compiles against."""

import functools
import hashlib
import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from cuda.bindings import nvrtc


class ToolchainError(RuntimeError):
    """Something that compiling needs is missing. The message says what to install."""


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError) as error:
        is_cuda_12 = (torch.version.cuda or "").startswith("12.")  # the error itself names every version's library
        wanted = "nvidia-cuda-nvrtc-cu12" if is_cuda_12 else "'nvidia-cuda-nvrtc>=13,<14'"
        raise ToolchainError(f"fa3 cannot load NVRTC ({error}). Run: pip install {wanted}") from error
    if (major, minor) < (12, 8):
        raise ToolchainError(
            f"fa3 needs NVRTC 12.8 or newer, but found {major}.{minor}. "
            "Install a PyTorch build for CUDA 12.8 or newer: pip install --upgrade torch"
        )
    return major, minor


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _first_holding(header: str, folders: Iterable[Path], what: str, package: str) -> Path:
    for folder in folders:
        if (folder / header).is_file():
            return folder
    raise ToolchainError(f"fa3 cannot find the {what} headers ({header}). Run: pip install {package}")


def _cuda_folders(cuda_12_component: str) -> list[Path]:
    """Wheels first, then a toolkit. The headers must be of NVRTC's major version, which cuda.pathfinder ignores."""
    major = nvrtc_version()[0]
    wheel = cuda_12_component if major == 12 else f"cu{major}"
    folders = [folder / wheel / "include" for folder in _package_folders("nvidia")]
    homes = (os.path.expanduser(os.environ.get("CUDA_HOME", "")), f"/usr/local/cuda-{major}", "/usr/local/cuda")
    for home in filter(None, homes):
        if _define(Path(home, "include", "cuda_runtime_api.h"), "CUDART_VERSION") // 1000 == major:
            folders.append(Path(home, "include"))
    return folders


def _cuda_package(name: str) -> str:
    major = nvrtc_version()[0]
    return f"{name}-cu12" if major == 12 else f"'{name}=={major}.0.*'"


def _define(header: Path, name: str) -> int:
    found = header.is_file() and re.search(rf"#define\s+{name}\s+(\d+)", header.read_text())
    return int(found[1]) if found else 0


def cutlass_include() -> Path:
    folders = [folder / "source" / "include" for folder in _package_folders("cutlass_library")]
    return _first_holding("cute/tensor_impl.hpp", folders, "CUTLASS", "'nvidia-cutlass==4.2.*'")


def runtime_include() -> Path:
    folders = _cuda_folders("cuda_runtime")
    return _first_holding("cuda_bf16.h", folders, "CUDA runtime", _cuda_package("nvidia-cuda-runtime"))


def cccl_include() -> Path:
    folders = [inner for folder in _cuda_folders("cuda_cccl") for inner in (folder / "cccl", folder)]
    return _first_holding("cuda/std/utility", folders, "CCCL", _cuda_package("nvidia-cuda-cccl"))


def source_root() -> Path:
    """Where our own header trees are: inside an installed package, or at the top of a checkout."""
    package = Path(__file__).resolve().parents[1]
    folders = [package / "include", package.parents[1]]
    return _first_holding("hopper/mask.cuh", folders, "fa3", "--force-reinstall --no-deps <your fa3 source or wheel>")


def include_folders() -> list[Path]:
    # Under CUDA 13, CUTLASS includes both <cuda/std/...> and <cccl/cuda/std/...>.
    cccl = cccl_include()
    return [source_root(), cutlass_include(), runtime_include(), cccl, cccl.parent]


def cutlass_version() -> str:
    header = cutlass_include() / "cutlass" / "version.h"
    return ".".join(str(_define(header, f"CUTLASS_{part}")) for part in ("MAJOR", "MINOR", "PATCH"))


@functools.cache
def fingerprint(headers: tuple[str, ...]) -> bytes:
    """Identifies the compiler, these headers of ours and all that they include. With no path, a cache can move."""
    digest, root, found = hashlib.sha256(repr((nvrtc_version(), cutlass_version())).encode()), source_root(), [*headers]
    for header in found:
        text = (root / header).read_text()
        digest.update(f"{header}\0{text}".encode())
        found += [name for name in included_headers(text) if name not in found]
    return digest.digest()


def included_headers(source: str) -> tuple[str, ...]:
    """Ours go in quotes, and all others in angle brackets."""
    return tuple(re.findall(r'^#include "(.+)"', source, re.MULTILINE))
