"""Checks that the arguments of an attention call fit together."""

import functools
from typing import Any, NamedTuple

import torch

from ._checks import (
    MAX_LENGTH,
    check_device,
    check_dtype,
    check_flag,
    check_same_device,
    check_scale,
    check_shape,
    check_tensor,
    check_writable,
)
from ._kernels.common import FP8, FP8_STORAGE, output_dtype
from ._transposed_v import TransposedV

Descale = float | torch.Tensor | None
Description = tuple[torch.Size, torch.dtype, torch.device]


class Problem(NamedTuple):
    """Worked out once for each set of shapes, because asking a tensor is slow. A ragged batch is a batch of one.

    Over a paged cache, `keys` is what a row of the table holds.
    """

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    storage: torch.dtype  # of K and V
    out_dtype: torch.dtype
    empty: bool


def check_inputs(q: Any, k: Any, v: Any, ragged: bool = False) -> Problem:
    check_tensor("q", q)
    check_tensor("k", k)
    if ragged or not isinstance(v, TransposedV):
        check_tensor("v", v)
    return _check_descriptions(
        (q.shape, q.dtype, q.device), (k.shape, k.dtype, k.device), (v.shape, v.dtype, v.device), ragged
    )


@functools.lru_cache(maxsize=512)
def _check_descriptions(q: Description, k: Description, v: Description, ragged: bool) -> Problem:
    q_shape, q_dtype, q_device = q
    check_dtype("q", q_dtype)
    for name, (shape, dtype, device) in zip("qkv", (q, k, v), strict=True):
        check_shape(name, shape, ragged)
        if dtype != q_dtype:
            raise TypeError(f"{name} has dtype {dtype}, but must have q's, {q_dtype}")
        check_same_device(name, device, q_device)
    (*batch, queries, heads, head_dim), k_shape, v_shape = q_shape, k[0], v[0]
    if (*k_shape[:-3], k_shape[-1]) != (*batch, head_dim):
        wanted = "".join(f"batch {size} and " for size in batch)
        raise ValueError(f"k has shape {tuple(k_shape)}, but must have q's {wanted}head dim {head_dim}")
    if v_shape[:-1] != k_shape[:-1]:
        raise ValueError(f"v has shape {tuple(v_shape)}, but must have k's, {tuple(k_shape)}, apart from the head dim")
    _check_groups("k", k_shape[-2], heads)
    check_device("q", q_device)
    keys, kv_heads, value_dim = v_shape[-3:]
    sizes = (1 if ragged else batch[0], queries, keys, heads, kv_heads, head_dim, value_dim)
    return Problem(*sizes, q_dtype, q_dtype, output_dtype(q_dtype), 0 in sizes)


def _check_groups(name: str, kv_heads: int, heads: int) -> None:
    if heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"{name} has {kv_heads} heads, but their number must divide q's {heads}")


def check_paged_inputs(
    q: Any, k_cache: torch.Tensor, v_cache: torch.Tensor, page_table: torch.Tensor, ragged: bool
) -> Problem:
    """The cache and its table are checked already."""
    check_tensor("q", q)
    check_dtype("q", q.dtype)
    check_shape("q", q.shape, ragged)
    check_same_device("k_cache", k_cache.device, q.device)
    check_device("q", q.device)
    (queries, heads, head_dim), (pages, page_size, kv_heads, _) = q.shape[-3:], k_cache.shape
    batch, entries = page_table.shape
    if k_cache.dtype != q.dtype and k_cache.dtype not in FP8_STORAGE:
        raise TypeError(f"k_cache has dtype {k_cache.dtype}, but must have q's, {q.dtype}, or an FP8 one")
    if k_cache.shape[3] != head_dim:
        raise ValueError(f"k_cache has shape {tuple(k_cache.shape)}, but must have q's head dim {head_dim}")
    if not ragged and q.shape[0] != batch:
        raise ValueError(f"q has shape {tuple(q.shape)}, but must have page_table's batch of {batch}")
    _check_groups("k_cache", kv_heads, heads)
    keys = min(entries * page_size, MAX_LENGTH) if pages else 0
    sizes = (1 if ragged else batch, queries, keys, heads, kv_heads, head_dim, v_cache.shape[3])
    return Problem(*sizes, q.dtype, k_cache.dtype, output_dtype(q.dtype), 0 in sizes)


def check_modes(dtype: torch.dtype, fp8: Any, fast_softmax: Any, deterministic: Any, return_lse: Any) -> None:
    if not type(fp8) is type(fast_softmax) is type(deterministic) is type(return_lse) is bool:
        check_flag("fp8", fp8)
        check_flag("fast_softmax", fast_softmax)
        check_flag("deterministic", deterministic)
        check_flag("return_lse", return_lse)
    if fast_softmax and not fp8 and dtype != FP8:
        raise ValueError(f"fast_softmax=True needs {FP8} inputs or fp8=True, but the inputs are {dtype}")


def split_descale(name: str, descale: Any, k: torch.Tensor, sequences: int) -> tuple[float, torch.Tensor | None]:
    """A descale as a factor known on the host and one that only the device can read."""
    if descale is None:
        return 1.0, None
    if k.dtype not in FP8_STORAGE:
        raise ValueError(f"{name} is only for {FP8} inputs, but they are {k.dtype}")
    if not isinstance(descale, torch.Tensor):
        return check_scale(name, descale), None
    check_tensor(name, descale)
    if descale.dtype != torch.float32:
        raise TypeError(f"{name} has dtype {descale.dtype}, but must be torch.float32")
    per_head = (sequences, k.shape[-2])
    if descale.numel() != 1 and descale.shape != per_head:
        raise ValueError(
            f"{name} has shape {tuple(descale.shape)}, but must be a scalar or (batch, kv_heads) = {per_head}"
        )
    if descale.is_cpu and descale.numel() == 1:
        return check_scale(name, descale.item()), None
    check_same_device(name, descale.device, k.device, "k")
    return 1.0, descale


def check_out(out: Any, q: torch.Tensor, value_dim: int) -> None:
    check_tensor("out", out)
    shape, dtype = (*q.shape[:-1], value_dim), output_dtype(q.dtype)
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but must have q's with v's head dim, {shape}")
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but must be {dtype} for {q.dtype} inputs")
    check_same_device("out", out.device, q.device)
    check_writable("out", out)
