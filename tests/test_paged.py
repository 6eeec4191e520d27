"""forward_paged."""

import math

import pytest
import torch

import fa3
from paged import LAYOUTS, SEEDS, Batch, random_batch, run_bad_values
from support import BF16, E5M2, FP8, FP16, ROOT, error, run_python, run_under_memcheck

both_kernels = pytest.mark.parametrize("queries", [1, 40], ids=["decode", "prefill"])
both_caches = pytest.mark.parametrize("storage", [BF16, FP8], ids=["bf16", "fp8"])
MIXED = [1, 300, 0, 4, 5, 1], [2500, 300, 9, 1, 1400, 0]


@both_caches
@pytest.mark.parametrize("page_size", [1, 3, 8, 16, 48, 129, 256, 4096])
def test_any_page_size(device, storage, page_size):
    Batch(device, *MIXED, storage=storage, page_size=page_size).check(causal=True)


@both_kernels
@pytest.mark.parametrize("page_size", [1, 3, 16, 129, 4096])
def test_one_key_more_than_a_page(device, queries, page_size):
    batch = Batch(device, queries, [page_size + 1], page_size=page_size)
    assert batch.table.shape == (1, 2)
    batch.check()


@pytest.mark.parametrize("layout", LAYOUTS)
@both_caches
def test_any_layout(device, layout, storage):
    batch = Batch(device, *MIXED, storage=storage, layout=layout)
    batch.table, batch.lengths = batch.table.T.contiguous().T, batch.lengths.repeat_interleave(2)[::2]
    batch.check(causal=True)


@pytest.mark.parametrize(
    ("dtype", "storage"),
    [(BF16, BF16), (FP16, FP16), (BF16, FP8), (BF16, E5M2), (FP16, FP8), (FP16, E5M2), (FP8, FP8), (FP8, E5M2)],
    ids=str,
)
@pytest.mark.parametrize("data", ["noise", "biased", "spiky"])
def test_dtypes_and_descales(device, dtype, storage, data):
    batch = Batch(device, *MIXED, dtype=dtype, storage=storage, data=data)
    descales = {}
    if storage.itemsize == 1:
        descales = {"k_descale": torch.rand(2, 6, device=device).T + 0.2, "v_descale": torch.full((), 0.3).to(device)}
    batch.check(causal=True, **descales, q_descale=0.7 if dtype == FP8 else None)


@pytest.mark.parametrize("dims", [(128, 128), (512, 512)], ids=str)
@pytest.mark.parametrize(("dtype", "out_dtype"), [(FP8, FP16), (E5M2, FP16), (E5M2, BF16)], ids=str)
def test_fp8_queries_and_either_output(device, dims, dtype, out_dtype):
    batch = Batch(device, *MIXED, dtype=dtype, storage=dtype, dims=dims, data="biased")
    assert batch.check(causal=True, q_descale=0.7, out_dtype=out_dtype)[0].dtype == out_dtype


def test_fp16_output_of_fp8_inputs_is_rounded_once(device):
    """Also through the operator, and in dense calls. V's values, and so their mean, lie between two of BF16."""
    q, k = torch.zeros(2, 1, 200, 2, 64, device=device).to(FP8)
    v, descale = torch.ones_like(q, dtype=BF16).to(FP8), 1 + 2**-10
    for forward in (fa3.forward, torch.compile(fa3.forward, fullgraph=True, backend="aot_eager")):
        out = forward(q, k, v, v_descale=descale, out=torch.empty_like(q, dtype=FP16))
        assert (out == descale).all()


@pytest.mark.parametrize("dims", [(128, 128), (512, 512)], ids=str)
@pytest.mark.parametrize("queries", [3, [2, 300, 0, 4, 150, 1]], ids=["decode", "mixed"])
@pytest.mark.parametrize("window_size", [(-1, -1), (200, 2), (70, 0)], ids=str)
def test_causal_for_each_request(device, dims, queries, window_size):
    batch, flags = Batch(device, queries, MIXED[1], dims=dims), torch.tensor([1, 0, 1, 0, -7, 0], device=device)
    for causal in (flags.int(), flags == 0):
        batch.check(causal=causal, window_size=window_size)


