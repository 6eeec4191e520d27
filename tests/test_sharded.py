"""DTensors and the results of functional collectives, in real processes over gloo. As a program it is one rank."""

import datetime
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fa3
from support import BF16, FP8, error, finish, make_inputs, make_ragged, offsets_of, start_python

BATCH, TOKENS, HEADS = Shard(0), Shard(1), Shard(2)


def same(got, want):
    assert isinstance(got, DTensor) and error(got.full_tensor(), want.double()) < 0.005


def check_training(device, mesh, placements, kv_heads, compiled=False):
    def attend(q, k, v, sinks):
        hook = lambda s, b, h, i, j: s + bias[b, h, j] + h * (i - j) / 64  # noqa: E731
        return fa3.forward(q, k, v, sinks=sinks, mask=packed(mask), score_mod=hook, return_lse=True)

    whole = [*make_inputs(device, batch=4, queries=40, heads=12, kv_heads=kv_heads, dim=64), torch.randn(12).to(device)]
    bias, mask = torch.randn(4, 12, 40).to(device), (torch.rand(4, 12, 1, 40) < 0.8).to(device)
    packed = fa3.pack_mask if kv_heads == 4 else lambda x: x
    kv = placements if kv_heads == 4 else [Replicate() if each == HEADS else each for each in placements]
    layouts = (placements, kv, kv, [Replicate()] * mesh.ndim)
    shards = [distribute_tensor(x, mesh, each, src_data_rank=None) for x, each in zip(whole, layouts, strict=True)]
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    with CommDebugMode() as traffic:
        attend(*shards)
    results = []
    for each, inputs in ((function, shards), (attend, whole)):
        out, lse = each(*(x.requires_grad_() for x in inputs))
        results.append((out, lse, *torch.autograd.grad((out, lse), inputs, (out.detach(), lse.detach()))))
    for got, want in zip(*results, strict=True):
        same(got, want)
    if TOKENS not in placements and kv_heads != 3:
        assert traffic.get_total_counts() == 0 and list(results[0][0].placements) == placements


def check_dropout_and_mask_functions(device, mesh):
    """Ranks whose generators agree draw what one device would, and a function sees the indices of the whole."""
    whole = make_inputs(device, batch=4, queries=40, heads=4, dim=64)
    for placement in (BATCH, HEADS):
        results, shards = [], [distribute_tensor(x, mesh, [placement], src_data_rank=None) for x in whole]
        for inputs in (shards, whole):
            torch.manual_seed(1)
            results.append(fa3.forward(*inputs, dropout_p=0.5, mask=lambda b, h, i, j: (j + b + 2 * h) % 5 > 0))
        same(*results)
        same(*(fa3.forward(*each, return_max_logit=True)[1] for each in (shards, whole)))


def check_learned(device, mesh):
    """Each rank has a part of the gradient of what the others read too."""
    whole = [*make_inputs(device, batch=4, queries=40, heads=4, dim=64), *torch.randn(2, 4, 40, 40).to(device)]
    for placement in (BATCH, HEADS):
        layouts = zip(whole, [placement] * 3 + [Replicate()] * 2, strict=True)
        results = []
        for q, k, v, *learned in ([distribute_tensor(x, mesh, [at], src_data_rank=None) for x, at in layouts], whole):
            bias, table = (x.detach().requires_grad_() for x in learned)
            out = fa3.forward(q, k, v, bias=bias, score_mod=lambda s, b, h, i, j, x=table: s + x[h, b, j])
            results.append(torch.autograd.grad(out, (bias, table), q))
        for got, want in zip(*results, strict=True):
            same(got, want)


def check_serving(device, mesh):
    def shard(tensor, axis):
        return distribute_tensor(tensor, mesh, [Shard(axis % tensor.ndim)], src_data_rank=None)

    ragged = make_ragged(device, BF16, [30, 9], heads=8, kv_heads=4)
    same(fa3.forward_varlen(*(shard(x, -2) for x in ragged[:3]), *ragged[3:]), fa3.forward_varlen(*ragged))

    q, *caches = make_inputs(device, batch=4, queries=1, keys=16, heads=4)
    sharded, pages = (
        [shard(x.clone(), -2) for x in caches],
        (offsets_of([1] * 3, device)[:, None], offsets_of([3] * 3, device)),
    )
    fa3.append_kv(q, -q, *caches, *pages)
    fa3.append_kv(shard(q, -2), -q, *sharded, *pages)
    same(sharded[1], caches[1])
    want, lse = fa3.forward_paged(q, *caches, *pages, return_lse=True)
    same(fa3.forward_paged(shard(q, 0), *caches, *pages), want)
    out, sharded_lse = fa3.forward_paged(shard(q, -2), *sharded, *pages, return_lse=True)
    same(fa3.merge_states([out[1:], out[1:]], [sharded_lse[1:]] * 2)[1], lse[1:] + 0.6931)
    with pytest.raises(ValueError, match="k_cache is written in place"):
        fa3.append_kv(q, q, *(shard(x, 0) for x in caches), *pages)

    narrow, descale = make_inputs(device, FP8, batch=4, queries=40, heads=4), torch.rand(4, 4).to(device)
    q, k, v = (shard(x, -2) for x in narrow)
    same(fa3.forward(q, k, fa3.transpose_v(v), v_descale=descale), fa3.forward(*narrow, v_descale=descale))


def check_collective_results(device):
    q, k, v = make_inputs(device, queries=40)
    summed = collectives.all_reduce(q, "max", dist.group.WORLD)
    assert isinstance(summed, collectives.AsyncCollectiveTensor)
    assert torch.equal(fa3.forward(summed, k, v), fa3.forward(q, k, v))


@pytest.mark.slow
def test_ranks(device, tmp_path):
    """Gloo lacks collectives that DTensor needs for CUDA tensors, so a GPU runs one rank over NCCL."""
    size = 4 if device == "cpu" else 1
    environment = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ranks = [start_python(__file__, device, rank, size, tmp_path / "store", **environment) for rank in range(size)]
    assert all("checked" in finish(process)[0] for process in ranks)


if __name__ == "__main__":
    device, rank, size, store = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(minutes=3), size, rank)
    torch.manual_seed(0)
    line, square = init_device_mesh(device, (size,)), init_device_mesh(device, (size // 2 or 1, min(size, 2)))
    for placement, kv_heads in itertools.product((BATCH, HEADS, TOKENS), (4, 3, 1)):
        check_training(device, line, [placement], kv_heads)
    for placements in ([BATCH, HEADS], [HEADS, HEADS], [Replicate(), BATCH]):
        check_training(device, square, placements, 4)
    check_training(device, square, [BATCH, HEADS], 4, compiled=True)
    check_serving(device, line)
    check_dropout_and_mask_functions(device, line)
    check_learned(device, line)
    check_collective_results(device)
    dist.destroy_process_group()
    print("checked")
