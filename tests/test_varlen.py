"""Ragged batches."""

import math
import random

import pytest
import torch

import fa3
from support import (
    BF16,
    FP8,
    QUANTIZED_TOLERANCE,
    TOLERANCE,
    all_head_dims,
    all_paths,
    both_masks,
    check,
    error,
    make_ragged,
    offsets_of,
    ragged_reference,
)

UNEVEN = [300, 1, 0, 129, 2100, 128, 47]


@all_paths
@all_head_dims
@both_masks
@pytest.mark.parametrize(("heads", "data"), [(2, "noise"), (6, "biased"), (8, "spiky")])
def test_matches_float64(device, dtype, fp8, dim, causal, heads, data):
    inputs = make_ragged(
        device, dtype, [200, 3, 5, 129, 260, 0, 90], UNEVEN, heads=heads, kv_heads=2, dim=dim, data=data
    )
    check(*inputs, causal=causal, fp8=fp8)


@all_paths
@pytest.mark.parametrize(
    ("queries", "keys"),
    [([200, 0, 50], [200, 0, 50]), ([9, 7, 5], [200, 0, 50]), ([1, 0, 1], [3, 0, 5]), ([4, 4], [0, 0])],
)
def test_empty_requests(device, dtype, fp8, queries, keys):
    check(*make_ragged(device, dtype, queries, keys, heads=9, kv_heads=3), fp8=fp8)


def test_no_sequences_and_no_queries(device):
    q, k, v, offsets, _ = make_ragged(device, BF16, [5])
    out, lse = fa3.forward_varlen(q, k, v, offsets[:1], offsets[:1], return_lse=True)
    assert (out == 0).all() and (lse == -math.inf).all()
    no_mask = offsets.new_ones((0, 0), dtype=torch.bool)
    assert (
        fa3.forward_varlen(q, k, v, offsets * 0, offsets * 0, max_seqlen_q=0, max_seqlen_k=0, mask=no_mask) == 0
    ).all()
    assert fa3.forward_varlen(q[:0], k, v, offsets * 0, offsets).shape == (0, 2, 128)


@all_paths
@both_masks
def test_nan_in_the_next_sequence_stays_there(device, dtype, fp8, causal):
    q, k, v, offsets, _ = make_ragged(device, torch.float32, [1, 7, 33, 300, 129, 5])
    v.fill_(1)
    spoilt = torch.bucketize(torch.arange(len(q), device=device), offsets[1:], right=True) % 2 == 1
    q[spoilt] = k[spoilt] = v[spoilt] = math.nan
    out = fa3.forward_varlen(q.to(dtype), k.to(dtype), v.to(dtype), offsets, offsets, causal=causal, fp8=fp8)
    assert (out[~spoilt].float() - 1).abs().max() < 0.02


@all_paths
def test_tokens_of_no_sequence_are_ignored_and_cleared(device, dtype, fp8):
    q, k, v, offsets, _ = make_ragged(device, torch.float32, [70, 150, 40, 300])
    for tensor in (q, k, v):
        tensor[:70] = tensor[260:] = math.nan
    out, _ = check(q.to(dtype), k.to(dtype), v.to(dtype), offsets[1:4], offsets[1:4], fp8=fp8)
    assert (out[:70] == 0).all() and (out[260:] == 0).all()


