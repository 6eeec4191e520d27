"""Fills the kernel cache ahead of time."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch

from ._checks import check_flag
from ._jit import cache, compiler
from ._jit.program import Program
from ._kernels.common import DTYPE_NAMES, FP8
from ._kernels.forward_variant import choose_variant
from ._kernels.quantize import quantize_programs
from ._kernels.tiles import HEAD_DIMS
from ._kernels.transpose import transpose_program


def precompile(
    *,
    dtypes: Iterable[torch.dtype] | None = None,
    head_dims: Iterable[int] | None = None,
    causal: bool | None = None,
    fp8: bool = False,
    fast_softmax: bool = False,
    jobs: int | None = None,
    progress: bool = True,
) -> int:
    """Compiles kernels into the disk cache, in parallel. Needs no GPU.

    `dtypes` (of the inputs), `head_dims` and `causal` narrow the choice; None means all. `fp8` and `fast_softmax` add
    the kernels for those options of `forward`. `jobs` defaults to the number of cores, and `progress` goes to stderr.
    Returns how many kernels were not in the cache yet.
    """
    if causal is not None:
        check_flag("causal", causal)
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise ValueError(f"jobs must be a positive integer or None, got {jobs!r}")
    check_flag("fp8", fp8)
    check_flag("fast_softmax", fast_softmax)
    kinds = itertools.product(
        _choices("dtypes", dtypes, tuple(DTYPE_NAMES)),
        _choices("head_dims", head_dims, HEAD_DIMS),
        (False, True) if causal is None else (causal,),
        {False, fp8},
        {False, fast_softmax},
    )
    return compile_missing(itertools.chain.from_iterable(_programs(*kind) for kind in kinds), jobs, progress)


def _programs(dtype: torch.dtype, head_dim: int, causal: bool, fp8: bool, fast_softmax: bool) -> Iterator[Program]:
    """What calls with these arguments launch, at any length."""
    if fast_softmax and not fp8 and dtype != FP8:
        return
    for short_rows in (False, True):
        yield choose_variant(dtype, head_dim, causal, fp8, fast_softmax, short_rows).program
    if dtype == FP8:
        yield transpose_program(head_dim)
    elif fp8:
        yield from quantize_programs(dtype, head_dim)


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
