"""Q, K and V: checks that they fit together, and gives them one order of axes."""

import functools
from typing import Any, NamedTuple

import torch

from .._base.checks import check_device, check_dtype, check_rank, check_same_device, check_shape, check_tensor
from .._base.dtypes import FP8_STORAGE, STORAGE_NAMES, output_dtype
from .._base.pages import channels_of, check_cache, check_cache_pair, check_integers
from .._base.scaled_rows import CHANNELS, LATENT, SCALED_ROWS, has_scaled_rows
from .._base.sizes import MAX_KEY_DIM, MAX_LENGTH, MAX_SMALL_DIM, MAX_VALUE_DIM
from .._base.spec import Operand, Spec, contiguous_strides
from .call import Call


class Layout(NamedTuple):
    """How the caller orders the axes. Everything after the checks sees (batch, seq, heads, dim)."""

    ragged: bool  # there is no batch axis, so it becomes a batch of one
    heads_first: bool
    keeps_strides: bool

    def view(self, tensor: Operand) -> Operand:
        if self.ragged:
            return tensor.with_axes(4) if isinstance(tensor, Spec) else tensor[None]
        return tensor.transpose(1, 2) if self.heads_first else tensor

    def result(self, like: Spec, dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and the strides, in the caller's order, of a new tensor with the rows of a viewed one."""
        axes = (1, 2, 3) if self.ragged else (0, 2, 1, 3) if self.heads_first else (0, 1, 2, 3)
        sizes = (*like.shape[:3], dim)
        shape, own_shape, own_strides, dense = (
            tuple([each[axis] for axis in axes])
            for each in (sizes, like.shape, like.strides, contiguous_strides(sizes))
        )
        return shape, _strides_like(own_shape, own_strides, dim) if self.keeps_strides else dense


@functools.lru_cache(maxsize=1024)
def _strides_like(shape: tuple[int, ...], strides: tuple[int, ...], dim: int) -> tuple[int, ...]:
    """Those that PyTorch's attention operators give their results."""
    if dim == shape[-1]:
        return torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    return torch.empty_permuted((*shape[:-1], dim), order, device="meta").stride()


class Inputs(NamedTuple):
    q: Spec
    k: Spec  # or the cache, as (pages, page_size, kv_heads, dim)
    v: Spec  # likewise; or, if `transposed_v`, as the FP8 kernels read it
    transposed_v: bool
    layout: Layout
    batch: int  # 1 if it is ragged
    queries: int
    keys: int  # over a paged cache, what a row of the table holds
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    v_in_k: bool = False
    half_output: bool = False
    q_tail: Spec | None = None  # the channels that `q` lacks of `head_dim`

    @property
    def group(self) -> int:
        """The query heads of a KV head."""
        return self.heads // self.kv_heads

    @property
    def dtype(self) -> torch.dtype:
        return self.q.dtype

    @property
    def out_dtype(self) -> torch.dtype:
        return output_dtype(self.dtype, self.half_output)

    @property
    def has_large_heads(self) -> bool:
        return max(self.head_dim, self.value_dim) > MAX_SMALL_DIM

    @property
    def scaled_rows(self) -> bool:
        return has_scaled_rows(self.k)

    @property
    def are_empty(self) -> bool:
        return 0 in (self.batch, self.queries, self.keys, self.heads)


def check_inputs(call: Call) -> Inputs:
    layout = Layout(call.is_ragged(), call.heads_first, call.keeps_strides)
    inputs = (_check_paged if call.reads_cache() else _check_unpaged)(call, layout)
    if inputs.transposed_v and inputs.has_large_heads:
        raise ValueError(f"v is transposed, which needs head dims of at most {MAX_SMALL_DIM}; pass it as it was")
    return inputs._replace(v_in_k=bool(call.v_in_k), half_output=call.wants_half_output())


def _tokens_first(name: str, tensor: Any, layout: Layout) -> Spec:
    check_tensor(name, tensor)
    check_rank(name, tensor.shape, layout.ragged)
    return tensor.transpose(1, 2) if layout.heads_first else tensor


def _check_unpaged(call: Call, layout: Layout) -> Inputs:
    q, k, v = (_tokens_first(name, tensor, layout) for name, tensor in zip("qkv", call, strict=False))
    v_shape = v.shape if call.v_size is None else (v.shape[0], call.v_size[0], v.shape[1], call.v_size[1])
    check_dtype("q", q.dtype)
    for name, tensor, shape in (("q", q, q.shape), ("k", k, k.shape), ("v", v, v_shape)):
        check_shape(name, shape, layout.ragged, MAX_VALUE_DIM if name == "v" else MAX_KEY_DIM)
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but must have q's, {q.dtype}")
        check_same_device(name, tensor.device, q.device)
    if k.shape[:-3] != q.shape[:-3] or k.shape[-1] != q.shape[-1]:
        wanted = "".join(f"batch {size} and " for size in q.shape[:-3])
        raise ValueError(f"k has shape {k.shape}, but must have q's {wanted}head dim {q.shape[-1]}")
    if v_shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v has shape {v_shape}, but must have k's, {k.shape}, apart from the head dim")
    q, k, v = q.with_axes(4), k.with_axes(4), v.with_axes(4)
    return _finish("k", q, k, v, call.v_size is not None, layout, k.shape[1], v_shape[-1])


def _check_paged(call: Any, layout: Layout) -> Inputs:
    k_cache, v_cache = call.k, call.v
    if call.kind == "sparse":
        check_cache_pair(k_cache, v_cache)
        check_integers("indices", call.page_table, k_cache)
    else:
        check_cache(k_cache, v_cache, call.page_table, call.cache_seqlens)
    q, (batch, entries) = _tokens_first("q", call.q, layout), call.page_table.shape
    check_dtype("q", q.dtype, STORAGE_NAMES)
    check_shape("q", q.shape, layout.ragged)
    check_same_device("k_cache", k_cache.device, q.device)
    if has_scaled_rows(k_cache):
        check_dtype("q", q.dtype, (torch.bfloat16,))
        k_cache, v_cache = (cache._replace(dtype=SCALED_ROWS) for cache in (k_cache, v_cache))
    elif k_cache.dtype != q.dtype and k_cache.dtype not in FP8_STORAGE:
        raise TypeError(f"k_cache has dtype {k_cache.dtype}, but must have q's, {q.dtype}, or an FP8 one")
    head_dim = q.shape[-1] + (0 if call.q_tail is None else call.q_tail.shape[-1])
    if channels_of(k_cache, CHANNELS) != head_dim:
        raise ValueError(f"k_cache has shape {k_cache.shape}, but must have q's head dim {head_dim}")
    if not layout.ragged and q.shape[0] != batch:
        raise ValueError(f"q has shape {q.shape}, but must have page_table's batch of {batch}")
    keys = min(entries * (1 if call.kind == "sparse" else k_cache.shape[1]), MAX_LENGTH) if k_cache.shape[0] else 0
    inputs = _finish("k_cache", q.with_axes(4), k_cache, v_cache, False, layout, keys, channels_of(v_cache, LATENT))
    return inputs if call.q_tail is None else inputs._replace(head_dim=head_dim, q_tail=call.q_tail.with_axes(4))


def _finish(
    k_name: str, q: Spec, k: Spec, v: Spec, transposed_v: bool, layout: Layout, keys: int, value_dim: int
) -> Inputs:
    (batch, queries, heads, head_dim), kv_heads = q.shape, k.shape[2]
    if heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"{k_name} has {kv_heads} heads, but their number must divide q's {heads}")
    check_device("q", q.device)
    return Inputs(q, k, v, transposed_v, layout, batch, queries, keys, heads, kv_heads, head_dim, value_dim)
