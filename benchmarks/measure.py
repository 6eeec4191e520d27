"""Times and checks every contender on one shape."""

import importlib.metadata
import math
import sys
from collections.abc import Mapping

import torch

import fa3

from .check import Reference
from .contenders import Contender
from .results import Measurement, Row
from .shapes import DTYPES, Shape
from .timing import Burst, Pace, race


def has_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def versions() -> dict[str, str]:
    found = {"fa3": fa3.__version__, "torch": str(torch.__version__), "cudnn": str(torch.backends.cudnn.version())}
    for package in ("nvidia-cudnn-frontend", "fa3-fwd", "flash-attn-3"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def show_progress(done: int, total: int, label: str) -> None:
    print(f"[{done}/{total}] {label}", file=sys.stderr, flush=True)


def reason_for(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


def measure(dtype: str, shape: Shape, contenders: Mapping[str, Contender], pace: Pace) -> Row:
    row = Row(dtype, shape)
    inputs = shape.random_inputs(DTYPES[dtype])
    reference = Reference(inputs, shape.causal)
    bursts, errors = {}, {}
    for name, contender in contenders.items():
        try:
            entry = contender.prepare(inputs, shape.causal, shape.head_dim**-0.5)
            bursts[name] = Burst(entry.call)
        except Exception as error:  # each peer has its own ways to refuse a shape
            if name.startswith("fa3"):
                raise
            row.missing[name] = reason_for(error)
        else:
            errors[name] = reference.error(bursts[name].output.float() / entry.output_scale)
    for name, milliseconds in race(bursts, pace).items():
        finite = math.isfinite(errors[name])
        correct = errors[name] < contenders[name].tolerance
        row.measurements[name] = Measurement(milliseconds, errors[name] if finite else None, correct)
    bursts.clear()
    torch.cuda.empty_cache()  # each graph had a memory pool of its own
    return row