@pytest.mark.parametrize(
    ("causal", "kind", "message"),
    [(torch.ones(6), TypeError, "causal has dtype"), (torch.ones(5).bool(), ValueError, r"causal has shape \(5,\)")],
)
def test_bad_causal_requests(causal, kind, message):
    with pytest.raises(kind, match=message):
        Batch("cpu", *MIXED).run(causal=causal)


@both_kernels
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("storage", [FP8, E5M2], ids=str)
def test_every_finite_fp8_value_is_widened_exactly(device, queries, dtype, storage):
    codes = torch.arange(256, dtype=torch.uint8).view(storage).float().nan_to_num(0, 0, 0).view(2, 1, 1, 128)
    cache, q = codes.to(storage).to(device), torch.zeros(2, queries, 1, 128, dtype=dtype, device=device)
    pages = torch.tensor([[0], [1]], dtype=torch.int32, device=device)
    q[:, :, :, 1] = 1  # the smallest subnormal, and its negative
    out, lse = fa3.forward_paged(q, cache, cache, pages, pages.new_ones(2), softmax_scale=1024.0, return_lse=True)
    assert torch.equal(out.cpu().float(), codes.expand_as(out))
    torch.testing.assert_close(lse[:, 0, 0].cpu(), 1024 * codes[:, 0, 0, 1], atol=1e-5, rtol=1e-5)


@both_caches
@pytest.mark.parametrize("dims", [(8, 8), (64, 64), (80, 80), (96, 96), (192, 128), (256, 256), (37, 51)], ids=str)
def test_head_dims(device, storage, dims):
    Batch(device, *MIXED, storage=storage, dims=dims).check(causal=True)


@pytest.mark.parametrize("group", [1, 5, 7, 12, 16, 71, 129])
@pytest.mark.parametrize("kv_heads", [1, 3, 8])
def test_decode_at_any_group_size(device, group, kv_heads):
    Batch(device, 1, [1300, 1, 77], heads=(group * kv_heads, kv_heads)).check(causal=True)


def test_empty_requests_and_tokens_of_none(device):
    batch = Batch(device, [1, 0, 1], [3, 0, 5], heads=(9, 3))
    batch.q, batch.offsets = torch.cat([batch.q, batch.q * math.nan]).roll(1, 0), batch.offsets + 1
    for longest in (None, 1):
        out, lse = batch.run(max_seqlen_q=longest)
        assert out[1:3].isfinite().all() and (out[[0, 3]] == 0).all() and (lse[:, [0, 3]] == -math.inf).all()


@pytest.mark.parametrize("empty", ["table", "cache", "batch", "queries"])
def test_empty_tensors(device, empty):
    q = torch.ones(2 * (empty != "batch"), int(empty != "queries"), 4, 64, dtype=BF16, device=device)
    cache = q.new_ones(int(empty != "cache"), 16, 2, 64)
    table = q.new_zeros(len(q), int(empty != "table"), dtype=torch.int32)
    out, lse = fa3.forward_paged(q, cache, cache, table, table.new_zeros(len(q)), return_lse=True)
    assert out.shape == q.shape and (out == 0).all() and (lse == -math.inf).all()


@both_kernels
@pytest.mark.parametrize("num_splits", [0, 1, 2, 16, 10**10])
def test_merging_empty_parts(device, queries, num_splits):
    batch = Batch(device, queries, [0, 1, 8192])
    out, _ = batch.check(num_splits=num_splits)
    assert (out[0] == 0).all() and torch.equal(out[queries], batch.v[0].repeat_interleave(4, dim=0))


@both_kernels
def test_fp8_scales(device, queries):
    batch = Batch(device, queries, [1], dtype=FP8)
    batch.q, batch.k_cache, batch.v_cache = (torch.ones_like(x) for x in (batch.q, batch.k_cache, batch.v_cache))
    out, lse = batch.run(softmax_scale=1.0, k_descale=0.25, v_descale=0.5)
    assert (out == 0.5).all() and (lse - 32).abs().max() < 1e-4


