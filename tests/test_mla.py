"""Large heads over caches: MLA's shared row, its FP8 forms, lists of slots, and upstream's `qv`."""

import math

import pytest
import torch

import fa3
from fa3._attention.call import Call
from fa3._attention.run import attend
from fa3._base.scaled_rows import pack_rows, unpack_rows
from large_heads import latent_batch, random_lists, scaled_batch, with_v_in_k
from paged import Batch
from support import BF16, E5M2, FP8, FP16, TOLERANCE, OperatorCalls, compare, error, make_inputs, opcheck, reference

KEYS = [700, 0, 1, 64, 129, 2300]
MIXED = [3, 1, 0, 40, 1, 7]


@pytest.mark.parametrize("page_size", [1, 3, 16, 64, 4096])
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (12, 2), (128, 2), (20, MIXED), (8, MIXED)])
def test_decode_and_prefill(device, page_size, heads, queries):
    latent_batch(device, queries, KEYS, heads, page_size=page_size).check(causal=True)


@pytest.mark.parametrize(("dtype", "storage"), [(FP16, FP16), (BF16, FP8), (FP8, FP8), (FP16, E5M2)], ids=str)
@pytest.mark.parametrize("queries", [1, 2, 5])
def test_dtypes_and_descales(device, dtype, storage, queries):
    descales = {"k_descale": 0.5, "v_descale": torch.rand(6, 1, device=device) + 0.5} if storage != FP16 else {}
    latent_batch(device, queries, KEYS, dtype=dtype, storage=storage, data="spiky").check(causal=True, **descales)


@pytest.mark.parametrize(("dtype", "storage"), [(BF16, BF16), (BF16, FP8), (FP8, FP8)], ids=str)
@pytest.mark.parametrize("queries", [1, 2, 5, MIXED], ids=str)
@pytest.mark.parametrize("skipped", [0, 3, 128])
def test_a_query_in_two_tensors(device, dtype, storage, queries, skipped):
    """As vLLM has it: the latent channels with heads first, and the rotary ones at the end of longer rows."""
    batch = latent_batch(device, queries, KEYS, dtype=dtype, storage=storage)
    latent = batch.q[..., :512].transpose(0, 1).contiguous().transpose(0, 1)
    rotary = batch.q[..., 512 - skipped :].clone()[..., skipped:]
    call = Call(batch.q, batch.k_cache, batch.v_cache, True, kind="paged", cu_seqlens_q=batch.offsets)
    call = call._replace(
        page_table=batch.table, cache_seqlens=batch.lengths, max_seqlen_q=int(batch.offsets.diff().max())
    )
    whole = attend(call)
    assert error(whole, batch.reference(causal=True)[0].view_as(whole)) < TOLERANCE[dtype]
    assert torch.equal(attend(call._replace(q=latent, q_tail=rotary)), whole)
    with OperatorCalls():
        assert torch.equal(attend(call._replace(q=latent, q_tail=rotary)), whole)


@pytest.mark.parametrize("page_size", [1, 64])
def test_scaled_rows(device, page_size):
    batch = scaled_batch(device, MIXED, KEYS, page_size=page_size)
    out, lse = batch.run(causal=True)
    batch.k_cache = batch.v_cache = batch.k_cache.view(FP8)
    assert torch.equal(batch.run(causal=True)[0], out)
    check_scaled((out, lse), batch.reference(causal=True))


def test_scaled_rows_with_v_in_a_cache_of_its_own(device):
    batch = scaled_batch(device, MIXED, KEYS)
    batch.v_cache, batch.v = pack_rows(-unpack_rows(batch.k_cache.cpu())).to(device), -batch.v
    check_scaled(batch.run(causal=True), batch.reference(causal=True))


def check_scaled(found, wanted):
    """A row's values are rounded to BF16, which moves the scores a little."""
    compare(found, wanted, TOLERANCE[BF16], (0.02, 0))


