"""Fills the kernel cache ahead of time."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch

from ._checks import check_flag, is_integer
from ._jit import cache, compiler
from ._jit.program import Program
from ._kernels.append import append_program
from ._kernels.backward import choose_backward_variant
from ._kernels.call import combine_program
from ._kernels.common import DTYPE_NAMES, FP8, FP8_STORAGE, output_dtype
from ._kernels.decode import choose_decode_variant
from ._kernels.forward_variant import Features, choose_variant
from ._kernels.pack_mask import pack_mask_program
from ._kernels.plan import plan_program
from ._kernels.quantize import quantize_programs
from ._kernels.sampling import KERNELS, sampling_program
from ._kernels.segment_gemm import TILE_COLUMNS, segment_gemm_program
from ._kernels.tiles import HEAD_DIMS, MAX_HEAD_DIM
from ._kernels.transpose import transpose_program

FEATURES = (
    "varlen",
    "window_size",
    "softcap",
    "sinks",
    "mask",
    "paged",
    "backward",
    "deterministic",
    "sampling",
    "segment_gemm",
)


def precompile(
    *,
    dtypes: Iterable[torch.dtype] | None = None,
    head_dims: Iterable[int | tuple[int, int]] | None = None,
    causal: bool | None = None,
    features: Iterable[str] = (),
    cache_dtype: torch.dtype | None = None,
    fp8: bool = False,
    fast_softmax: bool = False,
    jobs: int | None = None,
    progress: bool = True,
) -> int:
    """Compiles kernels into the disk cache, in parallel. Needs no GPU.

    `dtypes` (of the inputs) and `causal` narrow the choice; None means all. `head_dims` are numbers or pairs of Q's
    and V's; None means 64, 128 and 256. `features` names what the calls use together, out of "varlen", "window_size",
    "softcap", "sinks", "mask", "paged", "backward" and "deterministic"; "sampling" and "segment_gemm" add those
    kernels. `cache_dtype` is that of a paged FP8 cache.
    `fp8` and `fast_softmax` add the kernels for those options of `forward`. `jobs` defaults to the number of cores, and
    `progress` goes to stderr. Returns how many kernels were not in the cache yet.
    """
    if causal is not None:
        check_flag("causal", causal)
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise ValueError(f"jobs must be a positive integer or None, got {jobs!r}")
    check_flag("fp8", fp8)
    check_flag("fast_softmax", fast_softmax)
    names = _choices("features", features or (), FEATURES)
    if cache_dtype is not None and (cache_dtype not in FP8_STORAGE or "paged" not in names):
        raise ValueError(
            f'cache_dtype must be None, or with the feature "paged" one of {FP8_STORAGE}, got {cache_dtype!r}'
        )
    dims = _dim_pairs(HEAD_DIMS if head_dims is None else head_dims)
    programs: list[Program] = []
    chosen = _choices("dtypes", dtypes, tuple(DTYPE_NAMES))
    kinds = itertools.product(chosen, dims, _feature_sets(names, causal))
    for dtype, pair, used in kinds:
        for quantizes, is_fast in itertools.product({False, fp8}, {False, fast_softmax}):
            programs += programs_for(dtype, pair, used, quantizes, is_fast, cache_dtype)
        if {"backward", "deterministic"} & set(names) and dtype != FP8 and "paged" not in names:
            variant = choose_backward_variant(dtype, *pair, used, None, "deterministic" in names)
            programs += (variant.program, *variant.passes)
    programs += _other_programs(names, chosen)
    return compile_missing(programs, jobs, progress)


def _other_programs(names: list[str], dtypes: list[torch.dtype]) -> Iterator[Program]:
    wide = [dtype for dtype in dtypes if dtype != FP8]
    if "sampling" in names:
        yield from itertools.starmap(sampling_program, itertools.product(KERNELS, (torch.float32, *wide)))
    if "segment_gemm" in names:
        yield from itertools.starmap(segment_gemm_program, itertools.product(wide, (True, False), TILE_COLUMNS))


def _feature_sets(names: list[str], causal: bool | None) -> Iterator[Features]:
    """Whether heads are packed or tiles split, and whether a window hides anything, depends on the lengths."""
    ragged, windowed, softcap, sinks, masked, paged = (name in names for name in FEATURES[:6])
    masks = [(each, False) for each in (False, True) if windowed or causal in (None, each)] + [(False, True)] * windowed
    shapes = {(True, True), (True, paged), (ragged or paged, paged)}
    for (is_causal, has_window), (packed, split) in itertools.product(masks, shapes):
        yield Features(is_causal, has_window, ragged, packed, softcap, sinks, masked, None, paged, split)


def programs_for(
    dtype: torch.dtype,
    dims: tuple[int, int],
    features: Features,
    fp8: bool,
    fast_softmax: bool,
    cache_dtype: torch.dtype | None,
) -> Iterator[Program]:
    """What calls with these arguments launch, at any length."""
    if (fast_softmax and not fp8 and dtype != FP8) or (features.paged and (fp8 or fast_softmax)):
        return
    storage = cache_dtype or dtype
    yield choose_decode_variant(dtype, storage, *dims, features).program
    yield from (combine_program(output_dtype(dtype), few_rows) for few_rows in (False, True))
    always_gathered = features.paged and storage.itemsize == 1
    for short_rows, gathered in itertools.product({False, not features.split}, {always_gathered, features.paged}):
        yield choose_variant(
            dtype, *dims, features._replace(gathered=gathered), fp8, fast_softmax, short_rows, storage
        ).program
    if features.paged:
        yield append_program(dtype, storage, True)
    elif dtype == FP8:
        yield transpose_program(dims[1], features.ragged)
    elif fp8:
        yield from quantize_programs(dtype, *dims, features.ragged, features.packed)
    if features.queued:
        yield plan_program(features.ragged, features.paged)
    if features.masked:
        yield pack_mask_program()


def _dim_pairs(given: Any) -> list[tuple[int, int]]:
    pairs = [dim if isinstance(dim, tuple) else (dim, dim) for dim in given] if isinstance(given, Iterable) else [()]
    if not all(len(pair) == 2 and all(is_integer(dim) and 1 <= dim <= MAX_HEAD_DIM for dim in pair) for pair in pairs):
        raise ValueError(f"head_dims must be a list of numbers from 1 to {MAX_HEAD_DIM}, or of pairs, got {given!r}")
    return [(int(pair[0]), int(pair[-1])) for pair in pairs]


def _choices(name: str, given: Any, accepted: tuple[Any, ...]) -> list[Any]:
    if given is None:
        return list(accepted)
    chosen = list(given) if isinstance(given, Iterable) else None
    if chosen is None or any(item not in accepted for item in chosen):
        raise ValueError(f"{name} must be a list drawn from {accepted}, got {given!r}")
    return chosen


def compile_missing(programs: Iterable[Program], jobs: int | None = None, progress: bool = True) -> int:
    missing = [program for program in dict.fromkeys(programs) if cache.read(program) is None]
    # NVRTC releases the interpreter's lock, so threads are enough.
    pool = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))
    try:
        running = {pool.submit(compiler.compile_source, program.source): program for program in missing}
        for count, future in enumerate(as_completed(running), 1):
            cache.write(running[future], future.result().cubin)
            if progress:
                print(f"[{count}/{len(missing)}] compiled {running[future].title}", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    return len(missing)
