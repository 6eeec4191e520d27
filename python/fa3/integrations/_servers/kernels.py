"""Compiles what a model's layers can need while the server starts, so that no request waits for it."""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..._base.dtypes import FP8
from ..._jit.program import Program
from ..._tools.precompile import compile_missing
from ..._tools.sample_calls import Usage, programs_for


class LayerKind(NamedTuple):
    """All that decides which kernels a layer runs, apart from the lengths."""

    dtype: torch.dtype  # of Q
    dims: tuple[int, int]
    batch_invariant: bool
    page_size: int = 0  # 0 if its keys are in no cache
    cache_dtype: torch.dtype | None = None
    windowed: bool = False
    softcap: bool = False
    sinks: bool = False
    causal_by_request: bool = False
    half_output: bool = False
    also_dense: bool = False  # a single causal sequence may go to `forward`


def compile_for(kinds: Iterable[LayerKind], device: torch.device | str) -> None:
    if runs_kernels(device):
        compile_missing(itertools.chain.from_iterable(map(_programs, set(kinds))))


def runs_kernels(device: torch.device | str) -> bool:
    return torch.device(device).type == "cuda"


@functools.cache
def _programs(kind: LayerKind) -> frozenset[Program]:
    page_size = kind.page_size or int(kind.batch_invariant)  # as ragged.py has it
    options = {"paged": page_size, "window_size": kind.windowed, "softcap": kind.softcap, "sinks": kind.sinks}
    options |= {"causal_by_request": kind.causal_by_request, "half_output": kind.half_output}
    features = frozenset({"varlen", "merge_states", *(name for name, is_used in options.items() if is_used)})
    usage = Usage(kind.dtype, *kind.dims, (False, True), features, kind.cache_dtype, kind.dtype == FP8, False)
    page_sizes = page_size, 1  # steps that verify a tree of drafts read pages of one
    usages = [usage._replace(page_sizes=page_sizes, invariance=(kind.batch_invariant,), k_may_be_v=False)]
    usages += [usage._replace(causal=(True,), features=frozenset())] * kind.also_dense
    return frozenset(itertools.chain.from_iterable(map(programs_for, usages)))
