"""How the backward pass divides its work."""

import heapq
import random

import pytest
import torch

import fa3
from stand_in import MULTIPROCESSORS
from support import BF16


def launched(stand_in, batch, queries, keys, heads, kv_heads, **options):
    """The main kernel's launch."""
    q = torch.empty(128, dtype=BF16).expand(batch, queries, heads, 128).requires_grad_()
    k = torch.empty(128, dtype=BF16).expand(batch, keys, kv_heads, 128)
    out = fa3.forward(q, k, k, **options)
    torch.autograd.grad(out, q, out)
    return stand_in.launches[-2]


def claims(params):
    """(stream, part, parts, tile) in the order of hopper/backward/schedule.cuh."""
    for phase in range(2):
        names = ("first_stream", "parts", "strands", "section")
        first, parts, strands, section = (params.get(f"phases[{phase}].{name}", 0) for name in names)
        for end in reversed(range(strands, 0, -max(section, 1))):
            for tile in range(params["key_tiles"]):
                for strand in range(max(end - section, 0), end):
                    yield first + strand // parts, strand % parts, parts, tile


@pytest.mark.parametrize("seed", range(40))
def test_workers_end_together(stand_in, seed):
    pick = random.Random(seed)
    batch, kv_heads, group = pick.randint(1, 3), pick.choice([1, 2, 8]), pick.choice([1, 4, 7, 12])
    causal, queries = pick.random() < 0.5, pick.randint(2000, 6000)
    keys = queries if causal else pick.choice([300, queries])
    options = {"causal": causal, "deterministic": seed % 4 == 0}
    launch = launched(stand_in, batch, queries, keys, kv_heads * group, kv_heads, **options)
    items, blocks = list(claims(launch.params)), -(-queries // 64)

    ends, visited = [0] * launch.blocks, 0
    for _, part, parts, tile in items:
        visits = sum(block % parts == part for block in range(2 * tile * causal * group, blocks * group))
        heapq.heapreplace(ends, ends[0] + visits)
        visited += visits
    assert visited == batch * kv_heads * group * sum(blocks - 2 * tile * causal for tile in range(-(-keys // 128)))
    assert len(set(items)) == len(items)
    assert max(ends) <= 1.08 * visited / MULTIPROCESSORS + 10


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("batch", "length", "heads"), [(32, 1024, 16), (1, 2**17, 4)])
def test_tiles_that_fill_the_gpu_stay_whole(stand_in, deterministic, batch, length, heads):
    launch = launched(stand_in, batch, length, length, heads, heads, causal=True, deterministic=deterministic)
    assert "divided_tiles" not in launch.params


def test_in_a_fixed_order_each_part_has_sums_of_its_own(stand_in):
    params = launched(stand_in, 1, 4096, 4096, 8, 1, causal=True, deterministic=True).params
    assert params["divided_tiles"] * params["tile_slots"] == len(list(claims(params))) > MULTIPROCESSORS
