"""Checks a paged cache and its page table, and follows the table on the host."""

from typing import Any

import torch

from .checks import check_dtype, check_same_device, check_tensor
from .dtypes import FP8_STORAGE, SIXTEEN_BITS, as_bits
from .scaled_rows import ROW_BYTES, has_scaled_rows
from .sizes import MAX_KEY_DIM, MAX_LENGTH, MAX_VALUE_DIM, ceil_div
from .spec import Operand, Spec

CACHE_DTYPES = (*SIXTEEN_BITS, *FP8_STORAGE)


def check_cache_pair(k_cache: Any, v_cache: Any) -> None:
    for name, cache, most_dim in (("k_cache", k_cache, MAX_KEY_DIM), ("v_cache", v_cache, MAX_VALUE_DIM)):
        check_tensor(name, cache)
        check_same_device(name, cache.device, k_cache.device, "k_cache")
        shape = tuple(cache.shape)
        if len(shape) != 4 or shape[1] < 1 or not 1 <= channels_of(cache, most_dim) <= most_dim or max(shape) >= 2**31:
            raise ValueError(
                f"{name} has shape {shape}, but must be (pages, page_size, kv_heads, dim), "
                f"with a page size of at least 1 and a dim of 1 to {most_dim}, or rows of {ROW_BYTES} bytes"
            )
        if has_scaled_rows(cache) and isinstance(cache, Spec) and not cache.is_addressable:
            raise ValueError(
                f"{name} has strides {cache.strides}, but its rows must be contiguous and aligned to 16 bytes"
            )
    if not has_scaled_rows(k_cache):
        check_dtype("k_cache", k_cache.dtype, CACHE_DTYPES)
    if v_cache.dtype != k_cache.dtype:
        raise TypeError(f"v_cache has dtype {v_cache.dtype}, but must have k_cache's, {k_cache.dtype}")
    if v_cache.shape[:3] != k_cache.shape[:3]:
        raise ValueError(
            f"v_cache has shape {tuple(v_cache.shape)}, but must start as k_cache's, {tuple(k_cache.shape)}"
        )
    if has_scaled_rows(k_cache) != has_scaled_rows(v_cache):
        raise ValueError(f"v_cache and k_cache must both have rows of {ROW_BYTES} bytes, or neither; pass one as both")


def channels_of(cache: Any, if_scaled: int) -> int:
    return if_scaled if has_scaled_rows(cache) else cache.shape[3]


def check_cache(k_cache: Any, v_cache: Any, page_table: Any, cache_seqlens: Any) -> None:
    check_cache_pair(k_cache, v_cache)
    for name, tensor in (("page_table", page_table), ("cache_seqlens", cache_seqlens)):
        check_integers(name, tensor, k_cache)
    if page_table.ndim != 2 or max(page_table.shape) > MAX_LENGTH:
        raise ValueError(f"page_table has shape {tuple(page_table.shape)}, but must be (batch, max_pages)")
    if cache_seqlens.shape != page_table.shape[:1]:
        raise ValueError(
            f"cache_seqlens has shape {tuple(cache_seqlens.shape)}, but must be (batch,) = ({page_table.shape[0]},)"
        )


def check_integers(name: str, tensor: Any, k_cache: Any) -> None:
    check_tensor(name, tensor)
    check_same_device(name, tensor.device, k_cache.device, "k_cache")
    if tensor.dtype != torch.int32:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must be torch.int32")


def check_pages(cache: Operand, request: int, table: list[int], start: int, end: int) -> None:
    """Checks that a request's positions from `start` up to `end` lie in pages that the cache has."""
    pages, page_size = cache.shape[:2]
    if end == start:
        return
    if start < 0 or end > len(table) * page_size:
        raise ValueError(
            f"request {request} needs positions {start} to {end - 1} by cache_seqlens, "
            f"but page_table holds 0 to {len(table) * page_size - 1}"
        )
    for entry in range(start // page_size, ceil_div(end, page_size)):
        if not 0 <= table[entry] < pages:
            raise ValueError(
                f"request {request} needs page_table[{request}, {entry}], which is {table[entry]}, "
                f"but the cache has pages 0 to {pages - 1}"
            )


def find_slots(
    cache: torch.Tensor, page_table: torch.Tensor, starts: list[int], counts: list[int]
) -> list[tuple[int, int]]:
    """The page and the slot of `counts[i]` tokens of each request i, from position `starts[i]`. Names a bad request."""
    page_size, slots = cache.shape[1], []
    for request, (table, start, count) in enumerate(zip(page_table.tolist(), starts, counts, strict=True)):
        check_pages(cache, request, table, start, start + count)
        slots += [(table[position // page_size], position % page_size) for position in range(start, start + count)]
    return slots


def read_request(cache: torch.Tensor, table: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """A request's tokens up to `end`, as a dense batch of one. Those before `start` are zeros."""
    positions = torch.arange(start, end, device=cache.device)
    rows = as_bits(cache)[table[positions // cache.shape[1]].long(), positions % cache.shape[1]]
    return torch.nn.functional.pad(rows, (0, 0, 0, 0, start, 0)).view(cache.dtype).unsqueeze(0)


def read_slots(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Those that the cache has, as a dense batch of one."""
    slots = slots.long()
    slots = slots[(slots >= 0) & (slots < cache.shape[0] * cache.shape[1])]
    return as_bits(cache)[slots // cache.shape[1], slots % cache.shape[1]].view(cache.dtype).unsqueeze(0)