def test_descales_are_per_sequence(device):
    q, k, v, *offsets = make_ragged(device, FP8, [40, 200, 9], heads=4, kv_heads=2)
    descales = torch.rand(3, 3, 2, device=device) + 0.5
    out = fa3.forward_varlen(q, k, v, *offsets, q_descale=descales[0], k_descale=descales[1], v_descale=descales[2])
    by_token = descales.repeat_interleave(offsets[0].diff(), dim=1)[..., None]
    scaled = (
        x.double() * each.repeat_interleave(x.shape[1] // 2, dim=1) for x, each in zip((q, k, v), by_token, strict=True)
    )
    assert error(out, ragged_reference(*scaled, *offsets)[0]) < TOLERANCE[FP8]


def test_each_sequence_is_quantised_by_itself(device):
    q, k, v, offsets, _ = make_ragged(device, BF16, [300, 300])
    k[300:] += 20
    v[300:] *= 1e6
    v[303, 0] *= 1000
    out, lse = fa3.forward_varlen(q, k, v, offsets, offsets, fp8=True, return_lse=True)
    want, want_lse = ragged_reference(q, k, v, offsets, offsets)
    assert max(error(out[part], want[part]) for part in (slice(300), slice(300, None))) < QUANTIZED_TOLERANCE
    assert (lse - want_lse).abs().max() < 0.05


@pytest.mark.parametrize("group", [5, 7, 12, 71, 129])
def test_any_group_size(device, group):
    check(*make_ragged(device, BF16, [1, 33, 2], [70, 200, 2], heads=2 * group, kv_heads=2), causal=True)


def test_hints_and_strides_change_nothing(device):
    offsets = offsets_of([100, 0, 333], device).repeat_interleave(2)[::2]
    q, k, v = torch.randn(433, 3, 4, 64, device=device).bfloat16().unbind(1)
    check(q, k[:, :2], v[:, 2:], offsets, offsets, max_seqlen_q=333, max_seqlen_k=100000)
    check(q, k[:1].expand_as(k), v.mT.contiguous().mT, offsets, offsets, max_seqlen_k=333)


BAD_OFFSETS = [
    ([0, 200, 100, 300], {}, "cu_seqlens_k falls from 200 to 100 at sequence 1"),
    ([0, 100, 200, 301], {}, r"cu_seqlens_k\[3\] is 301.*300 tokens"),
    ([-1, 100, 200, 300], {}, r"cu_seqlens_k\[0\] is -1"),
    ([0, 100, 150, 300], {"max_seqlen_k": 100}, "sequence 2 of cu_seqlens_k has 150 tokens, but max_seqlen_k is 100"),
    ([0, 100, 150, 300], {"mask": (100, 100)}, "sequence 2 of cu_seqlens_k has 150 tokens, but mask covers only 100"),
]


@pytest.mark.parametrize(("values", "options", "message"), BAD_OFFSETS, ids=[case[2] for case in BAD_OFFSETS])
def test_fa3_check_names_bad_offsets(device, monkeypatch, values, options, message):
    monkeypatch.setenv("FA3_CHECK", "1")
    *arguments, good = make_ragged(device, BF16, [100] * 3)
    if "mask" in options:
        options = {"mask": good.new_ones(options["mask"], dtype=torch.bool)}
    with pytest.raises(ValueError, match=message):
        fa3.forward_varlen(*arguments, good.new_tensor(values), **options)


@pytest.mark.gpu
@all_paths
@pytest.mark.parametrize("most", [3, 90, 700])
@pytest.mark.parametrize("heads", [8, 12], ids=["boxed", "gathered"])
def test_many_sequences(dtype, fp8, most, heads):
    lengths = random.Random(most).choices(range(most), k=min(30000 // most, 1100))
    check(*make_ragged("cuda", dtype, lengths, heads=heads, kv_heads=4), causal=True, fp8=fp8)


@pytest.mark.gpu
def test_more_sequences_than_a_grid_dimension():
    q, k, v, *offsets = make_ragged("cuda", BF16, [1] * 65537, heads=1)
    assert torch.equal(fa3.forward_varlen(q, k, v, *offsets), v)


@pytest.mark.gpu
def test_tensors_past_two_billion_elements():
    storage = torch.empty(2**24 + 400, 1, 128, dtype=BF16, device="cuda")
    storage[-400:].normal_()
    offsets = offsets_of([150, 250], "cuda")
    out = fa3.forward_varlen(storage, storage, storage, offsets + 2**24, offsets + 2**24)
    assert torch.equal(out[-400:], check(*[storage[-400:]] * 3, offsets, offsets)[0])


@pytest.mark.gpu
@all_paths
def test_a_graph_follows_new_lengths_and_the_host_never_waits(dtype, fp8):
    q, k, v, offsets, _ = make_ragged("cuda", dtype, [500] * 4, heads=4, kv_heads=2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a synchronisation would end the capture
        results = fa3.forward_varlen(q, k, v, offsets, offsets, causal=True, fp8=fp8, return_lse=True)
    for lengths in ([1, 1997, 0, 2], [500] * 4, [0, 0, 130, 7], [1, 1997, 0, 2]):
        offsets.copy_(offsets_of(lengths, "cuda"))
        results[0].fill_(math.nan)
        graph.replay()
        assert all(map(torch.equal, results, check(q, k, v, offsets, offsets, causal=True, fp8=fp8)))


@pytest.mark.gpu
def test_streams_share_no_counter():
    problems = [make_ragged("cuda", BF16, lengths, heads=8) for lengths in ([3000, 10, 900], [1] * 40)]
    wanted = [check(*problem, causal=True)[0] for problem in problems]
    streams, found = [torch.cuda.Stream() for _ in problems], []
    torch.cuda.synchronize()
    for turn in range(100):
        with torch.cuda.stream(streams[turn // 2 % 2]):
            found.append(fa3.forward_varlen(*problems[turn % 2], causal=True))
    torch.cuda.synchronize()
    assert all(torch.equal(out, wanted[turn % 2]) for turn, out in enumerate(found))
