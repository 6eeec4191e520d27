"""The batches on which attention over a paged cache is timed, and their data."""

import itertools
from dataclasses import dataclass

import torch

from .shapes import FP8

HEADS, KV_HEADS, DIM = 32, 8, 128
ROTATED_BYTES = 256 * 2**20  # five times L2
_SPREAD = tuple(round(16 * 2048 ** (index * 27 % 64 / 63)) for index in range(64))


@dataclass(frozen=True)
class Case:
    keys: tuple[int, ...]
    queries: int = 1
    storage: torch.dtype = torch.bfloat16
    dtype: torch.dtype = torch.bfloat16  # of the queries
    page_size: int = 16

    @property
    def even(self) -> bool:
        return len(set(self.keys)) == 1

    @property
    def title(self) -> str:
        keys = self.keys[0] if self.even else f"{min(self.keys)} to {max(self.keys)}"
        cache = ", all FP8" if self.dtype == FP8 else ", FP8 cache" * (self.storage == FP8)
        queries = f", {self.queries} queries" * (self.queries > 1)
        return f"{len(self.keys)} x {keys}{queries}{cache}{f', page {self.page_size}' * (self.page_size != 16)}"

    @property
    def kv_bytes(self) -> int:
        return 2 * sum(self.keys) * KV_HEADS * DIM * self.storage.itemsize

    @property
    def flops(self) -> int:
        return sum(4 * HEADS * DIM * self.queries * (2 * keys - self.queries + 1) // 2 for keys in self.keys)


def paginate(
    tokens: torch.Tensor, lengths: torch.Tensor, page_size: int, copies: int = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scatters copies of (K or V, token, head, dim) over shuffled pages. Returns both caches, and each copy's table."""
    device, counts = tokens.device, (lengths + page_size - 1) // page_size
    used = torch.arange(int(counts.max()), device=device) < counts[:, None]
    pages = torch.randperm(copies * int(counts.sum()), dtype=torch.int32, device=device)
    tables = lengths.new_full((copies, *used.shape), -1)
    tables[:, used] = pages.view(copies, -1)
    caches = tokens.new_zeros(len(tokens), len(pages), page_size, *tokens.shape[2:])
    requests = torch.repeat_interleave(lengths).long()
    positions = torch.arange(len(requests), device=device) - (lengths.cumsum(0) - lengths)[requests]
    for table in tables:
        slots = table[requests, positions // page_size].long(), positions % page_size
        caches.view(torch.uint8)[:, slots[0], slots[1]] = tokens.view(torch.uint8)
    return caches, tables


class Data:
    """The same keys in several copies, paged and contiguous. Calls take the copies in turn, so L2 holds none."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        torch.manual_seed(0)
        self.copies = -(-ROTATED_BYTES // case.kv_bytes)
        self.q = torch.randn(len(case.keys), case.queries, HEADS, DIM, device=device).to(case.dtype)
        tokens = torch.randn(2, sum(case.keys), KV_HEADS, DIM, device=device, dtype=torch.bfloat16).to(case.storage)
        self.contiguous = tokens.expand(self.copies, *tokens.shape).contiguous()
        self.lengths = torch.tensor(case.keys, dtype=torch.int32, device=device)
        self.offsets = self.lengths.new_tensor([0, *itertools.accumulate(case.keys)])
        self.caches, self.tables = paginate(tokens, self.lengths, case.page_size, self.copies)


def _both_caches(keys: tuple[int, ...], queries: int = 1, page_size: int = 16) -> list[Case]:
    return [Case(keys, queries, storage, page_size=page_size) for storage in (torch.bfloat16, FP8)]


DECODE = [
    *_both_caches((4096,) * 64),
    Case((4096,) * 64, storage=FP8, dtype=FP8),
    *_both_caches((4096,) * 64, page_size=1),
    *_both_caches(_SPREAD),
    *_both_caches((4096,) * 64, queries=4),
    *_both_caches((4096,) * 64, queries=8),
    *_both_caches((4096,) * 64, queries=16),
    Case((256,) * 256),
    Case((32768,)),
    *_both_caches((1024,) * 16),
    Case((1024,)),
]
PREFILL = [
    *_both_caches((8192,) * 2, 8192),
    *(Case((8192,) * 2, 8192, page_size=size) for size in (1, 256)),
    Case((32768,), 128),
    *(Case((8192,) * requests, 32) for requests in (12, 64)),
]
