"""fa3.compat.flash_attn_with_kvcache."""

import math
import random

import pytest
import torch

from fa3.compat import flash_attn_with_kvcache, get_scheduler_metadata
from paged import nan_caches
from support import BF16, FP8, TOLERANCE, chunk_mask, compare, error, make_inputs, offsets_of, reference

HEADS, KV_HEADS, DIM, SLOTS = 4, 2, 128, 192


def rotated(tokens, positions, cos, sin, interleaved):
    pairs, result = cos.shape[1], tokens.double()
    x, y = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    turned = torch.complex(result[..., x], result[..., y]) * torch.complex(cos.double(), sin.double())[positions, None]
    result[..., x], result[..., y] = turned.real, turned.imag
    return result.to(tokens.dtype)


class Step:
    """A random call, on a cache with NaN wherever it must not read."""

    def __init__(self, seed):
        pick, self.batch = random.Random(seed), 3
        torch.manual_seed(seed)
        self.ragged, self.appends, page = pick.random() < 0.4, pick.random() < 0.7, pick.choice([None, None, 3, 16])
        self.queries = [pick.choice([0, 1, 5, 70]) for _ in range(3)] if self.ragged else [pick.choice([1, 4, 70])] * 3
        self.new = [count * self.appends for count in self.queries]
        self.lengths = [pick.randrange(SLOTS - 70) for _ in range(3)]
        self.padding = [pick.randint(0, length) for length in self.lengths] if pick.random() < 0.5 else None
        self.rows = pick.sample(range(5), 3) if pick.random() < 0.5 else None
        rows = 3 if self.rows is None else 5
        self.table = torch.randperm(rows * SLOTS // (page or SLOTS)).view(rows, -1) if page else None
        shape = (rows * SLOTS // page, page) if page else (rows, SLOTS)
        self.caches = nan_caches(*shape, KV_HEADS, DIM, pick.choice(["nhd", "hnd", "interleaved"])).to(BF16)
        for request, length in enumerate(self.lengths):
            pages, slots = self.slots(request, length)
            self.caches[:, pages, slots] = (torch.randn(2, len(slots), KV_HEADS, DIM) + 0.5).to(BF16)
        self.q = [torch.randn(count, HEADS, DIM).to(BF16) for count in self.queries]
        self.k, self.v = ([torch.randn(count, KV_HEADS, DIM).to(BF16) for count in self.new] for _ in range(2))
        self.options = pick.choice([{}, {"causal": True}, {"causal": True}, {"window_size": (30, 0)}])
        self.chunk, self.interleaved = pick.choice([0, 0, 16, 25]), pick.random() < 0.5
        angles = torch.rand(SLOTS, pick.choice([16, 64])) * 6
        self.tables = (angles.cos().to(BF16), angles.sin().to(BF16)) if self.appends and pick.random() < 0.6 else None
        self.starts = [pick.randrange(100) for _ in range(3)] if self.tables and pick.random() < 0.4 else None

    def slots(self, request, end):
        row = request if self.rows is None else self.rows[request]
        positions = torch.arange(self.padding[request] if self.padding else 0, end)
        if self.table is None:
            return torch.full_like(positions, row), positions
        return self.table[row, positions // self.caches.shape[2]], positions % self.caches.shape[2]

    def expect(self):
        """The output and the LSE of each request, and the caches afterwards."""
        caches, results = self.caches.clone(), []
        for request, (q, k, v) in enumerate(zip(self.q, self.k, self.v, strict=True)):
            if self.tables:
                start, steps = (self.starts or self.lengths)[request], torch.arange(len(q))
                q = rotated(q, start + steps * bool(self.options or self.chunk), *self.tables, self.interleaved)
                k = rotated(k, start + steps, *self.tables, self.interleaved)
            pages, slots = self.slots(request, self.lengths[request] + len(k))
            caches[:, pages[len(slots) - len(k) :], slots[len(slots) - len(k) :]] = torch.stack([k, v])
            mask = chunk_mask(len(q), len(slots), self.chunk, "cpu")
            results.append(reference(q[None], *caches[:, None, pages, slots], mask=mask, **self.options))
        outs, lses = zip(*results, strict=True)
        return (torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]) if self.ragged else (
            torch.cat(outs),
            torch.cat(lses),
        ), caches

    def arguments(self, device):
        def integers(values):
            return None if values is None else torch.as_tensor(values, dtype=torch.int32, device=device)

        q, k, v = ((torch.cat if self.ragged else torch.stack)(each).to(device) for each in (self.q, self.k, self.v))
        offsets = offsets_of(self.queries, device) if self.ragged else None
        arguments = {"k": k, "v": v, "cu_seqlens_k_new": offsets} if self.appends else {}
        if self.tables:
            arguments |= {"rotary_cos": self.tables[0].to(device), "rotary_sin": self.tables[1].to(device)}
        return arguments | {
            "q": q,
            "cache_seqlens": integers(self.lengths),
            "cache_batch_idx": integers(self.rows),
            "cache_leftpad": integers(self.padding),
            "page_table": integers(self.table),
            "cu_seqlens_q": offsets,
            "max_seqlen_q": max(self.queries),
            "rotary_seqlens": integers(self.starts),
            "rotary_interleaved": self.interleaved,
            "attention_chunk": self.chunk,
            "return_softmax_lse": True,
            **self.options,
        }


def check_step(step, device, attend=flash_attn_with_kvcache):
    (want, want_caches), caches, arguments = step.expect(), step.caches.to(device, copy=True), step.arguments(device)
    out, lse, *rest = attend(k_cache=caches[0], v_cache=caches[1], **arguments)
    # A rotation in float32 may round a few values the other way.
    compare((out.cpu(), lse.cpu()), want, TOLERANCE[BF16], (2e-3 if step.tables else 1e-4, 1e-5))
    torch.testing.assert_close(caches.cpu(), want_caches, atol=0, rtol=2**-7 if step.tables else 0, equal_nan=True)
    assert arguments["cache_seqlens"].tolist() == step.lengths and [x.numel() for x in rest] == [0, 0]


@pytest.mark.parametrize("seed", range(80))
def test_random_steps(device, seed):
    check_step(Step(seed), device)


def busy_step():
    steps = map(Step, range(500))
    return next(step for step in steps if step.tables and step.padding and step.chunk and step.rows and not step.ragged)


def test_one_graph_under_torch_compile(device):
    step = busy_step()
    step.caches = step.caches.contiguous()
    check_step(step, device, torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager"))


@pytest.mark.gpu
def test_a_cuda_graph():
    def replayed(**arguments):
        flash_attn_with_kvcache(**arguments)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = flash_attn_with_kvcache(**arguments)
        graph.replay()
        return results

    check_step(busy_step(), "cuda", replayed)


@pytest.mark.parametrize("length", [None, 0, 37])
def test_one_length_for_all_and_a_larger_cache(device, length):
    q, k, v = make_inputs(device, batch=3, queries=2, keys=50)
    hints = get_scheduler_metadata(2, 2, 50, 2, 2, 128, torch.zeros(2, dtype=torch.int32, device=device), causal=True)
    out = flash_attn_with_kvcache(q[:2], k, v, cache_seqlens=length, scheduler_metadata=hints)
    assert error(out, reference(q[:2], k[:2, :length], v[:2, :length])[0]) < TOLERANCE[BF16]


def test_caches_in_different_layouts(device):
    q, k, v = make_inputs(device, batch=2, queries=1, keys=50)
    padding = torch.tensor([9, 9], dtype=torch.int32, device=device)
    out = flash_attn_with_kvcache(q, k, v.transpose(1, 2).contiguous().transpose(1, 2), cache_leftpad=padding)
    assert error(out, reference(q, k[:, 9:], v[:, 9:])[0]) < TOLERANCE[BF16]


def test_fp8_with_descales_and_chunks(device):
    q, k, v = make_inputs(device, FP8, batch=2, queries=8, keys=64)
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), torch.rand(3, 2, 2, device=device) + 0.5, strict=True))
    caches = [x.clone() for x in (k, v)]
    for cache in caches:
        cache[:, 56:] = math.nan
    out = flash_attn_with_kvcache(q, *caches, k[:, 56:], v[:, 56:], cache_seqlens=56, attention_chunk=20, **descales)
    scaled = (x.double() * descale[:, None, :, None] for x, descale in zip((q, k, v), descales.values(), strict=True))
    assert error(out, reference(*scaled, mask=chunk_mask(8, 64, 20, device))[0]) < TOLERANCE[FP8]


