"""Finds the kernels that a kind of use needs, by asking the real planners about calls of many sizes."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._attention.call import BIAS, NO_WINDOW, Call
from .._attention.gradients import BACKWARD
from .._attention.learned import LEARNED
from .._attention.maxima import WITH_MAXIMA
from .._attention.run import FORWARD
from .._base.dtypes import FLOATS, FP8, FP8_STORAGE, SIXTEEN_BITS, output_dtype
from .._base.operation import Operation
from .._base.plan import USUAL_GPU
from .._base.scaled_rows import ROW_BYTES, SCALED_ROWS
from .._base.sizes import MAX_SMALL_DIM, MAX_VALUE_DIM
from .._base.spec import Spec, contiguous_strides
from .._jit.launch import placeholder
from .._jit.program import Program
from .._operations.append import APPEND, AppendCall
from .._operations.merge import MERGE, MergeCall
from .._operations.rotary import ROTARY, RotaryCall
from .._operations.segment_gemm import SEGMENT_GEMM, GemmCall
from .._operations.transpose import transposed_shape
from ..sampling._calls import CHAIN, DRAW, FILTER, ChainCall, DrawCall, FilterCall

# The sizes lie on both sides of every threshold of the planners, and so far that the GPU's own size does not matter.
# A test draws random calls, and fails if any of them needs a kernel that these do not.
_QUERIES, _KEYS, _STREAMS, _GROUPS = (1, 40, 4096), (48, 512, 65536), (1, 2048), (1, 4, 32)
_WINDOWS = (NO_WINDOW, (-1, 0), (100, 0), (30000, 0))  # a window that hides nothing, or only the future, is no window
_GEMM_WIDTHS = (64, 128, 256)
_BACKWARD_FEATURES = {"backward", "deterministic", "precise_gradients"}
CACHE_FEATURES = {"paged", "sparse"}

Sample = tuple[Operation[Any], Any]


class Usage(NamedTuple):
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    causal: tuple[bool, ...]
    features: frozenset[str]
    cache_dtype: torch.dtype | None
    fp8: bool
    fast_softmax: bool
    page_sizes: tuple[int, ...] = (1, 16)
    invariance: tuple[bool, ...] = (False, True)
    int8: bool = False
    k_may_be_v: bool = True  # whether one tensor may be passed as both


def programs_for(usage: Usage) -> Iterator[Program]:
    for operation, call in itertools.chain(_attention(usage), _sparse(usage), _around_the_cache(usage), _others(usage)):
        plan = operation.make_plan(operation.check(call), USUAL_GPU, list(operation.take_apart(call)[2]))
        yield from plan.programs if plan else ()


def _tensor(dtype: torch.dtype, *shape: int) -> Any:
    return Spec(shape, contiguous_strides(shape), dtype, torch.device("cpu"), placeholder(0))


def _integers(*shape: int) -> Any:
    return _tensor(torch.int32, *shape)


def _caches(usage: Usage, page_size: int, kv_heads: int) -> list[Any]:
    widths = (ROW_BYTES, ROW_BYTES) if usage.cache_dtype == SCALED_ROWS else (usage.head_dim, usage.value_dim)
    return [_tensor(usage.cache_dtype or usage.dtype, 9, page_size, kv_heads, width) for width in widths]


def _with_v_apart_or_in_k(usage: Usage, call: Call) -> Iterator[Call]:
    yield call
    fits = usage.value_dim < usage.head_dim or (usage.value_dim == usage.head_dim and usage.k_may_be_v)
    if fits and usage.head_dim > MAX_SMALL_DIM:
        yield call._replace(v_in_k=True)


def _with_shared_options(usage: Usage, call: Call) -> Call:
    """Those that every kind of call takes."""
    sinks = _tensor(torch.float32, call.q.shape[-2]) if "sinks" in usage.features else None
    return call._replace(softcap=float("softcap" in usage.features), sinks=sinks)


def _shapes(usage: Usage) -> Iterator[Call]:
    dtype, dims, ragged = usage.dtype, (usage.head_dim, usage.value_dim), "varlen" in usage.features
    for queries, keys, kv_heads, group in itertools.product(_QUERIES, _KEYS, _STREAMS, _GROUPS):
        q, offsets = _tensor(dtype, *(1,) * (not ragged), queries, kv_heads * group, dims[0]), _integers(2)
        if "paged" not in usage.features:
            k, v = (_tensor(dtype, *(1,) * (not ragged), keys, kv_heads, dim) for dim in dims)
            call = Call(q, k, v, kind="ragged", cu_seqlens_q=offsets, cu_seqlens_k=offsets) if ragged else Call(q, k, v)
            yield call
            if ragged:
                yield call._replace(max_seqlen_q=queries, max_seqlen_k=keys)
            elif dtype == FP8 and max(dims) <= MAX_SMALL_DIM:
                yield call._replace(v=_tensor(FP8, *transposed_shape(v.shape)), v_size=(keys, dims[1]))
            continue
        for page_size in usage.page_sizes:
            k, v = _caches(usage, page_size, kv_heads)
            cache = {"kind": "paged", "page_table": _integers(1, -(-keys // page_size)), "cache_seqlens": _integers(1)}
            call = Call(q.with_axes(4), k, v, **cache)  # also in a server with ragged batches, for pure decoding
            for invariant in usage.invariance:
                yield call._replace(batch_invariant=invariant)
                if ragged:
                    yield call._replace(q=q, cu_seqlens_q=offsets, batch_invariant=invariant)


def _attention(usage: Usage) -> Iterator[Sample]:
    features, is_wide = usage.features, usage.dtype in SIXTEEN_BITS
    windows = _WINDOWS if "window_size" in features else (NO_WINDOW,)
    multiplies_cache = usage.dtype == FP8 and usage.cache_dtype in (None, FP8)
    precisions: list[dict[str, Any]] = [
        {"fp8": fp8, "fast_softmax": fast}
        for fp8, fast in itertools.product({False, usage.fp8}, {False, usage.fast_softmax})
        if not (fast and not fp8 and is_wide) and not ("paged" in features and (fast or (fp8 and not multiplies_cache)))
    ]
    precisions += [{"int8": True}] * (usage.int8 and is_wide and "paged" not in features)
    for call, causal, window, precision in itertools.product(_shapes(usage), usage.causal, windows, precisions):
        heads = call.q.shape[-2]
        call = _with_shared_options(usage, call)._replace(causal=causal, window_size=window, **precision)
        call = call._replace(
            deterministic="deterministic" in features,
            precise_gradients="precise_gradients" in features,
            half_output="half_output" in features,
        )
        if "dropout" in features and "paged" not in features:
            call = call._replace(dropout_p=0.5, dropout_seed=_tensor(torch.int64, 1))
        masks = [_tensor(torch.bool, each, 1, 1) for each in {1, heads}] if "mask" in features else [None]
        for mask, bias in itertools.product(masks, _biases(usage, call)):
            masked = call._replace(mask=mask, bias=bias)
            operation = WITH_MAXIMA if "max_logit" in features and "paged" not in features else FORWARD
            for each in _with_v_apart_or_in_k(usage, masked):
                yield operation, each
                if {"causal_by_request", "paged"} <= features:
                    yield operation, each._replace(causal=False, causal_requests=_integers(1))
            if (
                features & _BACKWARD_FEATURES
                and is_wide
                and "paged" not in features
                and usage.head_dim <= MAX_VALUE_DIM
            ):
                out = _tensor(usage.dtype, *call.q.shape[:-1], usage.value_dim)
                rows = _tensor(torch.float32, heads, call.q.shape[-3])
                yield BACKWARD, masked._replace(out=out, dout=out, lse=rows)
                if bias and max(usage.head_dim, usage.value_dim) <= MAX_SMALL_DIM:
                    yield LEARNED, masked._replace(dout=out, lse=rows, delta=rows, learned=BIAS)


def _biases(usage: Usage, call: Call) -> list[Any]:
    if "bias" not in usage.features or "paged" in usage.features:
        return [None]
    shapes = itertools.product({1, call.q.shape[-2]}, call.q.shape[-3:-2], call.k.shape[-3:-2])
    return [_tensor(dtype, *shape) for shape in shapes for dtype in (torch.float32, output_dtype(usage.dtype))]


def _sparse(usage: Usage) -> Iterator[Sample]:
    if "sparse" not in usage.features:
        return
    for tokens, entries, group in itertools.product(_QUERIES, _KEYS, _GROUPS):
        q, (k, v) = _tensor(usage.dtype, tokens, 1, group, usage.head_dim), _caches(usage, 1, 1)
        call = _with_shared_options(usage, Call(q, k, v, kind="sparse", page_table=_integers(tokens, entries)))
        yield from ((FORWARD, each) for each in _with_v_apart_or_in_k(usage, call))


def _around_the_cache(usage: Usage) -> Iterator[Sample]:
    """Appending, from every dtype that the cache takes, and the rotary embedding of fa3.compat."""
    if not usage.features & CACHE_FEATURES:
        return
    storage, caches = usage.cache_dtype or usage.dtype, _caches(usage, 1, 1)
    sources = set(SIXTEEN_BITS if usage.dtype in FP8_STORAGE else (usage.dtype,)) | ({storage} - {SCALED_ROWS})
    for source in sources:
        tokens = [_tensor(source, 1, 1, 1, dim) for dim in (usage.head_dim, usage.value_dim)]
        # Tokens that are not aligned take another kernel.
        for k in (tokens[0], tokens[0]._replace(misalignment=source.itemsize)):
            yield APPEND, AppendCall(caches[0], caches[1], k, tokens[1], _integers(1, 1), _integers(1))
    for dtype, table_dtype in itertools.product({usage.dtype, *sources}, FLOATS):
        table = _tensor(table_dtype, 1, 1)
        yield ROTARY, RotaryCall(_tensor(dtype, 1, 1, 1, 2), table, table, _integers(1), None, True, True)


def _others(usage: Usage) -> Iterator[Sample]:
    for dtype in (torch.float32, output_dtype(usage.dtype, "half_output" in usage.features)):
        if "merge_states" in usage.features:
            yield MERGE, MergeCall(_tensor(dtype, 2, 1, 1, 8), _tensor(torch.float32, 2, 1, 1))
        if "sampling" in usage.features:
            probs, uniforms = _tensor(dtype, 1, 2, 8), _tensor(torch.float64, 1, 2)
            yield FILTER, FilterCall(_tensor(dtype, 1, 8), 0, 1.0)
            for vocabulary, temperature in itertools.product((8, 2**18), (None, 1.0)):
                yield DRAW, DrawCall(_tensor(dtype, 1, vocabulary), seed=_integers(1), temperature=temperature)
            yield CHAIN, ChainCall(_tensor(dtype, 1, 1, 8), _integers(1, 1), probs, uniforms)
    if "segment_gemm" in usage.features and usage.dtype != FP8:
        for width in _GEMM_WIDTHS:
            for weights in (_tensor(usage.dtype, 1, 64, width), _tensor(usage.dtype, 1, width, 64).transpose(1, 2)):
                yield SEGMENT_GEMM, GemmCall(_tensor(usage.dtype, 65536, 64), weights, _integers(2))
