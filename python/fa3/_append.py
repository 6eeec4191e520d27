"""Writes new keys and values into a paged cache."""

import itertools
from typing import Any

import torch

from ._checks import check_device, check_same_device, check_shape, check_tensor, check_writable, reads_values
from ._kernels.append import NewTokens, run_append
from ._kernels.common import FP8_STORAGE, as_bits
from ._memory import may_overlap
from ._paged_cache import check_cache, find_slots
from ._ragged import check_offset_tensor, check_offset_values
from ._validate import split_descale


def run_append_call(
    sources: tuple[Any, Any],
    caches: tuple[Any, Any],
    page_table: Any,
    cache_seqlens: Any,
    offsets: Any,
    descales: tuple[Any, Any],
) -> None:
    check_cache(*caches, page_table, cache_seqlens)
    check_device("k_cache", caches[0].device)
    batch, ragged = len(page_table), offsets is not None
    k, v = (_check_new(*side, batch, ragged) for side in zip("kv", sources, caches, descales, strict=True))
    if (v.source.shape[1], v.source.dtype) != (k.source.shape[1], k.source.dtype):
        raise ValueError(
            f"v has {v.source.shape[1]} tokens of {v.source.dtype}, "
            f"but must have k's {k.source.shape[1]} of {k.source.dtype}"
        )
    if ragged:
        check_offset_tensor("cu_seqlens", offsets, sources[0], "k", batch)
    if reads_values(k.cache):
        bounds = offsets.tolist() if ragged else [index * k.source.shape[1] for index in range(batch + 1)]
        check_offset_values("cu_seqlens", bounds, "k", k.source.shape[:2].numel())
        counts = [end - start for start, end in itertools.pairwise(bounds)]
        slots = find_slots(k.cache, page_table, cache_seqlens.tolist(), counts)
        _check_distinct(slots, counts)
    if batch == 0 or k.source.numel() == 0:
        return
    k, v = (new._replace(source=new.source.clone()) if may_overlap(new.source, *caches) else new for new in (k, v))
    torch.autograd.graph.increment_version(caches)
    if k.cache.is_cuda:
        run_append(k, v, page_table, cache_seqlens, offsets.contiguous() if ragged else None)
    elif slots:
        for new in (k, v):
            _append_on_cpu(new, slots, bounds[0], counts)


def _check_new(name: str, source: Any, cache: torch.Tensor, descale: Any, batch: int, ragged: bool) -> NewTokens:
    check_tensor(name, source)
    check_shape(name, source.shape, ragged)
    check_same_device(name, source.device, cache.device, "k_cache")
    if source.shape[-2:] != cache.shape[2:] or (not ragged and len(source) != batch):
        raise ValueError(
            f"{name} has shape {tuple(source.shape)}, but must have {name}_cache's heads and dim, "
            f"{tuple(cache.shape[2:])}, and page_table's batch of {batch}"
        )
    if source.shape[:-2].numel() >= 2**31:
        raise ValueError(f"{name} has {source.shape[:-2].numel()} tokens; fewer than 2^31 are supported")
    quantizes = cache.dtype in FP8_STORAGE and source.dtype in (torch.bfloat16, torch.float16)
    if source.dtype != cache.dtype and not quantizes:
        raise TypeError(
            f"{name} has dtype {source.dtype}, but must have {name}_cache's, {cache.dtype}, or 16 bits for an FP8 cache"
        )
    if descale is not None and not quantizes:
        raise ValueError(f"{name}_descale is only for 16-bit tokens and an FP8 cache, but both are {cache.dtype}")
    check_writable(f"{name}_cache", cache)
    factor, tensor = split_descale(f"{name}_descale", descale, cache, batch)
    if abs(factor) < 1e-30:
        raise ValueError(f"{name}_descale is {factor}, but must be at least 1e-30 in size")
    return NewTokens(source.unsqueeze(0) if ragged else source, cache, factor, tensor)


def _check_distinct(slots: list[tuple[int, int]], counts: list[int]) -> None:
    requests = (request for request, count in enumerate(counts) for _ in range(count))
    writers: dict[tuple[int, int], int] = {}
    for request, (page, slot) in zip(requests, slots, strict=True):
        if (page, slot) in writers:
            raise ValueError(
                f"requests {writers[page, slot]} and {request} both write slot {slot} of page {page} by page_table"
            )
        writers[page, slot] = request


def _append_on_cpu(new: NewTokens, slots: list[tuple[int, int]], first_token: int, counts: list[int]) -> None:
    rows, cache = new.source.flatten(0, 1)[first_token : first_token + len(slots)], new.cache
    if rows.dtype != cache.dtype:
        descale = rows.new_tensor(new.host_descale, dtype=torch.float32) if new.descale is None else new.descale
        by_request = descale.expand(len(counts), rows.shape[1])
        by_token = by_request.repeat_interleave(torch.tensor(counts, device="cpu"), dim=0)
        largest = torch.finfo(cache.dtype).max
        rows = (rows.float() / by_token[..., None]).clamp(-largest, largest).to(cache.dtype)
    as_bits(cache)[tuple(torch.tensor(slots, device="cpu").T)] = as_bits(rows)