@both_kernels
@pytest.mark.parametrize("num_splits", [0, 1])
def test_all_fp8_is_right_at_long_context(device, queries, num_splits):
    cache = torch.full((1, 256, 1, 128), 1.875, device=device).to(FP8)
    q, table = torch.zeros(1, queries, 1, 128, device=device).to(FP8), torch.zeros(1, 1024, device=device).int()
    out = fa3.forward_paged(q, cache, cache, table, table.new_tensor([262144]), num_splits=num_splits)
    assert (out == 1.875).all()


@both_kernels
@pytest.mark.parametrize("page_size", [3, 16])
def test_pages_behind_the_window_may_be_gone(device, queries, page_size):
    batch = Batch(device, queries, [4096], page_size=page_size)
    first = 4096 - queries - 2333
    for cache in (batch.k_cache, batch.v_cache):
        cache[batch.slots[0][:first], batch.slots[1][:first]] = math.nan
    batch.table[0, : first // page_size] = -1
    batch.check(window_size=(2333, 0))


def test_a_tree_mask_for_speculative_decoding(device):
    batch = Batch(device, 4, [1000, 45])
    tree = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], dtype=torch.bool)
    mask = torch.ones(2, 1, 4, 1000, dtype=torch.bool)
    mask[0, 0, :, 996:], mask[1, 0, :, 41:45] = tree, tree
    batch.check(mask=mask.to(device))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_features_match_float64(device, seed):
    batch, options = random_batch(seed, device)
    batch.check(**options)


