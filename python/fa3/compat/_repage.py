"""Views a paged cache so that requests start elsewhere than at their first slot. Nothing is read on the host."""

import math
from typing import NamedTuple

import torch

from .._base.sizes import ceil_div
from ._parts import Side


class Cache(NamedTuple):
    """As forward_paged takes it."""

    k: torch.Tensor
    v: torch.Tensor
    table: torch.Tensor
    lengths: torch.Tensor

    @property
    def capacity(self) -> int:
        return self.table.shape[1] * self.k.shape[1]

    @property
    def has_slots(self) -> bool:
        return self.table.numel() > 0 and len(self.k) > 0


def _steps(cache: torch.Tensor, size: int) -> tuple[int, int, int]:
    """A stride that reaches every run of `size` slots, and how many of it lie between pages and between runs."""
    page = cache.stride(0) if len(cache) > 1 else 0
    run = cache.stride(1) * size if cache.shape[1] > size else 0
    stride = math.gcd(page, run) or 1
    return stride, page // stride, run // stride


def _repage(cache: Cache, starts: torch.Tensor, lengths: torch.Tensor, span: int, size: int) -> Cache:
    """Row i has up to `span` keys from `starts[i]` on. `size` divides the starts and the page size."""
    k, v, (pages, page_size) = cache.k, cache.v, cache.k.shape[:2]
    if _steps(k, size)[1:] != _steps(v, size)[1:]:  # one table has to serve both
        k, v = k.contiguous(), v.contiguous()
    _, page_step, run_step = _steps(k, size)
    count = (pages - 1) * page_step + (page_size // size - 1) * run_step + 1
    k, v = (x.as_strided((count, size, *x.shape[2:]), (_steps(x, size)[0], *x.stride()[1:])) for x in (k, v))
    positions = (starts[..., None] + torch.arange(0, span, size, device=k.device)).clamp(0, cache.capacity - 1)
    found = cache.table.gather(1, positions.flatten(1) // page_size).view(positions.shape)
    table = (found * page_step + positions % page_size // size * run_step).where((found >= 0) & (found < pages), -1)
    return Cache(k, v, table.flatten(0, -2).int(), lengths.flatten().int())


def skip_padding(cache: Cache, padding: torch.Tensor) -> Cache:
    """A mask would not do: NaN in the padding would reach the output."""
    return _repage(cache, padding, cache.lengths - padding, cache.capacity, 1)


def split_off_unused(
    cache: Cache, q_offsets: torch.Tensor, used: torch.Tensor
) -> tuple[Cache, torch.Tensor, torch.Tensor]:
    """Makes a request with no keys of each request's unused queries. Returns what `split_into_chunks` does."""
    owners, ends = torch.arange(2 * len(used), device=used.device) // 2, q_offsets[:-1] + Side.of(q_offsets, used).used
    offsets = torch.cat([q_offsets[:1], torch.stack([ends, q_offsets[1:]], 1).flatten()])
    lengths = torch.nn.functional.pad(cache.lengths[:, None], (0, 1)).flatten()
    return Cache(cache.k, cache.v, cache.table[owners], lengths), offsets, owners


def split_into_chunks(
    cache: Cache, q_offsets: torch.Tensor, most_queries: int, chunk: int
) -> tuple[Cache, torch.Tensor, torch.Tensor]:
    """Makes a request of each chunk that has queries. Also returns their offsets, and the request that each was.

    A request's last part has no keys. It takes the next one's queries that lie before any key.
    """
    parts, batch = ceil_div(min(most_queries, cache.capacity) - 1, chunk) + 2, len(cache.table)
    keys, queries = cache.lengths[:, None].clamp(0, cache.capacity), q_offsets.diff()[:, None]
    first_position = keys - queries
    starts = (first_position.clamp(min=0) // chunk + torch.arange(parts, device=keys.device)) * chunk
    offsets = q_offsets[:-1, None] + (starts - first_position).clamp(min=0).minimum(queries)
    span, size = min(chunk, cache.capacity), math.gcd(chunk, cache.k.shape[1])
    chunks = _repage(cache, starts, (keys - starts).clamp(0, chunk), span, size)
    owners = torch.arange(batch * parts, device=keys.device) // parts
    return chunks, torch.cat([offsets.flatten().int(), q_offsets[-1:]]), owners