@pytest.mark.parametrize("storage", [BF16, FP8])
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window_size": (333, -1), "softcap": 3.0}], ids=["causal", "window"]
)
def test_k_and_v_apart(device, storage, options):
    Batch(device, [3, 1, 0, 90, 1, 7], KEYS, storage=storage, dims=(512, 512)).check(**options)


@pytest.mark.parametrize("storage", [BF16, FP8])
@pytest.mark.parametrize("dims", [(272, 272), (576, 512), (48, 336), (400, 16)], ids=str)
@pytest.mark.parametrize("queries", [1, 7])
def test_decoding_at_any_large_head_dim(device, storage, dims, queries):
    Batch(device, queries, KEYS, heads=(8, 2), storage=storage, dims=dims).check(causal=True)


@pytest.mark.parametrize("storage", [BF16, FP8])
@pytest.mark.parametrize("dims", [(512, 512), (320, 256), (400, 336), (576, 16)], ids=str)
@pytest.mark.parametrize("queries", [1, 20])
def test_v_in_k_at_any_large_head_dim(device, storage, dims, queries):
    with_v_in_k(Batch(device, queries, KEYS, heads=(8, 2), storage=storage, dims=dims)).check(causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("storage", [BF16, FP8])
@pytest.mark.parametrize("heads", [16, 32, 70])
@pytest.mark.parametrize("dims", [(576, 512), (320, 256)], ids=str)
@pytest.mark.parametrize(("is_latent", "requests"), [(False, 400), (True, 400), (True, 500)])
def test_workers_run_on_across_tiles(storage, heads, dims, is_latent, requests):
    """Each has several, with odd and even counts of blocks, and barriers that keep their phases."""
    batch = Batch("cuda", 1, torch.randint(330, (requests,)).tolist(), heads=(heads, 1), storage=storage, dims=dims)
    if is_latent:
        batch = with_v_in_k(batch)
    out, _ = batch.check()
    assert all(torch.equal(batch.run()[0], out) for _ in range(10))


@pytest.mark.parametrize(
    ("storage", "heads", "kernel"), [(BF16, 16, "decoding"), (BF16, 17, "panels"), (FP8, 32, "decoding")], ids=str
)
def test_the_rows_that_decoding_takes(stand_in, storage, heads, kernel):
    latent_batch("cpu", 1, [100], heads, storage=storage).run()
    (launch,) = (x for x in stand_in.launches if x.program.shared_bytes)
    assert kernel in launch.program.title


@pytest.mark.parametrize("keys", [200, 3000, 9000])
@pytest.mark.parametrize("is_latent", [False, True])
def test_decoding_without_pages(device, keys, is_latent):
    q, k, v = make_inputs(device, batch=2, queries=2, keys=keys, heads=8, kv_heads=1, dim=576, value_dim=512)
    v = k[..., :512] if is_latent else v
    for length in (keys - 1, keys):
        inputs = q, k[:, :length], v[:, :length]
        compare(fa3.forward(*inputs, causal=True, return_lse=True), reference(*inputs, True), TOLERANCE[BF16])


def test_empty_parts_merge(device):
    out, _ = (batch := latent_batch(device, 1, [0, 1, 8192])).check(causal=True, num_splits=16)
    assert not out[0].any() and torch.equal(out[1], batch.v[0].expand_as(out[1]))


def test_batch_invariance(device):
    batch = latent_batch(device, [1, 10], [3000, 400])
    together = batch.check(causal=True, batch_invariant=True)[0]
    alone = fa3.forward_paged(
        batch.q[None, :1],
        batch.k_cache,
        batch.v_cache,
        batch.table[:1],
        batch.lengths[:1],
        causal=True,
        batch_invariant=True,
    )
    assert torch.equal(alone[0], together[:1])


@pytest.mark.parametrize("heads", [16, 128])
def test_a_shared_row_is_loaded_once(stand_in, heads):
    batch = latent_batch("cpu", 1, [100], heads)
    for v_cache in (batch.v_cache, batch.v_cache, batch.v_cache.contiguous()):
        fa3.forward_paged(batch.q[None], batch.k_cache, v_cache, batch.table, batch.lengths)
    assert [x.config["kSharesV"] for x in stand_in.launches if x.program.shared_bytes] == ["true", "true", "false"]


@pytest.mark.gpu
def test_a_graph_follows_the_lengths():
    batch = latent_batch("cuda", 1, [3000, 400])
    batch.run(causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = batch.run(causal=True)
    for _ in range(5):
        batch.lengths -= 77
        graph.replay()
        assert all(map(torch.equal, replayed, batch.run(causal=True)))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_appending_scaled_rows(device, dtype):
    cache, table = torch.zeros(4, 3, 2, 656, dtype=torch.uint8, device=device), torch.tensor([[2, 0], [1, 3]]).int()
    k = (torch.randn(2, 4, 2, 576) * torch.logspace(-3, 2, 576)).to(dtype)
    k[0, 0, 0, :128] = 0
    lengths = torch.tensor([2, 0]).int()
    fa3.append_kv(k.to(device), k[..., :512].to(device), cache, cache, table.to(device), lengths.to(device))
    rows = cache.cpu()[table.long()].flatten(1, 2)
    assert torch.equal(rows[0, 2:], pack_rows(k[0])) and torch.equal(rows[1, :4], pack_rows(k[1]))
    assert not rows[0, :2].any() and not rows[1, 4:].any()
    assert error(unpack_rows(rows[0, 2:]), k[0].double()) < 0.03


def test_the_layout_of_a_scaled_row():
    row = torch.cat([torch.arange(1.0, 5).repeat_interleave(128) * 448, torch.full((64,), 3.0)])
    assert bytes(pack_rows(row).tolist()) == b"\x7e" * 512 + torch.arange(1.0, 5).numpy().tobytes() + b"\x40\x40" * 64


def test_appending_a_shared_row(device):
    cache, k = torch.zeros(2, 4, 1, 576, dtype=BF16, device=device), torch.randn(1, 8, 1, 576).to(device, BF16)
    table, lengths = (torch.tensor(each).int().to(device) for each in ([[0, 1]], [0]))
    fa3.append_kv(k, k[..., :512], cache, cache[..., :512], table, lengths)
    assert torch.equal(cache.view_as(k), k)


SPARSE = {
    "bf16": lambda device: latent_batch(device, 2, [300, 2000], 128),
    "fp8": lambda device: latent_batch(device, 2, [300, 2000], storage=FP8, page_size=5),
    "scaled": lambda device: scaled_batch(device, 2, [300, 2000], heads=70),
    "small heads": lambda device: Batch(device, 2, [300, 2000], dims=(64, 64)),
}


@pytest.mark.parametrize("kind", SPARSE)
@pytest.mark.parametrize("entries", [7, 200, 2048])
def test_lists_of_slots(device, kind, entries):
    batch = SPARSE[kind](device)
    indices, mask = random_lists(batch, entries)
    out, lse = fa3.forward_sparse(batch.q, batch.k_cache, batch.v_cache, indices, return_lse=True)
    wanted = reference(batch.q[None], batch.k[None], batch.v[None], mask=mask)
    (check_scaled if kind == "scaled" else lambda *pair: compare(*pair, TOLERANCE[BF16]))(
        (out[None], lse[None]), wanted
    )
    assert not out[0].any() and (lse[:, 0] == -math.inf).all()


def test_lists_for_a_dense_batch_with_options(device):
    batch = SPARSE["bf16"](device)
    (indices, mask), q = random_lists(batch, 100), batch.q.unflatten(0, (2, 2))
    options = {"softcap": 2.0, "sinks": torch.randn(128, device=device), "softmax_scale": 0.1}
    found = fa3.forward_sparse(
        q, batch.k_cache, batch.v_cache, indices.T.contiguous().T.unflatten(0, (2, 2)), return_lse=True, **options
    )
    k, v = (x.expand(2, -1, -1, -1) for x in (batch.k, batch.v))
    compare(found, reference(q, k, v, mask=mask.view(2, 1, 2, -1), **options), TOLERANCE[BF16], softcap=2.0)


def test_lists_under_torch_compile(device):
    batch = SPARSE["scaled"](device)
    arguments = batch.q, batch.k_cache, batch.v_cache, random_lists(batch, 7)[0]
    assert torch.equal(
        torch.compile(fa3.forward_sparse, fullgraph=True, backend="aot_eager")(*arguments),
        fa3.forward_sparse(*arguments),
    )
    opcheck(lambda: fa3.forward_sparse(*arguments))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda x: {"indices": x["indices"].long()}, TypeError, "indices has dtype torch.int64"),
        (lambda x: {"indices": x["indices"][1:]}, ValueError, r"indices has shape \(1, 5\)"),
        (lambda x: {"indices": [[0]]}, TypeError, "indices must be a torch.Tensor"),
        (lambda x: {"q": x["q"][0]}, ValueError, "q must have shape"),
        (lambda x: {"q": x["q"].half()}, TypeError, "q has dtype torch.float16"),
        (lambda x: {"q": x["q"][..., :512]}, ValueError, "k_cache has shape.*q's head dim 512"),
        (lambda x: {"v_cache": x["v_cache"][..., :512]}, ValueError, "must both have rows of 656 bytes"),
        (lambda x: {"k_cache": x["k_cache"].repeat(1, 1, 1, 2)[..., ::2]}, ValueError, "k_cache has strides"),
        (lambda x: {"k_descale": 2.0}, ValueError, "k_descale is only for"),
    ],
)
def test_bad_arguments(change, kind, message):
    cache = torch.zeros(2, 4, 1, 656, dtype=torch.uint8)
    good = {
        "q": torch.zeros(2, 16, 576, dtype=BF16),
        "k_cache": cache,
        "v_cache": cache,
        "indices": torch.zeros(2, 5).int(),
    }
    with pytest.raises(kind, match=message):
        fa3.forward_sparse(**good | change(good))


