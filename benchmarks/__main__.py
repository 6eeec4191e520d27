"""Times fa3 against PyTorch, cuDNN and upstream FlashAttention-3, and checks every output."""

import argparse
import itertools
import sys
from pathlib import Path

import torch

import fa3

from . import chart, report
from .contenders import contenders
from .measure import has_hopper, measure, show_progress, versions
from .results import Results
from .shapes import DTYPES, SUITES, Shape, usual_shape
from .timing import BURSTS, SUSTAINED
from .without_gpu import demonstrate

_SHAPE_FLAGS = ("batch", "length", "heads", "kv_heads", "head_dim", "mask")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bf16", "fp8"], help="default: bf16 fp8")
    parser.add_argument("--suite", choices=SUITES, help="default: standard")
    parser.add_argument("--sustained", action="store_true", help="run without rests, under the power limit")
    parser.add_argument("--peers-only", action="store_true", help="leave out plain PyTorch and SDPA's flash back end")
    parser.add_argument("--output", type=Path, default=Path("results/attention.json"), help="the chart goes beside it")
    parser.add_argument("--show", type=Path, metavar="JSON", help="print and draw a stored result; needs no GPU")
    own = parser.add_argument_group("your own shape, in place of a suite")
    own.add_argument("--length", type=_positive, nargs="+", help="default: 4096")
    own.add_argument("--batch", type=_positive, help="default: as many as make about 16k tokens")
    own.add_argument(
        "--head-dim",
        type=int,
        nargs="+",
        choices=range(8, 257, 8),
        metavar="DIM",
        help="a multiple of 8 up to 256; default: 128",
    )
    own.add_argument("--heads", type=_positive, help="default: 2048 / head dim")
    own.add_argument("--kv-heads", type=_positive, help="default: as many as --heads")
    own.add_argument("--mask", choices=("none", "causal"), help="default: both")
    return parser


def choose_shapes(options: argparse.Namespace) -> list[Shape]:
    if all(getattr(options, flag) is None for flag in _SHAPE_FLAGS):
        return SUITES[options.suite or "standard"]
    if options.suite:
        raise ValueError("give either --suite or a shape of your own")
    shapes = []
    masks = (False, True) if options.mask is None else (options.mask == "causal",)
    for head_dim, causal, length in itertools.product(options.head_dim or [128], masks, options.length or [4096]):
        usual = usual_shape(length, head_dim, causal)
        heads = options.heads or usual.heads
        kv_heads = options.kv_heads or heads
        if heads % kv_heads:
            raise ValueError(f"--kv-heads must divide the {heads} heads, got {kv_heads}")
        shapes.append(Shape(options.batch or usual.batch, length, heads, kv_heads, head_dim, causal))
    return shapes


def run(shapes: list[Shape], options: argparse.Namespace) -> Results:
    head_dims = {shape.head_dim for shape in shapes}
    for dtype in options.dtype:
        fa3.precompile(dtypes=[DTYPES[dtype]], head_dims=head_dims, int8=True, fp8=True, fast_softmax=dtype == "fp8")
    results = Results(torch.cuda.get_device_name(), versions(), options.sustained)
    work = list(itertools.product(options.dtype, shapes))
    for count, (dtype, shape) in enumerate(work, 1):
        show_progress(count, len(work), f"{dtype} {shape}")
        field = contenders(DTYPES[dtype], options.peers_only)
        results.rows.append(measure(dtype, shape, field, SUSTAINED if options.sustained else BURSTS))
        results.save(options.output)
    return results


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        shapes = choose_shapes(options)
        stored = Results.load(options.show) if options.show else None
        if stored is None and not has_hopper():
            demonstrate()
            return 0
        options.output.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    results = stored or run(shapes, options)
    print(report.render(results))
    picture = options.output.with_suffix(".png")
    chart.draw(results, picture)
    print(f"\nWrote {picture}" if stored else f"\nWrote {options.output} and {picture}")
    ours = [found for row in results.rows for name, found in row.measurements.items() if name.startswith("fa3")]
    return 0 if all(found.correct for found in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
