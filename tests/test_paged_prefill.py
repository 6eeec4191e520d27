"""The ways in which forward_paged prefills over FP8 and small pages: by a copy of the keys, and by FP8 multiplies."""

import math

import pytest
import torch

import fa3
from paged import SEEDS, Batch, random_batch
from stand_in import forget_plans
from support import BF16, E5M2, FP8, FP16

MIXED = [1, 300, 0, 4, 5, 70, 1], [2500, 300, 9, 1, 1400, 0, 0]


@pytest.fixture
def copying(monkeypatch):
    """Small problems run as long prefills do."""
    monkeypatch.setattr("fa3._attention.choice.unpaging_pays", lambda problem: True)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize(
    ("change", "copies"),
    [
        ({}, False),
        ({"page_size": 1}, True),
        ({"storage": FP8}, True),
        ({"storage": FP8, "queries": 512}, False),
        ({"storage": FP8, "room": 2**17}, False),
        ({"storage": FP8, "batch_invariant": True}, False),
        ({"storage": FP8, "window_size": (128, 0)}, False),
    ],
    ids=str,
)
def test_only_long_prefills_over_dear_pages_copy_their_keys(stand_in, change, copies):
    options = {"page_size": 16, "storage": BF16, "queries": 2048, "room": 4096} | change
    page_size, storage, queries, room = map(options.pop, ("page_size", "storage", "queries", "room"))
    cache, table = torch.empty(4, page_size, 2, 128, dtype=storage), torch.empty(1, room // page_size).int()
    fa3.forward_paged(torch.empty(1, queries, 8, 128, dtype=BF16), cache, cache, table, table[0, :1], **options)
    assert any("the copy" in launch.program.title for launch in stand_in.launches) == copies


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "storage"), [(BF16, BF16), (BF16, FP8), (FP16, E5M2), (FP8, FP8)], ids=str)
@pytest.mark.parametrize("dims", [(128, 128), (256, 256), (37, 51)], ids=str)
def test_a_copy_of_any_cache(copying, dtype, storage, dims):
    batch = Batch("cuda", *MIXED, dtype=dtype, storage=storage, page_size=3, dims=dims, layout="hnd", data="biased")
    descales = {"k_descale": torch.rand(7, 2).cuda() + 0.2, "v_descale": torch.tensor(0.3).cuda()}
    batch.check(causal=True, **descales if storage != BF16 else {})


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS[:20])
def test_random_features_over_a_copy(copying, seed):
    batch, options = random_batch(seed, "cuda")
    batch.check(**options)


@pytest.mark.gpu
def test_the_copy_leaves_pages_behind_the_window_alone(copying):
    batch, first = Batch("cuda", 40, [4096], page_size=1), 4096 - 40 - 2333
    batch.table[0, :first] = 0  # which holds NaN
    torch.full((2**24,), math.nan, device="cuda")  # and so will the memory of the copy
    batch.check(window_size=(2333, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_a_long_prefill(fp8):
    Batch("cuda", [2100, 1], [2500, 900], dtype=FP8, page_size=1).check(causal=True, fp8=fp8)


@pytest.mark.parametrize("page_size", [1, 16, 48, 4096])
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
def test_multiplying_in_fp8(device, page_size, dims):
    batch = Batch(device, *MIXED, dtype=FP8, page_size=page_size, dims=dims)
    batch.check(causal=True, fp8=True, q_descale=0.7, v_descale=torch.rand(7, 2, device=device) + 0.2)


@pytest.mark.parametrize("feature", ["window_size", "softcap", "sinks", "mask"])
@pytest.mark.parametrize("data", ["biased", "spiky"])
def test_features_in_fp8(device, feature, data):
    options = {"window_size": (333, 0), "softcap": 20.0, "sinks": torch.randn(8).to(device)}
    options["mask"] = (torch.rand(7, 1, 300, 2500) < 0.5).to(device)
    Batch(device, *MIXED, dtype=FP8, data=data).check(fp8=True, **{feature: options[feature]})


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("num_splits", [0, 1])
def test_fp8_multiplies_keep_a_long_sum(dim, num_splits):
    cache = torch.full((1, 256, 1, dim), 1.875, device="cuda").to(FP8)
    q, table = torch.zeros(1, 40, 1, dim, device="cuda").to(FP8), torch.zeros(1, 1024, device="cuda").int()
    out = fa3.forward_paged(q, cache, cache, table, table.new_tensor([262144]), num_splits=num_splits, fp8=True)
    assert (out.float() / 1.875 - 1).abs().max() < 0.025


@pytest.mark.gpu
@pytest.mark.parametrize("storage", [BF16, FP8], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("company", [3, 70, 130])
def test_a_chunk_has_the_same_bits_whether_its_parts_are_shared_out_or_not(storage, dim, company):
    """Alone, its parts go to many workers. Among many requests, one worker folds them."""
    keys = [6000, *range(5000, 5000 + 13 * company, 13)]
    batch = Batch("cuda", 40, keys, storage=storage, dims=(dim, dim), data="biased")
    options = {"causal": True, "batch_invariant": True, "sinks": torch.randn(8).cuda()}
    (out, lse), q = batch.check(**options), batch.q.unflatten(0, (-1, 40))
    for request in (0, company):
        cache = batch.k_cache, batch.v_cache, batch.table[request, None], batch.lengths[request, None]
        alone = fa3.forward_paged(q[request, None], *cache, return_lse=True, **options)
        rows = slice(40 * request, 40 * request + 40)
        assert torch.equal(alone[0][0], out[rows]) and torch.equal(alone[1][0], lse[:, rows])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS[:8])
def test_random_features_with_batch_invariance(seed):
    batch, options = random_batch(seed, "cuda")
    batch.check(**options, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [9, 16])
@pytest.mark.parametrize("window", [(-1, 0), (333, 0)], ids=str)
def test_up_to_64_rows_over_an_fp8_cache(queries, window):
    Batch("cuda", queries, [5000, *range(0, 1500, 19)], storage=FP8, data="spiky").check(window_size=window)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [[16, 4000], [1, 1], [383, 129]], ids=str)
def test_what_lies_behind_the_copied_keys_is_not_read(copying, keys):
    batch = Batch("cuda", 40, keys, page_size=1)
    torch.full((2**24,), math.nan, device="cuda")  # the copy gets this memory
    batch.check()
