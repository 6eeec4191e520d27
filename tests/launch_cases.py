"""Seeded calls of every kind, and what they launch. As a program it records that anew in data/launches.json.

Given a path, it writes every parameter there instead, so that two revisions can be compared with `diff`.
"""

import hashlib
import json
import random
import sys
from pathlib import Path

import pytest
import torch

import fa3
from stand_in import Address, StandIn
from support import BF16, E5M2, FP8, FP16

RECORDED = Path(__file__).parent / "data" / "launches.json"
_DIMS = [(64, 64), (128, 128), (128, 128), (256, 256), (72, 72), (192, 128), (20, 12)]


class Maker:
    """Makes a case's choices, and its tensors, which hold no values."""

    def __init__(self, name):
        self.random, self.tensors = random.Random(name), {}

    def pick(self, *choices):
        return self.random.choice(choices)

    def some(self, share, **options):
        return {name: make() for name, make in options.items() if self.random.random() < share}

    def tensor(self, name, shape, dtype=torch.float32):
        self.tensors[name] = torch.empty(shape, dtype=dtype)
        return self.tensors[name]

    def rows(self, name, shape, dtype):
        """Mostly contiguous; or heads first, or part of wider rows, or misaligned."""
        layout = self.pick(*["plain"] * 7, "heads first", "wide", "misaligned")
        if layout == "heads first":
            return self.tensor(name, (*shape[:-3], shape[-2], shape[-3], shape[-1]), dtype).transpose(-2, -3)
        start, extra = {"plain": (0, 0), "wide": (16, 32), "misaligned": (1, 16)}[layout]
        return self.tensor(name, (*shape[:-1], shape[-1] + extra), dtype)[..., start : start + shape[-1]]

    def integers(self, name, *shape):
        if self.pick(False, False, False, True):
            return self.tensor(name, (*shape, 2), torch.int32)[..., 0]
        return self.tensor(name, shape, torch.int32)

    def descales(self, names, batch, kv_heads):
        def make(name):
            shape = self.pick(None, (), (batch, kv_heads))
            return lambda: 0.5 if shape is None else self.tensor(name, shape)

        return self.some(0.5, **{f"{name}_descale": make(f"{name}_descale") for name in names})

    def options(self, batch, heads, queries, keys):
        def mask():
            shape = [self.pick(1, size) for size in (batch, heads, min(queries, 300))]
            shape[2] = shape[2] if shape[2] == queries else 1
            return self.pick(fa3.pack_mask, lambda x: x)(self.tensor("mask", (*shape, keys), torch.bool))

        def score_mod():
            bias = self.tensor("bias", (heads, keys), self.pick(BF16, torch.float32))
            return lambda score, batch, head, query, key: score / 2 + bias[head, key] * (query - key)

        return self.some(0.5, causal=lambda: True, return_lse=lambda: True) | self.some(
            0.2,
            softmax_scale=lambda: -0.25,
            window_size=lambda: (self.pick(-1, 40, 500), self.pick(-1, 0, 100)),
            softcap=lambda: 30.0,
            sinks=lambda: self.tensor("sinks", heads, self.pick(BF16, torch.float32)),
            mask=mask,
            score_mod=score_mod,
        )


