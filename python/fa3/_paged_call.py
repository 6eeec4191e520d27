"""A call over a paged cache as it runs, outside torch.compile."""

import itertools
from typing import Any, NamedTuple

import torch

from ._attend import attend_as_given, gather_scales
from ._checks import MAX_LENGTH, check_flag, is_integer, reads_values
from ._kernels.call import Scales
from ._kernels.parts import ANY_PARTS
from ._kernels.rows import Paged, Ragged
from ._options import Options, check_options
from ._paged_cache import check_cache, check_pages
from ._ragged import check_lengths, check_longest, check_offset_tensor, check_offset_values, mask_extent
from ._validate import Descale, Problem, check_out, check_paged_inputs


class PagedCall(NamedTuple):
    """The arguments besides Q, the cache and `out`, not yet checked."""

    offsets: torch.Tensor | None
    longest: int | None
    num_splits: int
    batch_invariant: bool
    options: tuple[Any, ...]  # as in a Call
    softmax_scale: float | None
    descales: tuple[Descale, Descale, Descale]
    return_lse: bool


def check_paged_call(q: Any, cache: tuple[Any, ...], out: Any, call: PagedCall) -> tuple[Problem, Scales, Options]:
    """All but the values of its tensors."""
    offsets, longest, num_splits, batch_invariant, options, softmax_scale, descales, return_lse = call
    check_cache(*cache)
    k_cache, v_cache, table, lengths = cache
    batch, most_parts = table.shape[0], check_splitting(num_splits, batch_invariant)
    problem = check_paged_inputs(q, k_cache, v_cache, table, offsets is not None)
    check_flag("return_lse", return_lse)
    check_longest("max_seqlen_q", longest)
    paged = Paged(
        table if table.stride(1) == 1 else table.contiguous(), lengths.contiguous(), k_cache.shape[1], most_parts
    )
    ragged = None
    if offsets is not None:
        check_offset_tensor("cu_seqlens_q", offsets, q, "q", batch)
        hint = problem.queries if longest is None or batch_invariant else longest
        ragged = Ragged(offsets.contiguous(), paged.lengths, hint, problem.keys)
    scales = gather_scales(softmax_scale, problem, descales, k_cache, batch)
    if out is not None:
        check_out(out, q, problem.value_dim)
    scores_shape = (batch, problem.heads, longest if ragged else problem.queries, None)
    return problem, scales, check_options(q, scores_shape, ragged, paged, *options)


def run_paged_call(q: torch.Tensor, cache: tuple[torch.Tensor, ...], out: torch.Tensor | None, call: PagedCall) -> Any:
    problem, scales, options = check_paged_call(q, cache, out, call)
    if reads_values(q):
        _check_requests(options, cache[0], problem.queries, call.longest, call.options[4])
    return attend_as_given(problem, q, cache[0], cache[1], out, scales, options, False, False, call.return_lse)


def check_splitting(num_splits: Any, batch_invariant: Any) -> int:
    check_flag("batch_invariant", batch_invariant)
    if not is_integer(num_splits):
        raise TypeError(f"num_splits must be an integer, got {type(num_splits).__name__}")
    if num_splits < 0:
        raise ValueError(f"num_splits must be positive, or 0 for automatic, got {num_splits}")
    return 1 if batch_invariant else min(int(num_splits) or ANY_PARTS, ANY_PARTS)


def _check_requests(options: Options, cache: torch.Tensor, tokens: int, longest: int | None, mask: Any) -> None:
    assert options.paged is not None
    table, lengths = options.paged[:2]
    queries, keys = [tokens] * len(table), lengths.tolist()
    if options.ragged:
        offsets = options.ragged.q_offsets.tolist()
        check_offset_values("cu_seqlens_q", offsets, "q", tokens)
        queries = [end - start for start, end in itertools.pairwise(offsets)]
        check_lengths("cu_seqlens_q", queries, mask_extent(mask)[0], "max_seqlen_q", longest)
    for request, (entries, rows, length) in enumerate(zip(table.tolist(), queries, keys, strict=True)):
        if not 0 <= length <= MAX_LENGTH:
            raise ValueError(f"request {request} has cache_seqlens {length}, but it must be from 0 to {MAX_LENGTH}")
        if rows:
            check_pages(cache, request, entries, options.first_key(rows, length), length)
    check_lengths("cache_seqlens", keys, mask_extent(mask)[1])