@both_caches
@pytest.mark.parametrize(("queries", "keys"), [(1, 129), (1, 5000), (10, 129), (200, 3000)])
def test_batch_invariance(device, storage, queries, keys):
    batch = Batch(device, [10, queries, 1], [10, keys, 7000], storage=storage, heads=(28, 4))
    options, rows = {"causal": True, "batch_invariant": True}, slice(10, 10 + queries)
    out, lse = batch.check(**options)
    table = batch.table[1:2, : -(-keys // 16)]
    alone = fa3.forward_paged(
        batch.q[None, rows], batch.k_cache, batch.v_cache, table, batch.lengths[1:2], return_lse=True, **options
    )
    assert torch.equal(alone[0][0], out[rows]) and torch.equal(alone[1][0], lse[:, rows])


@pytest.mark.gpu
@both_caches
@pytest.mark.parametrize("kv_heads", [1, 3, 8])
def test_a_decoding_request_has_the_same_bits_in_any_company(storage, kv_heads):
    keys = [9000, 1, 0, 257, 20000, *range(100, 3000, 41)]
    batch = Batch("cuda", 2, keys, storage=storage, heads=(4 * kv_heads, kv_heads))
    options = {"causal": True, "batch_invariant": True}
    out, q = batch.check(**options)[0].unflatten(0, (-1, 2)), batch.q.unflatten(0, (-1, 2))
    for some in (slice(1), slice(3, 5), slice(4, 5), slice(20, None)):
        table = batch.table[some, : -(-max(keys[some]) // 16)]
        alone = fa3.forward_paged(q[some], batch.k_cache, batch.v_cache, table, batch.lengths[some], **options)
        assert torch.equal(alone, out[some])


@pytest.mark.gpu
def test_a_wrong_bound_on_the_queries_changes_no_result():
    Batch("cuda", *MIXED).check(causal=True, max_seqlen_q=1)


@pytest.mark.gpu
@both_kernels
def test_many_requests(queries):
    Batch("cuda", queries, [index * 37 % 300 for index in range(700)], heads=(4, 1)).check(causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize(("dtype", "storage"), [(BF16, BF16), (BF16, FP8), (FP8, FP8)], ids=str)
def test_tiles_with_few_rows_among_full_ones(dtype, storage, dims):
    """A consumer that has no row rests or converts the keys, and each worker changes between the two kinds of tile."""
    queries, keys = [5, 16, 17, 40, 8, 33] * 30, [index * 97 % 700 for index in range(180)]
    Batch("cuda", queries, keys, dtype=dtype, storage=storage, dims=dims, heads=(12, 3)).check(
        causal=True, fp8=dtype == FP8
    )


@pytest.mark.gpu
@both_caches
@pytest.mark.parametrize("dims", [(64, 64), (128, 64), (128, 128)], ids=str)
def test_decoding_very_many_tiles(storage, dims):
    keys = [3000, *(index * 37 % 300 for index in range(140))]
    Batch("cuda", 1, keys, storage=storage, dims=dims, heads=(16, 8)).check(causal=True)


@pytest.mark.gpu
@both_kernels
def test_a_cache_of_many_gigabytes(queries):
    batch = Batch("cuda", queries, [700, 1500], heads=(32, 8))
    used, pages = len(batch.k_cache), 2**18 + 2**15
    cache = torch.empty(pages, 16, 8, 128, dtype=BF16, device="cuda")
    cache[-2 * used :] = torch.cat([batch.k_cache, batch.v_cache])
    batch.k_cache, batch.v_cache = cache[:-used], cache[used:]
    batch.table += pages - 2 * used
    batch.check(causal=True)


@pytest.mark.gpu
def test_a_graph_follows_new_lengths_and_tables():
    batch, graph = Batch("cuda", *MIXED), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = batch.run(causal=True)
    for queries in ([1, 1, 1, 1, 1, 1], [300, 2, 1, 0, 4, 4], [0, 0, 0, 0, 0, 0], [50] * 6):
        batch.offsets[1:] = torch.tensor(queries).cumsum(0)
        batch.table.copy_(batch.table.roll(1, 0))
        batch.lengths.copy_(batch.lengths.roll(1))
        graph.replay()
        assert all(map(torch.equal, captured, batch.run(causal=True)))


@pytest.mark.gpu
def test_prefill_and_decode_alternate_on_two_streams_without_waiting():
    batches = [Batch("cuda", queries, [3000, 1200]) for queries in (1, 200)]
    wanted, streams = [batch.check(causal=True)[0] for batch in batches], [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    results = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for turn in range(200):
            with torch.cuda.stream(streams[turn // 2 % 2]):
                results.append(batches[turn % 2].run(causal=True)[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(torch.equal(out, wanted[turn % 2]) for turn, out in enumerate(results))


@pytest.mark.gpu
def test_the_workspace_does_not_grow_with_the_context():
    def extra_bytes(keys):
        batch = Batch("cuda", [1, 100], [keys, keys])
        torch.cuda.reset_peak_memory_stats()
        _outputs = batch.run()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert extra_bytes(60_000) <= extra_bytes(2000) < 20 * 2**20


@pytest.mark.gpu
def test_bad_values_leave_the_gpu_usable():
    run_bad_values("cuda")
    Batch("cuda", *MIXED).check(causal=True)


@pytest.mark.gpu
@pytest.mark.slow
def test_memcheck_is_clean():
    run_under_memcheck("paged.py")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: batch.table[1].fill_(999), r"request 1 needs page_table\[1, 0\], which is 999"),
        (lambda batch: batch.lengths[1:].fill_(49), "request 1 needs positions 0 to 48"),
        (lambda batch: batch.lengths[1:].fill_(-1), "request 1 has cache_seqlens -1"),
        (lambda batch: batch.offsets[1:2].fill_(4), r"cu_seqlens_q\[1\] is 4"),
    ],
)
def test_the_host_check_names_the_request(device, monkeypatch, change, message):
    monkeypatch.setenv("FA3_CHECK", "1")
    batch = Batch(device, [1, 2], [40, 20])
    change(batch)
    with pytest.raises(ValueError, match=message):
        batch.run()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"q": torch.zeros(2, 1, 4, 64).half()}, TypeError, "k_cache has dtype torch.bfloat16, but must have q's"),
        ({"q": torch.zeros(2, 1, 4, 32).bfloat16()}, ValueError, "must have q's head dim 32"),
        ({"q": torch.zeros(3, 1, 4, 64).bfloat16()}, ValueError, "page_table's batch of 2"),
        ({"q": torch.zeros(2, 1, 3, 64).bfloat16()}, ValueError, "k_cache has 2 heads"),
        ({"cu_seqlens_q": torch.zeros(3).int()}, ValueError, r"q must have shape \(tokens, heads, dim\)"),
        ({"q": torch.zeros(2, 4, 64).bfloat16(), "cu_seqlens_q": torch.zeros(2).int()}, ValueError, "must have 3"),
        ({"page_table": torch.zeros(2, 1).long()}, TypeError, "page_table has dtype torch.int64"),
        ({"num_splits": -1}, ValueError, "num_splits must be positive"),
        ({"num_splits": 2.0}, TypeError, "num_splits must be an integer"),
        ({"batch_invariant": 1}, TypeError, "batch_invariant must be True or False"),
        ({"max_seqlen_q": "1"}, TypeError, "max_seqlen_q must be an integer"),
        ({"fp8": True}, ValueError, "fp8=True needs torch.float8_e4m3fn in q and the cache"),
        ({"q_descale": 2.0}, ValueError, "q_descale is only for"),
        ({"k_descale": 2.0}, ValueError, "k_descale is only for"),
        ({"mask": torch.ones(3, 1, 1, 16).bool()}, ValueError, "mask has shape"),
        ({"mask": torch.ones(2, 1, 1, 4).bool()}, ValueError, "mask covers only 4"),
    ],
)
def test_bad_arguments(change, kind, message):
    cache = torch.zeros(1, 16, 2, 64).bfloat16()
    arguments = {"q": torch.zeros(2, 1, 4, 64).bfloat16(), "k_cache": cache, "v_cache": cache}
    arguments |= {"page_table": torch.zeros(2, 1).int(), "cache_seqlens": torch.full((2,), 9).int()}
    with pytest.raises(kind, match=message):
        fa3.forward_paged(**arguments | change)


@pytest.mark.slow
def test_the_generation_example(device):
    assert "matches unpaged attention" in run_python(ROOT / "examples" / "generate.py", "--device", device)[0]


@pytest.mark.gpu
@pytest.mark.slow
def test_a_soak_of_mixed_batches():
    torch.manual_seed(0)
    pages, entries = 2048, 160
    k_cache, v_cache = torch.randn(2, pages, 16, 2, 128, device="cuda").bfloat16()
    q = torch.randn(16 * 200, 8, 128, device="cuda").bfloat16()
    tables = torch.randint(pages, (64, 16, entries), dtype=torch.int32, device="cuda")
    for turn in range(10_000):
        queries = torch.tensor([0, 1, 1, 1, 1, 3, 17, 200])[torch.randint(8, (turn % 16 + 1,))]
        keys = queries + (torch.rand(len(queries)) ** 2 * (16 * entries - 200)).long()
        offsets = torch.nn.functional.pad(queries.cumsum(0), (1, 0)).int()
        table, tokens = tables[turn % 64, : len(queries)], q[: int(offsets[-1])]
        out = fa3.forward_paged(
            tokens, k_cache, v_cache, table, keys.int().cuda(), cu_seqlens_q=offsets.cuda(), causal=True
        )
        if turn % 49 == 0 and queries[-1]:  # the batch's last row sees all of its request's keys
            k, v = (cache[table[-1].long(), :, 1].flatten(0, 1)[: keys[-1]].double() for cache in (k_cache, v_cache))
            assert error(out[-1, 4:], (tokens[-1, 4:].double() @ k.T / 128**0.5).softmax(-1) @ v) < 0.005
            del k, v
        del out
        if turn == 2000:
            early = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    assert torch.cuda.memory_allocated() == early[0] and torch.cuda.memory_reserved() <= early[1] + 2**25