def _attention(make, ragged, training):
    dtype, fp8 = make.pick((BF16, False), (FP16, False), (BF16, True), *[(FP8, False)] * (not training))
    (dim, value_dim), batch, kv_heads = make.pick(*_DIMS), make.pick(1, 1, 3), make.pick(1, 2, 4)
    heads = kv_heads * make.pick(1, 1, 4, 5)
    queries, keys = make.pick(1, 3, 70, 333, 1024, 4096), make.pick(90, 700, 2300, 8192)
    lead = () if ragged else (batch,)
    shapes = ((queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim))
    inputs = [make.rows(name, (*lead, *shape), dtype) for name, shape in zip("qkv", shapes, strict=True)]
    options = make.options(batch, heads, queries, keys) | {"fp8": fp8}
    if dtype == FP8 or fp8:
        options |= make.some(0.3, fast_softmax=lambda: True)
    if dtype == FP8:
        options |= make.descales("qkv", batch, kv_heads)
        inputs[2] = inputs[2] if ragged else make.pick(fa3.transpose_v, lambda x: x)(inputs[2])
    if ragged:
        inputs += [make.integers(f"cu_seqlens_{side}", batch + 1) for side in "qk"]
        options |= make.some(0.5, max_seqlen_q=lambda: min(queries, make.pick(2, 200)), max_seqlen_k=lambda: 90)
    function, out_shape = fa3.forward_varlen if ragged else fa3.forward, (*lead, queries, heads, value_dim)
    if not training:
        options |= make.some(0.3, out=lambda: make.rows("out", out_shape, BF16 if dtype == FP8 else dtype))
        return function(*inputs, **options)
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    results = function(*leaves, *inputs[3:], deterministic=make.pick(False, True), **options)
    results = results if isinstance(results, tuple) else (results,)
    douts = [make.rows("dout", out_shape, dtype), *(make.tensor("dlse", lse.shape) for lse in results[1:])]
    return (*results, *torch.autograd.grad(results, leaves, douts))


def _cache(make, storage, batch):
    (dim, value_dim), kv_heads, page_size = make.pick(*_DIMS), make.pick(1, 2, 8), make.pick(1, 3, 16, 256)
    caches = [make.rows(f"{x}_cache", (9, page_size, kv_heads, d), storage) for x, d in (("k", dim), ("v", value_dim))]
    return *caches, make.integers("page_table", batch, make.pick(4, 300)), make.integers("cache_seqlens", batch)


def _paged(make):
    dtype, storage = make.pick((BF16, BF16), (FP16, FP16), (BF16, FP8), (FP16, E5M2), (FP8, FP8))
    batch, queries, ragged = make.pick(1, 5), make.pick(1, 2, 70), make.pick(False, True)
    cache = _cache(make, storage, batch)
    (kv_heads, dim), lead = cache[0].shape[2:], () if ragged else (batch,)
    q = make.rows("q", (*lead, queries, kv_heads * make.pick(1, 4, 5), dim), dtype)
    options = make.options(batch, q.shape[-2], queries, 900)
    options |= make.some(0.2, num_splits=lambda: make.pick(1, 3), batch_invariant=lambda: True)
    if storage.itemsize == 1:
        options |= make.descales("qkv" if dtype == FP8 else "kv", batch, kv_heads)
    if ragged:
        options |= {"cu_seqlens_q": make.integers("cu_seqlens_q", batch + 1), "max_seqlen_q": make.pick(None, 1)}
    return fa3.forward_paged(q, *cache, **options)


def _append(make):
    dtype, storage = make.pick((BF16, BF16), (BF16, FP8), (FP16, E5M2), (FP8, FP8))
    batch, ragged = make.pick(1, 5), make.pick(False, True)
    cache, lead = _cache(make, storage, batch), (7,) if ragged else (batch, 2)
    new = [make.rows(name, (*lead, *each.shape[2:]), dtype) for name, each in zip("kv", cache, strict=False)]
    options = make.descales("kv", batch, cache[0].shape[2]) if dtype != storage else {}
    return fa3.append_kv(*new, *cache, cu_seqlens=make.integers("cu_seqlens", batch + 1) if ragged else None, **options)


def _rotary(make):
    shapes = {"q": (2, 3, 4), "k_cache": (2, 500, 2), "v_cache": (2, 500, 2), "k": (2, 3, 2), "v": (2, 3, 2)}
    inputs = [make.rows(name, (*shape, 64), BF16) for name, shape in shapes.items()]
    dtype = make.pick(BF16, torch.float32)
    options = {name: make.tensor(name, (500, 16), dtype) for name in ("rotary_cos", "rotary_sin")}
    options |= {name: make.pick(False, True) for name in ("causal", "rotary_interleaved")}
    return fa3.compat.flash_attn_with_kvcache(*inputs, cache_seqlens=make.integers("cache_seqlens", 2), **options)


