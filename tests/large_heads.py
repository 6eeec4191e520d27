"""MLA's caches for the tests. As a program it runs good and bad calls with large heads for compute-sanitizer."""

import math

import torch

import fa3
from fa3._base.scaled_rows import pack_rows, unpack_rows
from gradients import run_backward
from paged import Batch
from support import BF16, FP8, make_inputs, make_ragged


def with_v_in_k(batch):
    channels = batch.v.shape[-1]
    batch.v_cache, batch.v = batch.k_cache[..., :channels], batch.k[..., :channels]
    return batch


def latent_batch(device, queries, keys, heads=16, **options):
    """V is the first 512 of K's 576 channels."""
    return with_v_in_k(Batch(device, queries, keys, heads=(heads, 1), dims=(576, 512), **{"page_size": 64} | options))


def scaled_batch(device, queries, keys, **options):
    """Over rows of 656 bytes, whose groups of channels differ in size."""
    batch = latent_batch("cpu", queries, keys, **options)
    sizes = torch.tensor([0.01, 1.7, 0.6, 1.1, 1.0]).repeat_interleave(128)[:576]
    batch.k_cache = batch.v_cache = pack_rows(batch.k_cache * sizes).to(device)
    batch.k = unpack_rows(pack_rows(batch.k * sizes)).to(device)
    batch.v = batch.k[..., :512]
    for name in ("q", "table", "lengths", "offsets"):
        setattr(batch, name, getattr(batch, name).to(device))
    return batch


def random_lists(batch, entries):
    """For each query, slots of the cache and which of the batch's keys they hold. A third is padding of all kinds."""
    slots = batch.slots[0] * batch.k_cache.shape[1] + batch.slots[1]
    chosen = torch.rand(len(batch.q), len(slots)).argsort()[:, :entries]
    padding = torch.tensor([-1, -(2**31), 2**31 - 1, math.prod(batch.k_cache.shape[:2])])
    present = torch.rand(chosen.shape) < 2 / 3
    present[0], present[-1, entries // 2 :], present[1] = False, False, True
    indices = slots[chosen].where(present, padding[torch.randint(4, chosen.shape)])
    mask = torch.zeros(len(batch.q), len(slots), dtype=torch.bool).scatter_(1, chosen, present)
    return indices.int().to(batch.q.device), mask.to(batch.q.device)


if __name__ == "__main__":
    for make, options in (
        (latent_batch, {}),
        (latent_batch, {"heads": 24}),
        (latent_batch, {"page_size": 3}),
        (latent_batch, {"storage": FP8}),
        (scaled_batch, {}),
    ):
        batch = make("cuda", [1, 9, 0, 2], [1500, 65, 40, 7], **options)
        batch.run(causal=True)
        fa3.forward_sparse(batch.q, batch.k_cache, batch.v_cache, random_lists(batch, 77)[0])
        wild = torch.tensor([-1, -(2**31), 2**31 - 1, len(batch.k_cache), 1, 1]).int()
        batch.table = wild[torch.randint(6, batch.table.shape)].cuda()
        batch.lengths = torch.tensor([2**31 - 1, 1505, -5, 700]).int().cuda()
        batch.offsets = torch.tensor([-7, 1, 2**31 - 1, 3, 900]).int().cuda()
        batch.run(causal=True), batch.run(causal=True, max_seqlen_q=3)  # from a queue, and in stretches
    latent_batch("cuda", 3, [2900, 0, 70], heads=70).run(causal=True)
    latent_batch("cuda", 1, [40] * 499 + [700], page_size=3).run()  # two workers in a block
    for longest in (500, 600):  # in ranks, without and with a merge
        ranked = latent_batch("cuda", [1] * 70, [longest, *range(0, 345, 5)], heads=65)
        ranked.run(max_seqlen_q=1)
        ranked.offsets, ranked.lengths = (x - 9 * torch.randint_like(x, 2) for x in (ranked.offsets, ranked.lengths))
        ranked.run(max_seqlen_q=1)
    k = torch.ones(4, 3, 1, 576, dtype=BF16).cuda()
    fa3.append_kv(k, k[..., :512], batch.k_cache, batch.v_cache, batch.table, batch.lengths)
    run_backward([x.cuda() for x in make_inputs("cpu", queries=130, keys=77, dim=512)], {"precise_gradients": True})
    ragged = [x.cuda() for x in make_ragged("cpu", BF16, [400], heads=4, kv_heads=2, dim=512)[:3]]
    for values in ([0, 300, 100, 400, 0], [-5, 2**31 - 1, -(2**31), 7, 401], [0, 0, 1, 2, 400]):
        offsets = torch.tensor(values).int().cuda()
        run_backward([*ragged, offsets, offsets.flip(0)], {"causal": True})
    torch.cuda.synchronize()
