"""Checks everything that fa3 needs, and says how to mend what is missing."""

import tempfile
import time
from collections.abc import Callable

import torch
from cuda.bindings import driver

from .._attention.kernels.forward_variant import choose_variant
from .._base.checks import check_device
from .._jit import cache, compiler, toolchain


def _pytorch() -> str:
    if torch.version.cuda is None:
        raise RuntimeError(f"{torch.__version__} is built without CUDA. Install a CUDA build of torch")
    return f"{torch.__version__}, for CUDA {torch.version.cuda}"


def _driver() -> str:
    try:
        version = driver.cuDriverGetVersion()[1]
    except (RuntimeError, OSError):
        version = 0
    if not version:
        raise RuntimeError("no NVIDIA driver found. Install one; in a container, pass it the GPUs")
    text, needed = f"supports CUDA {version // 1000}.{version % 1000 // 10}", toolchain.nvrtc_version()[0]
    if version // 1000 < needed:
        raise RuntimeError(f"{text}, but NVRTC is {needed}. Update the driver, or install a PyTorch build for its CUDA")
    return text


def _gpu() -> str:
    if not torch.cuda.is_available():
        raise RuntimeError("none visible. The kernels need an H100 or H200; CPU tensors and precompiling work without")
    usable, refusals = [], []
    for index in range(torch.cuda.device_count()):
        try:
            check_device("a tensor", torch.device("cuda", index))
            usable.append(f"cuda:{index} {torch.cuda.get_device_name(index)}")
        except RuntimeError as error:
            refusals.append(str(error))
    if not usable:
        raise RuntimeError(refusals[0])
    return ", ".join(usable)


def _cache() -> str:
    folder = cache.folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise RuntimeError(f"cannot write in {folder} ({error.strerror}). Set FA3_CACHE_DIR to a folder") from error
    sizes = [entry.stat().st_size for entry in folder.glob("*.cubin")]
    return f"{folder}: {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB"


def _compile() -> str:
    program, start = choose_variant(torch.bfloat16, 128, 128).program, time.perf_counter()
    compiler.compile_source(program.source)
    return f"{program.title} in {time.perf_counter() - start:.1f} s"


_CHECKS: dict[str, Callable[[], object]] = {
    "PyTorch": _pytorch,
    "Driver": _driver,
    "GPU": _gpu,
    "NVRTC": lambda: "{}.{}".format(*toolchain.nvrtc_version()),
    "CUTLASS headers": lambda: f"{toolchain.cutlass_version()} in {toolchain.cutlass_include()}",
    "Runtime headers": toolchain.runtime_include,
    "CCCL headers": toolchain.cccl_include,
    "fa3 headers": toolchain.source_root,
    "Cache": _cache,
    "Compiling": _compile,
}


def run_doctor() -> bool:
    """Prints a line for each check, and returns whether all passed."""
    healthy = True
    for name, check in _CHECKS.items():
        try:
            verdict, finding = "ok", check()
        except RuntimeError as error:
            verdict, finding, healthy = "PROBLEM", error, False
        print(f"{name:<16} {verdict:<8} {finding}", flush=True)
    return healthy