def _merge(make):
    lead, parts, dtype = make.pick((), (2,)), make.pick(1, 3, 40), make.pick(BF16, torch.float32)
    outs = make.rows("outs", (parts, *lead, 50, 4, make.pick(128, 20)), dtype)
    lses = make.tensor("lses", (parts, *lead, 4, 50))
    return fa3.merge_states(*(make.pick(list, lambda x: x)(stack) for stack in (outs, lses)))


def _sampling(make):
    batch, vocabulary, dtype = make.pick(1, 20, 200), make.pick(1000, 20000, 128256), make.pick(BF16, torch.float32)
    probs = make.tensor("probs", (batch, 3, vocabulary), dtype)
    top_k = make.pick(50, make.integers("top_k", batch), make.tensor("top_ks", (), torch.int64))
    top_p, tokens = make.pick(0.9, make.tensor("top_p", batch)), make.integers("tokens", batch, 2)
    return make.pick(
        lambda: fa3.sampling.top_k_top_p_sampling_from_probs(probs[:, 1], top_k, top_p),
        lambda: fa3.sampling.top_p_renorm_probs(probs[:, 1], top_p),
        lambda: fa3.sampling.chain_speculative_sampling(probs[:, :2], tokens, probs),
    )()


def _segment_gemm(make):
    rows, channels, width = make.pick(60, 4096), make.pick(20, 512), make.pick(12, 128, 4096)
    weights = make.tensor("weights", (4, width, channels), BF16).mT
    weights = make.pick(weights, make.tensor("by rows", weights.shape, BF16))
    indices = make.pick(None, make.tensor("weight_indices", 4, torch.int64))
    x, offsets = make.tensor("x", (rows, channels), BF16), make.integers("seg_indptr", 5)
    return fa3.segment_gemm(x, weights, offsets, weight_indices=indices)


_KINDS = {
    "dense": (150, lambda make: _attention(make, False, False)),
    "ragged": (70, lambda make: _attention(make, True, False)),
    "dense training": (40, lambda make: _attention(make, False, True)),
    "ragged training": (20, lambda make: _attention(make, True, True)),
    "paged": (80, _paged),
    "append": (20, _append),
    "rotary": (6, _rotary),
    "merge": (14, _merge),
    "sampling": (20, _sampling),
    "segment GEMM": (12, _segment_gemm),
}
CASES = {f"{kind} {seed}": call for kind, (count, call) in _KINDS.items() for seed in range(count)}


def record(case, stand_in):
    """The case's launches, with each address as a tensor's name and an offset, or as the nth temporary."""
    make, temporaries = Maker(case), {}
    stand_in.launches.clear(), stand_in.storages.clear()
    results = CASES[case](make)
    results = () if results is None else results if isinstance(results, tuple) else (results,)
    named = [*make.tensors.items(), *((f"result {index}", each) for index, each in enumerate(results))]

    def holds(storage, address):
        return 0 <= address - storage.data_ptr() < storage.nbytes()

    def name(address):
        for title, tensor in named:
            if holds(tensor.untyped_storage(), address):
                return f"{title} + {address - tensor.untyped_storage().data_ptr()}"
        assert any(holds(storage, address) for storage in stand_in.storages), f"{case}: {address:#x} is in no tensor"
        return f"temporary {temporaries.setdefault(address, len(temporaries))}"

    return [
        {
            "launch": f"{each.program.title}: {each.blocks} blocks in clusters of {each.cluster_size}",
            **dict(sorted(each.config.items())),
            **{path: name(x) if isinstance(x, Address) else x for path, x in sorted(each.params.items())},
        }
        for each in stand_in.launches
    ]


def summary(launches):
    digest = hashlib.sha256(json.dumps(launches).encode()).hexdigest()[:12]
    return "; ".join([digest, *(launch["launch"] for launch in launches)])


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as patch:
        driver = StandIn()
        driver.install(patch)
        found = {case: record(case, driver) for case in CASES}
    if sys.argv[1:]:
        Path(sys.argv[1]).expanduser().write_text(json.dumps(found, indent=1))
    else:
        RECORDED.write_text(json.dumps({case: summary(each) for case, each in found.items()}, indent=1) + "\n")
