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


def check_ring(device, group, causal):
    inputs = make_inputs(device, batch=2, queries=264, heads=4, kv_heads=2, value_dim=64, data="biased")
    dout, dlse = torch.randn_like(inputs[0][..., :64]), torch.randn(2, 4, 264, device=device)
    own, options = fa3.distributed.zigzag_indices(264, group).to(device), {"causal": causal, "softcap": 30.0}

    def ring(q, k, v, sinks):
        out, lse = fa3.distributed.ring_attention(q, k, v, group, return_lse=True, **options)
        want, want_lse = reference(*inputs, **options)
        assert error(out.detach(), want[:, own]) < 0.005 and error(lse.detach(), want_lse[..., own]) < 1e-3
        return out, lse

    def plain(q, k, v, sinks):
        return reference(q, k, v, dtype=q.dtype, **options)

    found = gradients_of(ring, [x[:, own] for x in inputs], None, dout[:, own], dlse[..., own])
    rounded, exact = (gradients_of(plain, inputs, None, dout, dlse, dtype) for dtype in (BF16, torch.float64))
    for ours, theirs, want in zip(found, rounded, exact, strict=True):
        assert error(ours, want[:, own]) < 2 * error(theirs, want)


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
        check_ring(device, group, causal)
    check_states(device)
    check_refusals()
    dist.destroy_process_group()
    print("checked")