def with_qv(q, k, v, qv):
    """By the definition."""
    scale = (q.shape[3] + v.shape[3]) ** -0.5
    second = torch.einsum("bqhd,bkd->bhqk", qv.double(), v[:, :, 0].double())
    return reference(q, k, v, True, scale, bias=second * scale)[0]


@pytest.mark.parametrize("value_dim", [256, 512])
@pytest.mark.parametrize("form", ["plain", "caches apart", "one cache"])
def test_qv(device, value_dim, form):
    q, k, v = make_inputs(device, batch=2, queries=3, keys=200, heads=16, kv_heads=1, dim=64, value_dim=value_dim)
    qv = torch.randn(2, 3, 16, value_dim).to(q)
    if form == "plain":
        out = fa3.compat.flash_attn_func(q, k, v, qv=qv, causal=True)
    else:
        v_cache, k_cache = (
            torch.cat([v, k], 3).split((value_dim, 64), 3) if form == "one cache" else (v.clone(), k.clone())
        )
        k_cache[:, -3:] = v_cache[:, -3:] = math.nan
        out = fa3.compat.flash_attn_with_kvcache(
            q, k_cache, v_cache, k[:, -3:], v[:, -3:], qv, cache_seqlens=197, causal=True
        )
    assert error(out, with_qv(q, k, v, qv)) < TOLERANCE[BF16]


def test_qv_reads_one_cache_in_place(stand_in):
    cache, q = torch.zeros(2, 64, 1, 576, dtype=BF16), torch.zeros(2, 1, 16, 576, dtype=BF16)
    fa3.compat.flash_attn_with_kvcache(q[..., 512:], cache[..., 512:], cache[..., :512], qv=q[..., :512])
    (launch,) = (x for x in stand_in.launches if x.program.shared_bytes)
    assert launch.params["k_rows.data"] == cache.data_ptr() and launch.config["kSharesV"] == "true"
