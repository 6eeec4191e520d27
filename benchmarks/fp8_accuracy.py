"""Measures the error of each 8-bit mode, and of the peers, against float64."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import torch

import fa3

from .check import exact_attention, relative_error
from .contenders import contenders
from .measure import has_hopper
from .perplexity import MODES
from .report import table
from .shapes import FP8, Inputs

_FP8_NAMES = ("fa3", "fa3-fast", "upstream", "cudnn")
_QUANTIZING: dict[str, Any] = {name: options for name, options in MODES.items() if options}


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda")


def _fp8_errors(
    inputs: Inputs, causal: bool, exact: torch.Tensor, descales: tuple[float, ...] = (1, 1, 1)
) -> list[str]:
    cells = []
    for name in _FP8_NAMES:
        try:
            entry = contenders(FP8)[name].prepare(
                inputs, causal, inputs[0].shape[3] ** -0.5 * descales[0] * descales[1]
            )
            out = entry.call().float() * (descales[2] / entry.output_scale)
        except Exception:  # a peer is missing, or refuses the shape
            if name.startswith("fa3"):
                raise
            cells.append("-")
        else:
            cells.append(f"{relative_error(out[:, : exact.shape[1]], exact):.4f}")
    return cells


def long_context() -> str:
    """FP8 inputs whose V has mean 1, against float64 on the same FP8 values."""
    lines = []
    for head_dim, keys in itertools.product((64, 128, 256), (1024, 1920, 2048, 8192, 32768, 131072, 262144)):
        q, k, v = (_normal(1, length, 2, head_dim) for length in (256, keys, keys))
        inputs = (q.to(FP8), k.to(FP8), (v + 1).to(FP8))
        # Copies of the queries fill the GPU. Otherwise the keys would be split, and no sum would be long.
        many = (q.repeat(1, 40, 1, 1).to(FP8), *inputs[1:])
        lines.append([f"d{head_dim}, {keys} keys", *_fp8_errors(many, False, exact_attention(inputs, False))])
    return table(["V of mean 1", *_FP8_NAMES], lines)


def same_inputs(cases: dict[str, Inputs]) -> str:
    """Inputs cast to FP8, against float64 on the same FP8 values: the error that the kernel itself adds."""
    lines = []
    for label, (q, k, v) in cases.items():
        inputs = (q.to(FP8), k.to(FP8), v.to(FP8))
        lines.append([label, *_fp8_errors(inputs, False, exact_attention(inputs, False))])
    return table(["0.1% outliers, FP8 inputs", *_FP8_NAMES], lines)


def quantizing(title: str, cases: dict[str, Inputs], causal: bool) -> str:
    """16-bit inputs, against float64 on those. The last four columns get them with per-tensor scaling."""
    lines = []
    for label, inputs in cases.items():
        exact = exact_attention(inputs, causal)
        ours = [fa3.forward(*inputs, causal=causal, **options) for options in _QUANTIZING.values()]
        descales = tuple(float(tensor.abs().max()) / 448 for tensor in inputs)
        q, k, v = ((tensor.float() / descale).to(FP8) for tensor, descale in zip(inputs, descales, strict=True))
        cells = [f"{relative_error(out, exact):.4f}" for out in ours]
        lines.append([label, *cells, *_fp8_errors((q, k, v), causal, exact, descales)])
    return table([title, *_QUANTIZING, *_FP8_NAMES], lines)


def on_the_cpu(cases: dict[str, Inputs]) -> str:
    """The CPU path's error on causal attention, and in brackets its distance from the GPU's result."""
    lines = []
    for label, inputs in cases.items():
        exact, cells, (q, k, v) = exact_attention(inputs, True), [], (tensor.cpu() for tensor in inputs)
        for options in _QUANTIZING.values():
            out, twin = (
                fa3.forward(*inputs, causal=True, **options),
                fa3.forward(q, k, v, causal=True, **options).cuda(),
            )
            cells.append(f"{relative_error(twin, exact):.4f} ({relative_error(twin, out.double()):.4f})")
        lines.append([label, *cells])
    return table(["captured, on the CPU", *_QUANTIZING], lines)


def _with_outliers(length: int, head_dim: int) -> Inputs:
    shape = (3, max(16384 // length, 1), length, 8, head_dim)
    q, k, v = (_normal(*shape) + 10 * _normal(*shape) * (torch.rand(shape, device="cuda") < 0.001)).bfloat16()
    return q, k, v


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_accuracy", description=__doc__)
    parser.add_argument("--captured", type=Path, nargs="*", default=[], help="files from benchmarks.capture_qkv")
    options = parser.parse_args()
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    torch.manual_seed(0)
    print(f"Relative error on {torch.cuda.get_device_name()}\n\n{long_context()}\n", flush=True)
    sizes = itertools.product((64, 128, 256), (1024, 4096, 16384))
    spiky = {f"d{head_dim}, length {length}": _with_outliers(length, head_dim) for head_dim, length in sizes}
    print(same_inputs(spiky), end="\n\n", flush=True)
    print(quantizing("0.1% outliers", spiky, False), end="\n\n", flush=True)
    for path in options.captured:
        layers = torch.load(path.expanduser(), map_location="cuda")
        print(quantizing("captured, causal", layers, True), on_the_cpu(layers), sep="\n\n", end="\n\n")


if __name__ == "__main__":
    main()
