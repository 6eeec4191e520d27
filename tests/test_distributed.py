"""Real processes over gloo, on the CPU or sharing one GPU. As a program it is one of the ranks."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist

import fa3
from gradients import gradients_of
from support import BF16, ROOT, error, finish, make_inputs, reference, run_python, start_python

pytestmark = pytest.mark.slow


LENGTH = 264
DOCUMENTS = [0, 1, 40, 40, 170, 260]  # one is empty, most cross shards, and the last tokens are in none


def check_sharded(attention, own, device, group, documents=None, batch=2, heads=4, kv_heads=2, **options):
    sizes = {"batch": batch, "queries": LENGTH, "heads": heads, "kv_heads": kv_heads, "value_dim": 64}
    inputs, own = make_inputs(device, data="biased", **sizes), own.to(device)
    dout, dlse = torch.randn_like(inputs[0][..., :64]), torch.randn(batch, heads, LENGTH, device=device)
    meaning = options = {"softcap": 30.0, **options}
    if documents:
        offsets = torch.tensor(documents, dtype=torch.int32, device=device)
        number = (torch.arange(LENGTH, device=device)[:, None] >= offsets).sum(1)
        visible = (number[:, None] == number) & (number > 0) & (number < len(documents))
        meaning, options = {**options, "mask": visible}, {**options, "cu_seqlens": offsets}
        dlse *= visible.any(1)

    def sharded(q, k, v, sinks):
        out, lse = attention(q, k, v, group, return_lse=True, **options)
        want, want_lse = reference(*inputs, **meaning)
        assert error(out.detach(), want[:, own]) < 0.005
        torch.testing.assert_close(lse.detach().double(), want_lse[..., own], atol=0.02, rtol=1e-3)
        assert error(*(x.detach().nan_to_num(neginf=0) for x in (lse, want_lse[..., own]))) < 1e-3
        return out, lse

    def plain(q, k, v, sinks):
        return reference(q, k, v, dtype=q.dtype, **meaning)

    found = gradients_of(sharded, [x[:, own] for x in inputs], None, dout[:, own], dlse[..., own])
    rounded, exact = (gradients_of(plain, inputs, None, dout, dlse, dtype) for dtype in (BF16, torch.float64))
    for ours, theirs, want in zip(found, rounded, exact, strict=True):
        assert error(ours, want[:, own]) < 2 * error(theirs, want)


def check_ring(device, group, **options):
    check_sharded(
        fa3.distributed.ring_attention, fa3.distributed.zigzag_indices(LENGTH, group), device, group, **options
    )


def check_ulysses(device, group, **options):
    own = torch.arange(LENGTH).chunk(dist.get_world_size(group))[dist.get_rank(group)]
    check_sharded(fa3.distributed.ulysses_attention, own, device, group, **options)


def check_patterns(device):
    for causal in (False, True):
        check_ring(device, None, causal=causal, documents=DOCUMENTS)
        for window in ((5, 3), (33, 34), (-1, 70), [100, -1]):  # the first three leave whole shards unseen
            check_ring(device, None, causal=causal, window_size=window)
    check_ring(device, None, causal=True, documents=[7, 200], window_size=(50, 0))
    check_ulysses(device, None, heads=12, kv_heads=3)
    check_ulysses(device, None, causal=True, window_size=(50, 0), kv_heads=1)
    check_ulysses(device, None, causal=True, documents=DOCUMENTS, batch=1, kv_heads=4)
    for shape in ((2, 1, 1, LENGTH), (4, LENGTH, LENGTH)):
        check_ulysses(device, None, mask=torch.rand(shape, device=device) < 0.7)


def check_states(device):
    q, k, v = make_inputs(device, batch=3, queries=1, keys=900, heads=8, kv_heads=2)
    edges = [*[0, 0, 1, 500][: dist.get_world_size()], 900]
    shard = slice(edges[dist.get_rank()], edges[dist.get_rank() + 1])
    out, lse = fa3.distributed.all_reduce_states(*fa3.forward(q, k[:, shard], v[:, shard], return_lse=True))
    want, want_lse = reference(q, k, v)
    assert out.dtype == BF16 and error(out, want) < 0.005 and error(lse, want_lse) < 1e-5


def check_refusals():
    with pytest.raises(ValueError, match=r"k is .* on rank 1, but must be rank 0's"):
        fa3.distributed.ring_attention(*make_inputs("cpu", queries=8 + 2 * dist.get_rank()))
    with pytest.raises(ValueError, match="one even length"):
        fa3.distributed.ring_attention(*make_inputs("cpu", queries=7), causal=True)
    with pytest.raises(ValueError, match="length must be a multiple"):
        fa3.distributed.zigzag_indices(7)
    with pytest.raises(TypeError, match="group must be a ProcessGroup"):
        fa3.distributed.ring_attention(*make_inputs("cpu"), "world")
    for attention in (fa3.distributed.ring_attention, fa3.distributed.ulysses_attention):
        with pytest.raises(ValueError, match=r"cu_seqlens\[1\] is 99, but must be from 0 to the whole sequence's"):
            attention(*make_inputs("cpu", batch=1, queries=8, heads=4), cu_seqlens=torch.tensor([0, 99]).int())
        with pytest.raises(ValueError, match="window_size"):
            attention(*make_inputs("cpu", queries=8, heads=4), window_size=(-2, 0))
    with pytest.raises(ValueError, match="q has 3 heads, but the group's size"):
        fa3.distributed.ulysses_attention(*make_inputs("cpu", heads=3))
    with pytest.raises(ValueError, match=r"mask is torch\.bool of \(8,\), but must be boolean and broadcast to"):
        fa3.distributed.ulysses_attention(*make_inputs("cpu", queries=8, heads=4), mask=torch.ones(8).bool())


@pytest.mark.parametrize("size", [2, 4])
def test_ranks(device, size, tmp_path):
    ranks = [
        start_python(__file__, device, rank, size, tmp_path / "store", OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo")
        for rank in range(size)
    ]
    assert all("checked" in finish(process)[0] for process in ranks)


def test_the_torchrun_example(device):
    size = 2 if device == "cpu" else torch.cuda.device_count()
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", size)
    printed = run_python(*launcher, ROOT / "examples" / "ring_attention.py", GLOO_SOCKET_IFNAME="lo", **hidden)[0]
    assert printed.count("of one device's") == size


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        fa3.distributed.ring_attention(*make_inputs("cpu"))


if __name__ == "__main__":
    device, rank, size, store = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=3), size, rank)
    torch.manual_seed(0)
    pairs = [dist.new_group(list(range(first, size, 2))) for first in range(2)]
    for group, causal in ((None, False), (None, True), (pairs[rank % 2], True)):
        check_ring(device, group, causal=causal)
        check_ulysses(device, group, causal=causal)
    check_patterns(device)
    check_states(device)
    check_refusals()
    dist.destroy_process_group()
    print("checked")
