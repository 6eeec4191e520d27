"""Paged caches for the tests, and their reference. As a program it runs random and bad calls for compute-sanitizer."""

import math
import random
from unittest import mock

import torch

import fa3
from stand_in import forget_plans
from support import (
    BF16,
    E5M2,
    FEATURES,
    FP8,
    FP8_LSE_SLACK,
    FP16,
    TOLERANCE,
    compare,
    draw,
    for_fa3,
    offsets_of,
    poisoned_like,
    ragged_reference,
)

LAYOUTS = {  # of K's and V's caches in one (2, pages, page_size, heads, dim) tensor: the order in which it is stored
    "nhd": (0, 1, 2, 3, 4),
    "hnd": (0, 1, 3, 2, 4),
    "interleaved": (1, 2, 0, 3, 4),
    "channels-first": (0, 1, 3, 4, 2),
}
SEEDS = range(40)


def nan_caches(pages, page_size, heads, dim, layout="nhd"):
    shape, order = (2, pages, page_size, heads, dim), LAYOUTS[layout]
    return torch.full([shape[axis] for axis in order], math.nan).permute([order.index(axis) for axis in range(5)])


class Batch:
    """Requests over a cache whose unused slots hold NaN, and whose unused table entries are outside it.

    It is made on the CPU, so that a sanitizer has less to watch.
    """

    def __init__(
        self,
        device,
        queries,
        keys,
        *,
        dtype=BF16,
        storage=None,
        page_size=16,
        heads=(8, 2),
        dims=(128, 128),
        layout="nhd",
        data="noise",
    ):
        """`queries` is a list for a ragged batch, and otherwise every request's number."""
        self.ragged = isinstance(queries, list)
        self.queries, self.keys = queries if self.ragged else [queries] * len(keys), keys
        counts, storage = [-(-length // page_size) for length in keys], storage or dtype
        table = torch.tensor([-1, 2**31 - 1])[torch.randint(2, (len(keys), max(*counts, 1)))]
        for row, pages in zip(table, (torch.randperm(sum(counts)) + 1).split(counts), strict=True):
            row[: len(pages)] = pages
        requests = torch.repeat_interleave(torch.tensor(keys))
        positions = torch.cat([torch.arange(length) for length in keys])
        self.slots = table[requests, positions // page_size], positions % page_size
        tokens = draw((2, sum(keys), heads[1], max(dims)), "cpu", data)
        caches = nan_caches(sum(counts) + 1, page_size, heads[1], max(dims), layout)
        caches[:, self.slots[0], self.slots[1]] = tokens
        caches, tokens = caches.to(storage).to(device), tokens.to(storage).to(device)
        self.k_cache, self.v_cache = (cache[..., :dim] for cache, dim in zip(caches, dims, strict=True))
        self.k, self.v = (rows[..., :dim] for rows, dim in zip(tokens, dims, strict=True))
        self.q = draw((sum(self.queries), heads[0], dims[0]), "cpu", data).to(dtype).to(device)
        self.table, self.lengths = table.int().to(device), torch.tensor(keys).int().to(device)
        self.offsets = offsets_of(self.queries, device)

    def run(self, out_dtype=None, **options):
        """The output, which was poisoned, and the LSE, both as those of a ragged batch."""
        q = self.q if self.ragged else self.q.unflatten(0, (len(self.keys), -1))
        options |= {
            "cu_seqlens_q": self.offsets if self.ragged else None,
            "out": poisoned_like(q, self.v.shape[2], out_dtype),
        }
        out, lse = fa3.forward_paged(
            q, self.k_cache, self.v_cache, self.table, self.lengths, return_lse=True, **options
        )
        return (out, lse) if self.ragged else (out.flatten(0, 1), lse.transpose(0, 1).flatten(1))

    def _descaled(self, tensor, descale, lengths):
        by_head = torch.as_tensor(1.0 if descale is None else descale).to(tensor.device, torch.float64)
        by_head = by_head.expand(len(lengths), self.k.shape[1]).repeat_interleave(tensor.shape[1] // self.k.shape[1], 1)
        return tensor.double() * by_head.repeat_interleave(torch.tensor(lengths, device=tensor.device), 0)[..., None]

    def reference(self, **options):
        sides = (("q", self.q, self.queries), ("k", self.k, self.keys), ("v", self.v, self.keys))
        inputs = [self._descaled(tensor, options.get(f"{name}_descale"), lengths) for name, tensor, lengths in sides]
        features = {name: value for name, value in options.items() if name in FEATURES}
        return ragged_reference(*inputs, self.offsets, offsets_of(self.keys, "cpu"), **features)

    def check(self, **options):
        wanted, (out, lse) = self.reference(**options), self.run(**for_fa3(options))
        if options.get("fp8"):
            compare((out, lse), wanted, TOLERANCE[FP8], FP8_LSE_SLACK, options.get("softcap"))
        else:  # FP8 is widened exactly, so only the output's type matters
            compare((out, lse), wanted, TOLERANCE[out.dtype], softcap=options.get("softcap"))
        return out, lse


def random_batch(seed, device):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    dtype, storage = pick.choice([(BF16, BF16), (FP16, FP16), (BF16, FP8), (FP16, E5M2), (FP8, FP8)])
    requests, kv_heads = pick.randint(1, 5), pick.randint(1, 3)
    heads = kv_heads * pick.choice([1, 2, 5, 8])
    keys = [pick.choice([90, 700, 2300]), *pick.choices(range(400), k=requests - 1)]
    queries = pick.choice([1, 2, 70, pick.choices([0, 1, 1, 3, 150], k=requests - 1)])
    queries = [40, *queries] if isinstance(queries, list) else queries
    batch = Batch(
        device,
        queries,
        keys,
        dtype=dtype,
        storage=storage,
        page_size=pick.choice([1, 3, 16, 24, 256]),
        heads=(heads, kv_heads),
        dims=pick.choice([(64, 64), (128, 128), (256, 256), (72, 72), (192, 128)]),
        layout=pick.choice(["nhd", "hnd", "interleaved"]),
    )
    mask_shape = [pick.choice([1, size]) for size in (requests, heads, max(batch.queries))]
    bias = (torch.randn(heads, max(keys)) / 2).to(device)
    features = {
        "causal": True,
        "window_size": (pick.choice([-1, 40, 500]), pick.choice([-1, 0, 100])),
        "softcap": pick.choice([1.0, 30.0]),
        "sinks": torch.randn(heads).to(device, BF16),
        "mask": (torch.rand(*mask_shape, max(keys)) < (torch.arange(max(keys)) // 200 + 1) % 3 / 2).to(device),
        "score_mod": lambda score, batch, head, q_index, kv_index: score + bias[head, kv_index] + (q_index + batch) % 3,
        "num_splits": pick.choice([1, 3]),
    }
    return batch, {name: value for name, value in features.items() if pick.random() < 0.35}


def run_bad_values(device, **options):
    """Nothing is promised of the results."""
    for storage, page_size in ((BF16, 16), (BF16, 3), (FP8, 16)):
        batch = Batch(device, [1, 200, 2, 1], [1500, 300, 40, 7], storage=storage, page_size=page_size)
        wild = torch.tensor([-1, -(2**31), 2**31 - 1, len(batch.k_cache), 1, 1]).int()
        for lengths in ([1500, 300, 40, 7], [2**31 - 1, 1505, -5, -(2**31)], [10**6] * 4):
            for offsets in ([0, 1, 201, 203, 204], [204, 0, 204, 0, 204], [-7, 1, 2**31 - 1, 3, 900]):
                batch.table = wild[torch.randint(6, batch.table.shape)].to(device)
                batch.lengths, batch.offsets = (torch.tensor(each).int().to(device) for each in (lengths, offsets))
                for longest in (None, 1, 8):
                    batch.run(causal=True, max_seqlen_q=longest, **options)


if __name__ == "__main__":
    for seed in SEEDS:
        batch, options = random_batch(seed, "cuda")
        batch.run(**options)
    for page_size in (1, 3, 16, 129, 4096):
        for queries in (1, 40):
            Batch("cuda", queries, [page_size + 1], page_size=page_size).run()
    for keys in ([700, 0, 33], [40] * 80):  # crews of two warps
        Batch("cuda", 7, keys, storage=FP8).run(causal=True)
    Batch("cuda", 40, [2000] * 70).run(causal=True, batch_invariant=True)  # parts that are folded
    run_bad_values("cuda")
    run_bad_values("cuda", batch_invariant=True)
    for page_size in (3, 16):
        Batch("cuda", [1, 200, 9], [40, 700, 300], dtype=FP8, page_size=page_size).run(causal=True, fp8=True)
    with mock.patch("fa3._attention.choice.unpaging_pays", return_value=True):
        forget_plans()
        run_bad_values("cuda")
    torch.cuda.synchronize()
