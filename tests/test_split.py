"""Dense and ragged calls that would leave the GPU idle: the decode kernel, and tiles split along their keys."""

import math

import pytest
import torch

import fa3
from support import BF16, FP8, all_head_dims, all_paths, both_masks, check, full, make_inputs, make_ragged

few_or_many = pytest.mark.parametrize("queries", [2, 150])


def test_only_what_would_leave_the_gpu_idle_is_split(stand_in):
    def choice(queries, keys, batch=1, heads=32, kv_heads=8):
        shapes = ((batch, queries, heads, 128), (batch, keys, kv_heads, 128))
        q, k = (torch.empty(128, dtype=BF16).expand(shape) for shape in shapes)
        stand_in.launches.clear()
        fa3.forward(q, k, k, causal=True)
        first = stand_in.launches[0]
        return "decoding" in first.program.title, first.params["most_parts"]

    assert choice(4, 8192) == (True, 2**30) and choice(1, 100) == (True, 1)
    assert choice(32, 32768) == (False, 16)
    assert choice(4096, 4096, heads=4, kv_heads=4) == (False, 2)
    for sizes in ((8192, 8192), (256, 256), (128, 32768, 16)):
        assert choice(*sizes) == (False, 1)


@all_paths
@all_head_dims
@both_masks
@few_or_many
def test_dense(device, dtype, fp8, dim, causal, queries):
    inputs = make_inputs(device, dtype, batch=2, queries=queries, keys=4500, heads=6, kv_heads=2, dim=dim)
    out, _ = check(*inputs, causal=causal, fp8=fp8)
    assert torch.equal(out, fa3.forward(*inputs, causal=causal, fp8=fp8))


@pytest.mark.parametrize(
    ("batch", "keys", "size"), [(1, 257, 8), (3, 4096, 4), (8, 2000, 2), (9, 2000, 1), (1, 4097, 1)]
)
def test_a_short_decoding_call_is_one_launch(stand_in, batch, keys, size):
    fa3.forward(*make_inputs("cpu", batch=batch, queries=1, keys=keys, heads=8, kv_heads=8, dim=8))
    assert stand_in.launches[0].params["cluster_size"] == size and len(stand_in.launches) == (2 if size == 1 else 1)


@all_head_dims
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 1, 257), (7, 4, 1111), (14, 2, 4096), (32, 3, 300)])
def test_decoding_in_clusters(device, dim, dtype, batch, queries, keys):
    inputs = make_inputs(device, dtype, batch=batch, queries=queries, keys=keys, heads=8, kv_heads=2, dim=dim)
    check(*inputs, causal=True, sinks=torch.randn(8, device=device) + 5)
    check(*inputs, window_size=(280, 0))


@all_paths
@pytest.mark.parametrize("q_lengths", [[1, 0, 2, 1], [300, 1, 40, 5]])
def test_ragged(device, dtype, fp8, q_lengths):
    inputs = make_ragged(device, dtype, q_lengths, [9000, 50, 0, 2000], heads=8, kv_heads=2)
    check(*inputs, causal=True, fp8=fp8, max_seqlen_q=max(q_lengths), sinks=torch.randn(8, device=device) + 8)


@few_or_many
def test_means_that_the_quantiser_took_out(device, queries):
    q, k, v = make_inputs(device, queries=queries, keys=6000)
    check(q, k + 2, v + 5, fp8=True, sinks=torch.full((2,), 9.0, device=device), tolerance=0.02)


def test_causal_rows_with_fewer_blocks_than_parts(device):
    check(*make_inputs(device, queries=4200, keys=4000, heads=1), causal=True)


@pytest.mark.parametrize("left", [333, 3333])
def test_windows(device, left):
    q, k, v = make_inputs(device, queries=300, keys=4096)
    _, lse = check(q * 0, k, v, window_size=(left, -1))
    assert abs(lse[0, 0, 0] - math.log(left + 300)) < 1e-4


@few_or_many
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_masks_that_empty_whole_parts(device, dtype, queries):
    mask = torch.rand(queries, 8000, device=device) < 0.5
    mask[:, :6000], mask[0] = False, False
    check(*make_inputs(device, dtype, queries=queries, keys=8000), mask=mask)


@few_or_many
def test_parts_keep_their_weights_beside_extreme_scores(device, queries):
    v = full(0, 5000, device, dim=64)
    v[:, :1250] = 4
    assert (fa3.forward(full(131072, queries, device, dim=64), full(131072, 5000, device, dim=64), v) == 1).all()


@few_or_many
@pytest.mark.parametrize("scale", [-0.1, 0.0])
def test_odd_scales(device, queries, scale):
    check(*make_inputs(device, queries=queries, keys=3000), causal=True, softmax_scale=scale)
