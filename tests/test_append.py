"""append_kv."""

import itertools
import math

import pytest
import torch

import fa3
from paged import LAYOUTS, nan_caches
from support import BF16, E5M2, FP8, FP16, draw, offsets_of, run_under_memcheck


def make_cache(device, dtype, requests, entries, page_size, dim=16, layout="nhd"):
    """Both caches, full of NaN, and a shuffled page table."""
    table = torch.randperm(requests * entries, dtype=torch.int32).view(requests, entries)
    return nan_caches(requests * entries, page_size, 3, dim, layout).to(dtype).to(device), table.to(device)


def by_request(caches, table):
    return caches.float()[:, table.long()].flatten(2, 3)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(BF16, BF16), (FP16, FP16), (FP8, FP8), (BF16, FP8), (FP16, E5M2)], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("page_size", "dim"), [(1, 16), (3, 75), (16, 128), (129, 8)])
def test_writes_the_new_tokens_and_nothing_else(device, dtype, cache_dtype, layout, page_size, dim):
    starts, counts = [0, 5, page_size - 1, 17], [40, 0, 2, 1]
    caches, table = make_cache(device, cache_dtype, 4, 40 // page_size + 2, page_size, dim, layout)
    new, want = draw((2, 50, 3, dim), device, "spiky").to(dtype), by_request(caches, table)
    offsets, options, stored = offsets_of(counts, device) + 2, {}, new.float()
    if dtype != cache_dtype:
        descales = torch.rand(3, 4, device=device).T / 1000  # small enough to saturate
        options = {"k_descale": descales, "v_descale": 0.25}
        stored[0, 2:45] /= descales.repeat_interleave(offsets.diff(), dim=0)[..., None]
        stored[1] /= 0.25
        stored = stored.clamp(-torch.finfo(cache_dtype).max, torch.finfo(cache_dtype).max).to(cache_dtype).float()
    for request, (first, end) in enumerate(itertools.pairwise(offsets.tolist())):
        want[:, request, starts[request] : starts[request] + end - first] = stored[:, first:end]
    lengths = table.new_tensor(starts)
    fa3.append_kv(*new, *caches, table, lengths, cu_seqlens=offsets, **options)
    assert_same(by_request(caches, table), want)
    assert lengths.tolist() == starts


@pytest.mark.parametrize(("cache_dtype", "slot_dtype"), [(BF16, torch.int64), (FP8, torch.int32)], ids=str)
@pytest.mark.parametrize("page_size", [1, 16])
def test_appending_by_slot(device, cache_dtype, slot_dtype, page_size):
    caches, _ = make_cache(device, cache_dtype, 4, 16, page_size, layout="hnd")
    new, want = draw((2, 50, 3, 16), device).bfloat16(), caches.float().flatten(1, 2)
    slots = torch.randperm(64 * page_size)[:50].where(torch.rand(50) < 0.7, -1).to(device, slot_dtype)
    descale = torch.tensor([[0.5, 2.0, 4.0]], device=device) if cache_dtype == FP8 else None
    stored = new if descale is None else (new / descale[0, :, None]).to(FP8)
    want[:, slots[slots >= 0].long()] = stored.float()[:, slots >= 0]
    strided = slots.repeat_interleave(2)[::2]
    fa3.append_kv(*new, *caches, slot_mapping=strided, k_descale=descale, v_descale=descale)
    assert_same(caches.float().flatten(1, 2), want)


@pytest.mark.gpu
def test_slots_outside_the_cache_are_dropped():
    caches, _ = make_cache("cuda", BF16, 1, 2, 4)
    slots = torch.tensor([-2, 8, 2**32 + 1, -(2**63), 7], device="cuda")
    fa3.append_kv(*torch.ones(2, 5, 3, 16, device="cuda").bfloat16(), *caches, slot_mapping=slots)
    assert (caches.flatten(1, 2)[:, :7].isnan()).all() and (caches[:, 1, 3] == 1).all()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_three_dense_appends_with_a_narrower_v(device, compiled):
    caches, table = make_cache(device, BF16, 2, 4, 4)
    new = draw((2, 2, 15, 3, 16), device).bfloat16()

    def append_all(lengths):
        for k, v in new.split(5, dim=2):
            fa3.append_kv(k, v[..., :8], caches[0], caches[1, ..., :8], table.T.contiguous().T, lengths)
            lengths = lengths + 5

    (torch.compile(append_all, backend="eager") if compiled else append_all)(table.new_zeros(1).expand(2))
    new[1, ..., 8:] = math.nan
    assert_same(by_request(caches, table)[:, :, :15], new.float())


def test_the_new_tokens_may_lie_in_the_cache(device):
    caches = draw((2, 1, 3000, 3, 16), device).bfloat16()
    want, zero = caches[:, :, :-1].clone(), torch.zeros(1, 1, dtype=torch.int32, device=device)
    fa3.append_kv(*caches[:, :, :-1], *caches, zero, zero[0] + 1)
    assert torch.equal(caches[:, :, 1:], want)


def test_caches_that_share_memory_are_refused(device):
    buffer, (k, v) = torch.zeros(2, 9, 1, 32, device=device).bfloat16(), draw((2, 1, 2, 1, 16), device).bfloat16()
    zero = torch.zeros(1, 1, dtype=torch.int32, device=device)
    fa3.append_kv(k, v, buffer[..., :16], buffer[..., 16:], zero, zero[0])
    assert torch.equal(buffer[0, :2], torch.cat([k, v], 3)[0])
    for caches in (
        (buffer[..., :16],) * 2,
        (buffer[..., :16], buffer[..., 8:24]),
        (buffer[:, 1:, :, :16], buffer[:, :8, :, :16]),
    ):
        with pytest.raises(ValueError, match="v_cache shares memory with k_cache"):
            fa3.append_kv(k, v, *caches, zero, zero[0])


@pytest.mark.parametrize("value_dim", [16, 32])
def test_v_may_be_the_first_channels_of_k(device, value_dim):
    cache, k = torch.zeros(2, 9, 1, 32, device=device).bfloat16(), draw((1, 2, 1, 32), device).bfloat16()
    zero = torch.zeros(1, 1, dtype=torch.int32, device=device)
    fa3.append_kv(k, k[..., :value_dim], cache, cache[..., :value_dim], zero, zero[0])
    assert torch.equal(cache[0, :2], k[0])


BAD_VALUES = [  # request 1's row of the table, and its length
    ([2, 3], 7, "request 1 needs positions 7 to 8 by cache_seqlens, but page_table holds 0 to 7"),
    ([2, 3], -1, "request 1 needs positions -1 to 0"),
    ([2, 3], 2**31 - 1, "request 1 needs positions 2147483647"),
    ([2, -1], 3, r"request 1 needs page_table\[1, 1\], which is -1"),
    ([4, 3], 0, r"request 1 needs page_table\[1, 0\], which is 4, but the cache has pages 0 to 3"),
]


def append_badly(device, row, length):
    caches, _ = make_cache(device, BF16, 2, 2, 4)
    table, lengths = (torch.tensor(values, dtype=torch.int32).to(device) for values in ([[0, 1], row], [0, length]))
    new = torch.tensor([1, 2]).view(2, 1, 1, 1).expand(2, 2, 3, 16).bfloat16().contiguous().to(device)
    fa3.append_kv(new, new, *caches, table, lengths)
    return caches.cpu()


@pytest.mark.parametrize(("row", "length", "message"), [*BAD_VALUES, ([0, 3], 1, "requests 0 and 1 both write slot 1")])
def test_fa3_check_names_the_request(device, monkeypatch, row, length, message):
    monkeypatch.setenv("FA3_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        append_badly(device, row, length)


@pytest.mark.gpu
@pytest.mark.parametrize(("row", "length"), [case[:2] for case in BAD_VALUES])
def test_a_bad_append_leaves_other_requests_alone(row, length):
    first = append_badly("cuda", row, length)[:, :2].flatten(1, 2)
    assert (first[:, :2] == 1).all() and first[:, 2:].isnan().all()


@pytest.mark.gpu
@pytest.mark.slow
def test_memcheck_is_clean():
    run_under_memcheck("-c", "import test_append as t; [t.append_badly('cuda', *case[:2]) for case in t.BAD_VALUES]")


@pytest.mark.gpu
def test_a_graph_follows_the_lengths_in_a_cache_past_two_billion_elements():
    cache = torch.empty(2**17 + 2, 16, 8, 128, dtype=FP8, device="cuda")
    table = torch.tensor([[2**17 + 1, 2**17]], dtype=torch.int32, device="cuda")
    lengths, new, graph = (
        table.new_zeros(1),
        torch.zeros(1, 1, 8, 128, device="cuda").bfloat16(),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        fa3.append_kv(new[:, :, :4], new[:, :, 4:], cache[:, :, :4], cache[:, :, 4:], table, lengths)
        lengths += 1
        new += 0.5
    for _ in range(17):
        graph.replay()
    written = torch.cat([cache[-1].float(), cache[-2, :1].float()])
    assert (written == torch.arange(17, device="cuda").view(-1, 1, 1) / 2).all()


CACHES, TABLE = make_cache("cpu", BF16, 2, 2, 4)
NEW = torch.zeros(2, 1, 3, 16).bfloat16()
GOOD = {
    "k": NEW,
    "v": NEW,
    "k_cache": CACHES[0],
    "v_cache": CACHES[1],
    "page_table": TABLE,
    "cache_seqlens": TABLE[0] * 0,
}
IN_FP8 = {name: CACHES[0].to(FP8) for name in ("k_cache", "v_cache")}
RAGGED = {"k": NEW[:, 0], "v": NEW[:, 0]}
BY_SLOT = RAGGED | {"page_table": None, "cache_seqlens": None}
REFUSED = [
    (BY_SLOT, "page_table must be a torch.Tensor, got NoneType"),
    (RAGGED | {"slot_mapping": torch.arange(2)}, "page_table is given, but slot_mapping"),
    (BY_SLOT | {"slot_mapping": torch.arange(3)}, r"slot_mapping has shape \(3,\)"),
    (BY_SLOT | {"slot_mapping": torch.zeros(2)}, "slot_mapping has dtype torch.float32"),
    (BY_SLOT | {"slot_mapping": torch.tensor([0, 16])}, r"slot_mapping\[1\] is 16"),
    (BY_SLOT | {"slot_mapping": torch.tensor([3, 3])}, "tokens 0 and 1 both write slot 3"),
    ({"k_cache": None}, "k_cache must be a torch.Tensor"),
    ({"k_cache": CACHES[0, 0]}, r"k_cache has shape \(4, 3, 16\), but must be \(pages"),
    ({"k_cache": CACHES[0].float()}, "k_cache has dtype torch.float32"),
    ({"v_cache": CACHES[1].half()}, "v_cache has dtype torch.float16"),
    ({"v_cache": CACHES[1, :3]}, "v_cache has shape"),
    ({"v_cache": CACHES[1, :1].expand(4, -1, -1, -1)}, "v_cache has strides.*overlap"),
    ({"page_table": TABLE.long()}, "page_table has dtype torch.int64"),
    ({"page_table": TABLE[0]}, r"page_table has shape \(2,\)"),
    ({"page_table": TABLE.to("meta")}, "page_table is on meta"),
    ({"cache_seqlens": TABLE[0, :1]}, r"cache_seqlens has shape \(1,\).*\(2,\)"),
    ({"k": NEW[:1]}, "k has shape.*batch of 2"),
    ({"v": NEW[..., :8]}, "v has shape.*v_cache's heads and dim"),
    ({"v": NEW.expand(2, 2, 3, 16)}, "v has 2 tokens"),
    ({"k": NEW.half()}, "k has dtype torch.float16"),
    ({"k_descale": 2.0}, "k_descale is only for 16-bit tokens and an FP8 cache"),
    (IN_FP8 | {"v_descale": 0.0}, "v_descale is 0.0"),
    (IN_FP8 | {"k_descale": torch.ones(3)}, r"k_descale has shape \(3,\)"),
    ({"cu_seqlens": offsets_of([1, 1], "cpu")}, r"k must have shape \(tokens, heads, dim\)"),
    (RAGGED | {"cu_seqlens": offsets_of([2], "cpu")}, "cu_seqlens has 2 offsets, but must have 3"),
    (RAGGED | {"cu_seqlens": offsets_of([2, 1], "cpu")}, r"cu_seqlens\[2\] is 3"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[case[1] for case in REFUSED])
def test_refuses(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fa3.append_kv(**GOOD | changes)
