"""`python -m fa3 doctor` and `python -m fa3 precompile`."""

import argparse
import sys

from ._base.dtypes import DTYPE_NAMES, FP8_STORAGE, STORAGE_NAMES
from ._base.scaled_rows import SCALED_ROWS
from ._jit import cache
from ._tools.doctor import run_doctor
from ._tools.precompile import FEATURES, precompile

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_CACHE_DTYPES = {STORAGE_NAMES[dtype]: dtype for dtype in FP8_STORAGE} | {"uint8": SCALED_ROWS}


def _head_dims(text: str) -> tuple[int, int]:
    head_dim, _, value_dim = text.partition("/")
    if not head_dim.isdecimal() or not (value_dim or head_dim).isdecimal():
        raise argparse.ArgumentTypeError(f"must be a number, or Q's and V's as in 192/128, got {text!r}")
    return int(head_dim), int(value_dim or head_dim)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fa3")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check the GPU, driver, NVRTC, headers and cache")
    fill = commands.add_parser("precompile", help="fill the kernel cache; needs no GPU")
    fill.add_argument("--dtype", nargs="+", choices=_DTYPES, help="of the inputs; default: all")
    fill.add_argument("--head-dim", nargs="+", type=_head_dims, help="such as 96 or 192/128; default: 64 128 256")
    fill.add_argument("--mask", choices=("none", "causal"), help="default: both")
    fill.add_argument("--features", nargs="+", choices=FEATURES, default=[], help="that the calls use together")
    fill.add_argument(
        "--cache-dtype",
        choices=_CACHE_DTYPES,
        help="of a paged cache, with uint8 for rows of 656 bytes; default: the inputs'",
    )
    fill.add_argument("--int8", action="store_true", help="add the kernels for int8=True")
    fill.add_argument("--fp8", action="store_true", help="add the kernels for fp8=True")
    fill.add_argument("--fast-softmax", action="store_true", help="add the kernels for fast_softmax=True")
    fill.add_argument("--jobs", type=int, help="default: one for each core")
    return parser


def _main(arguments: list[str] | None = None) -> int:
    options = _make_parser().parse_args(arguments)
    if options.command == "doctor":
        return 0 if run_doctor() else 1
    try:
        compiled = precompile(
            dtypes=options.dtype and [_DTYPES[name] for name in options.dtype],
            head_dims=options.head_dim,
            causal=None if options.mask is None else options.mask == "causal",
            features=options.features,
            cache_dtype=_CACHE_DTYPES.get(options.cache_dtype),
            int8=options.int8,
            fp8=options.fp8,
            fast_softmax=options.fast_softmax,
            jobs=options.jobs,
        )
    except (RuntimeError, OSError, ValueError) as error:
        print(f"python -m fa3 precompile: {error}", file=sys.stderr)
        return 1
    print(f"Compiled {compiled} new kernels; the cache is {cache.folder()}")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