def test_rotating_fp8_saturates(device):
    new = torch.full((1, 1, 1, 128), 448.0, device=device).to(FP8)
    caches, table = torch.zeros(2, 1, 4, 1, 128, device=device).to(FP8), torch.full((4, 32), 0.75, device=device)
    flash_attn_with_kvcache(new, *caches, new, new, None, table, table, cache_seqlens=0)
    assert caches[0, 0, 0, 0].float().tolist() == [0, 448] * 32 + [448] * 64


def test_rotary_arguments_that_upstream_takes(device):
    q, k, v = make_inputs(device, FP8, batch=2, queries=3)
    tables = torch.rand(2, 16, 32, device=device).to(FP8)

    def attend(**options):
        caches = torch.zeros(2, 2, 16, 2, 128, device=device).to(FP8)
        return flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=4, causal=True, **options)

    assert torch.equal(attend(rotary_seqlens=torch.ones(2, dtype=torch.int32, device=device)), attend())
    assert torch.equal(*(attend(rotary_cos=cos, rotary_sin=sin) for cos, sin in (tables, tables.bfloat16())))


NEW, TABLE = torch.ones(2, 1, 2, 128).to(BF16), torch.ones(8, 16).to(BF16)
APPEND = {"k": NEW, "v": NEW, "cache_seqlens": 9}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": NEW}, "k is given, so v must be too"),
        ({"k": NEW, "v": NEW}, "k is given, so cache_seqlens must be too"),
        ({"rotary_cos": TABLE, "rotary_sin": TABLE}, "rotary_cos is given, so k must be too"),
        (APPEND | {"rotary_cos": TABLE, "rotary_sin": TABLE}, "rotary_cos has 8 positions, but needs 9 to 9"),
        (APPEND | {"rotary_cos": TABLE, "rotary_sin": TABLE[:, :8]}, "rotary_sin has shape"),
        (APPEND | {"k": NEW[:1]}, "k has shape"),
        (APPEND | {"softcap": math.nan}, "softcap must be finite"),
        ({"cache_seqlens": 21}, "cache_seqlens is 21, but must be from 0 to the cache's 20 slots"),
        ({"cache_batch_idx": torch.tensor([0, 2]).int()}, r"cache_batch_idx\[1\] is 2, but must be from 0 to 1"),
        ({"cache_leftpad": torch.tensor([0, 6]).int(), "cache_seqlens": 5}, r"cache_leftpad\[1\] is 6"),
        ({"page_table": torch.zeros(3, 1).int()}, "page_table has a batch of 3, but must have q's, 2"),
    ],
)
def test_bad_arguments_leave_the_cache_alone(options, message):
    q, k, v = make_inputs("cpu", batch=2, queries=1, keys=20)
    before = k.clone()
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(q, k, v, **options)
    assert torch.equal(k, before)
