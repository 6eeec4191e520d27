"""Fills the kernel cache ahead of time."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch

from .._attention.kernels.tiles import HEAD_DIMS
from .._base.checks import check_flag, is_integer
from .._base.dtypes import DTYPE_NAMES, FP8_STORAGE
from .._base.scaled_rows import CHANNELS, LATENT, SCALED_ROWS
from .._base.sizes import MAX_KEY_DIM, MAX_VALUE_DIM
from .._jit import cache, compiler
from .._jit.program import Program
from .sample_calls import CACHE_FEATURES, Usage, programs_for

FEATURES = (
    "varlen",
    "window_size",
    "softcap",
    "sinks",
    "mask",
    "bias",
    "dropout",
    "max_logit",
    "paged",
    "causal_by_request",
    "half_output",
    "backward",
    "deterministic",
    "precise_gradients",
    "sparse",
    "merge_states",
    "sampling",
    "segment_gemm",
)
CACHE_DTYPES = (*FP8_STORAGE, SCALED_ROWS)


def precompile(
    *,
    dtypes: Iterable[torch.dtype] | None = None,
    head_dims: Iterable[int | tuple[int, int]] | None = None,
    causal: bool | None = None,
    features: Iterable[str] = (),
    cache_dtype: torch.dtype | None = None,
    int8: bool = False,
    fp8: bool = False,
    fast_softmax: bool = False,
    jobs: int | None = None,
    progress: bool = True,
) -> int:
    """Compiles into the disk cache, in parallel, every kernel that such calls can need at any length. Needs no GPU.

    Args:
        dtypes: those of the inputs. None means all.
        head_dims: numbers, or pairs of Q's and V's. None means 64, 128 and 256.
        causal: None means both.
        features: what the calls use together, out of "varlen", "window_size", "softcap", "sinks", "mask", "bias",
            "dropout", "max_logit", "paged", "causal_by_request", "half_output" (an FP16 `out` for FP8 queries),
            "backward", "deterministic" and "precise_gradients". "sparse", "merge_states", "sampling" and
            "segment_gemm" add those kernels. A bias may be float32 or have the output's dtype.
        cache_dtype: that of a paged FP8 cache. torch.uint8 means rows of 656 bytes, which imply BF16 and (576, 512).
        int8, fp8, fast_softmax: add the kernels for those options of `forward`.
        jobs: by default, one for each core.
        progress: print a line on stderr for each kernel.

    Returns:
        How many kernels were not in the cache yet.

    Example:
        >>> new = fa3.precompile(dtypes=[torch.bfloat16], head_dims=[128], causal=True, progress=False)
    """
    masks = (False, True) if causal is None else (check_flag("causal", causal),)
    if jobs is not None and (not is_integer(jobs) or jobs < 1):
        raise ValueError(f"jobs must be a positive integer or None, got {jobs!r}")
    precision = check_flag("fp8", fp8), check_flag("fast_softmax", fast_softmax)
    int8 = check_flag("int8", int8)
    names = _choices("features", features or (), FEATURES)
    if cache_dtype is not None and (cache_dtype not in CACHE_DTYPES or CACHE_FEATURES.isdisjoint(names)):
        raise ValueError(
            f'cache_dtype must be None, or with the feature "paged" or "sparse" one of {CACHE_DTYPES}, '
            f"got {cache_dtype!r}"
        )
    dims = _dim_pairs(HEAD_DIMS if head_dims is None else head_dims)
    chosen = _choices("dtypes", dtypes, tuple(DTYPE_NAMES))
    if cache_dtype == SCALED_ROWS:
        dims = _implied_by_scaled_rows("head_dims", None if head_dims is None else dims, (CHANNELS, LATENT))
        chosen = _implied_by_scaled_rows("dtypes", None if dtypes is None else chosen, torch.bfloat16)
    usages = (
        Usage(dtype, *pair, masks, frozenset(names), cache_dtype, *precision, int8=int8)
        for dtype in chosen
        for pair in dims
    )
    return compile_missing([program for usage in usages for program in programs_for(usage)], jobs, progress)


def _dim_pairs(given: Any) -> list[tuple[int, int]]:
    pairs = (
        [dim if isinstance(dim, tuple | list) else (dim, dim) for dim in given] if isinstance(given, Iterable) else [()]
    )
    are_numbers = all(len(pair) == 2 and all(is_integer(dim) and dim >= 1 for dim in pair) for pair in pairs)
    if not are_numbers or any(dim > MAX_KEY_DIM or value_dim > MAX_VALUE_DIM for dim, value_dim in pairs):
        raise ValueError(
            f"head_dims must be a list of numbers from 1 to {MAX_VALUE_DIM}, or of pairs with Q's up to {MAX_KEY_DIM}, "
            f"got {given!r}"
        )
    return [(int(pair[0]), int(pair[-1])) for pair in pairs]


def _implied_by_scaled_rows(name: str, given: list[Any] | None, only: Any) -> list[Any]:
    if given is not None and any(each != only for each in given):
        raise ValueError(f"{name} must be None or [{only}] where cache_dtype is {SCALED_ROWS}, got {given}")
    return [only]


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
                cache.announce(f"[{count}/{len(missing)}] compiled {running[future].title}")
    finally:
        pool.shutdown(cancel_futures=True)
    return len(missing)
