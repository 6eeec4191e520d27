"""Boolean and packed masks."""

import itertools
import math

import pytest
import torch

import fa3
from support import BF16, all_head_dims, all_paths, both_widths, check, make_inputs, make_ragged

pytestmark = pytest.mark.usefixtures("whole_tiles")


def random_mask(device, *shape, density=0.5):
    return torch.rand(shape, device=device) < density


def block_mask(device, heads, queries, keys, block=128, density=0.3):
    blocks = random_mask(device, heads, -(-queries // block), -(-keys // block), density=density)
    return blocks.repeat_interleave(block, 1).repeat_interleave(block, 2)[:, :queries, :keys]


@all_paths
@all_head_dims
def test_empty_full_and_partial_blocks(device, dtype, fp8, dim):
    inputs = make_inputs(device, dtype, queries=500, keys=4500, heads=4, kv_heads=2, dim=dim)
    for block in (1, 50, 64, 128):
        mask = block_mask(device, 4, 500, 4500, block)
        mask[0, 7] = mask[1, 128:256] = False
        out, _ = check(*inputs, mask=mask, fp8=fp8)
    assert torch.equal(out, fa3.forward(*inputs, mask=fa3.pack_mask(mask), fp8=fp8))


@pytest.mark.parametrize("queries", [9, 200], ids=["packed", "plain"])
def test_every_way_to_broadcast(device, queries):
    inputs = make_inputs(device, batch=2, queries=queries, keys=300, heads=6, kv_heads=2)
    for shape in itertools.product(*((1, size) for size in (2, 6, queries, 300))):
        mask = random_mask(device, *shape, density=0.7)
        out, _ = check(*inputs, mask=mask)
        assert torch.equal(out, fa3.forward(*inputs, mask=mask.expand(2, 6, queries, 300)))
    for shape in ((), (300,), (queries, 300), (6, 1, 300)):
        check(*inputs, mask=random_mask(device, *shape, density=0.9))


@pytest.mark.parametrize(("queries", "keys"), [(3, 13), (5, 1001)])
def test_odd_sizes_and_strides(device, queries, keys):
    inputs = make_inputs(device, queries=queries, keys=keys)
    check(*inputs, mask=random_mask(device, queries, keys))
    check(*inputs, mask=random_mask(device, keys, queries).T)


@both_widths
@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (200, 30)}, {"softmax_scale": -0.1}], ids=str)
def test_full_blocks_still_get_the_other_masks_and_the_sign(device, dtype, options):
    inputs = make_inputs(device, dtype, queries=700, keys=600)
    check(*inputs, mask=block_mask(device, 2, 700, 600, density=0.8), **options)


@all_paths
@pytest.mark.parametrize("heads", [1, 4], ids=["shared", "by-head"])
def test_a_mask_for_each_ragged_sequence(device, dtype, fp8, heads):
    inputs = make_ragged(device, dtype, [200, 0, 3, 130], [300, 5, 400, 0], heads=4, kv_heads=2)
    check(*inputs, mask=random_mask(device, 4, heads, 200, 450), causal=True, fp8=fp8)
    check(*inputs, mask=block_mask(device, heads, 256, 400, density=0.6), causal=True, fp8=fp8)


def test_a_padding_mask_is_never_expanded(device):
    keys = random_mask(device, 2, 1, 1, 2**17)
    for mask in (keys, keys.expand(2, 16, 2**17, 2**17)):
        packed = fa3.pack_mask(mask)
        assert packed.shape == mask.shape and packed._bits.numel() == keys.numel() // 8


def test_a_packed_mask_is_a_copy(device):
    inputs, mask = make_inputs(device), random_mask(device, 200, 200)
    packed, want = fa3.pack_mask(mask), check(*inputs, mask=mask)[0]
    mask.logical_not_()
    assert torch.equal(fa3.forward(*inputs, mask=packed), want)


@pytest.mark.gpu
@both_widths
def test_empty_blocks_are_skipped(dtype):
    q, k, v = make_inputs("cuda", torch.float32, queries=3000, keys=20000, heads=8)
    mask = block_mask("cuda", 1, 3000, 20000, density=0.1)
    mask[..., 1024:17920] = mask[:, :256] = False
    want = check(q.to(dtype), k.to(dtype), v.to(dtype), mask=mask)[0]
    v[:, 1024:17920] = math.nan
    assert torch.equal(fa3.forward(q.to(dtype), k.to(dtype), v.to(dtype), mask=mask), want)


@pytest.mark.gpu
def test_more_runs_of_blocks_than_their_ring_holds():
    mask = block_mask("cuda", 1, 300, 100000, density=0.04)
    check(*make_inputs("cuda", queries=300, keys=100000, heads=1), mask=mask)


@pytest.mark.gpu
def test_a_graph_reads_a_boolean_mask_at_each_replay():
    inputs, mask = make_inputs("cuda", BF16, queries=900), block_mask("cuda", 2, 900, 900).clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fa3.forward(*inputs, mask=mask)
    for _ in range(3):
        mask.copy_(block_mask("cuda", 2, 900, 900))
        graph.replay()
        assert torch.equal(out, check(*inputs, mask=mask)[0])


@pytest.mark.gpu
def test_memory_stays_linear_under_a_padding_mask():
    inputs = make_inputs("cuda", queries=2**17, heads=1, dim=64)
    mask = (torch.arange(2**17, device="cuda") < 1000).view(1, 1, 1, -1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = fa3.forward(*inputs, mask=mask)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + 2**20
    check(inputs[0][:, :200], *inputs[1:], mask=mask)
