"""`precompile` has every kernel that calls of its kind launch, at any size."""

import random

import pytest
import torch

import fa3
from fa3.__main__ import _main
from support import BF16, E5M2, FP8, FP16

OPTIONS = ("varlen", "window_size", "softcap", "sinks", "mask")


@pytest.fixture
def precompiled(monkeypatch):
    programs = set()
    monkeypatch.setattr("fa3._tools.precompile.compile_missing", lambda wanted, *_: programs.update(wanted))
    return programs


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape[-1], dtype=dtype).expand(shape)


def size(pick, most):
    return round(most ** pick.random())


def random_options(pick, features, causal, batch, heads, keys):
    options = {
        "window_size": (pick.choice([-1, size(pick, 50000)]), pick.choice([-1, 0, size(pick, 500)])),
        "softcap": 5.0,
        "sinks": empty(heads, dtype=BF16),
        "mask": torch.empty(pick.choice([1, batch]), pick.choice([1, heads]), 1, keys, dtype=torch.bool),
    }
    return {name: value for name, value in options.items() if name in features} | {"causal": causal}


def missing(stand_in, precompiled):
    assert stand_in.launches
    return {launch.program.title for launch in stand_in.launches if launch.program not in precompiled}


@pytest.mark.parametrize("seed", range(30))
def test_dense_and_ragged_calls(stand_in, precompiled, seed):
    pick = random.Random(seed)
    dtype, dims, causal = pick.choice([BF16, FP16, FP8]), pick.choice([(64, 64), (128, 128), (72, 40)]), seed % 2 == 0
    features = [name for name in (*OPTIONS, "backward", "deterministic", "precise_gradients") if pick.random() < 0.3]
    features += ["dropout"] * (seed % 5 == 0)
    fp8, fast = pick.random() < 0.3, pick.random() < 0.3
    fa3.precompile(
        dtypes=[dtype],
        head_dims=[dims],
        causal=causal,
        features=features,
        int8=seed % 2 == 0,
        fp8=fp8,
        fast_softmax=fast,
    )
    trains = dtype != FP8 and bool({"backward", "deterministic", "precise_gradients"} & set(features))
    for _ in range(60):
        batch, kv_heads, queries, keys = size(pick, 40), size(pick, 16), size(pick, 3000), size(pick, 20000)
        heads, lead = kv_heads * size(pick, 9), () if "varlen" in features else (batch,)
        shapes = ((queries, heads, dims[0]), (keys, kv_heads, dims[0]), (keys, kv_heads, dims[1]))
        inputs = [empty(*lead, *shape, dtype=dtype).requires_grad_(trains) for shape in shapes]
        options = random_options(pick, features, causal, batch, heads, keys) | {"fp8": fp8 and pick.random() < 0.5}
        options["int8"] = seed % 2 == 0 and dtype != FP8 and not options["fp8"] and pick.random() < 0.5
        options["fast_softmax"] = fast and (options["fp8"] or dtype == FP8) and pick.random() < 0.5
        options |= {name: name in features for name in ("deterministic", "precise_gradients")}
        options["dropout_p"] = 0.1 * ("dropout" in features)
        if lead and dtype == FP8 and pick.random() < 0.3:
            out = fa3.forward(*inputs[:2], fa3.transpose_v(inputs[2]), **options)
        elif lead:
            out = fa3.forward(*inputs, **options)
        else:
            bounds = {"max_seqlen_q": pick.choice([None, size(pick, queries)]), "max_seqlen_k": size(pick, keys)}
            out = fa3.forward_varlen(*inputs, empty(batch + 1), empty(batch + 1), **bounds, **options)
        if trains:
            torch.autograd.grad(out, inputs, out)
    assert not missing(stand_in, precompiled)


@pytest.mark.parametrize("seed", range(20))
def test_serving(stand_in, precompiled, seed):
    pick = random.Random(seed)
    dtype, storage = pick.choice([(BF16, None), (FP16, None), (BF16, FP8), (FP16, E5M2), (FP8, FP8), (FP8, None)])
    features = ["paged", *(name for name in OPTIONS if pick.random() < 0.4)]
    dim, fp8 = pick.choice([64, 128, 256]), seed % 3 > 0
    fa3.precompile(dtypes=[dtype], head_dims=[dim], causal=True, features=features, cache_dtype=storage, fp8=fp8)
    for _ in range(40):
        batch, kv_heads, page_size, pages = size(pick, 9), size(pick, 8), size(pick, 256), size(pick, 300)
        caches = torch.empty(2, batch, page_size, kv_heads, dim, dtype=storage or dtype)
        cache, heads = (*caches, empty(batch, pages), empty(batch)), kv_heads * size(pick, 20)
        options = random_options(pick, features, True, batch, heads, pages * page_size)
        options |= {"num_splits": pick.choice([0, 1, 4]), "batch_invariant": pick.random() < 0.2}
        options["fp8"] = fp8 and dtype == FP8 and pick.random() < 0.5
        if "varlen" in features and pick.random() < 0.7:
            options |= {"cu_seqlens_q": empty(batch + 1), "max_seqlen_q": pick.choice([None, 1, 50])}
            fa3.forward_paged(empty(size(pick, 2000), heads, dim, dtype=dtype), *cache, **options)
        else:
            fa3.forward_paged(empty(batch, size(pick, 1000), heads, dim, dtype=dtype), *cache, **options)
        source = pick.choice([BF16, FP16, FP8]) if dtype == FP8 else dtype
        new = (
            torch.empty(batch, 1, kv_heads, dim + 1, dtype=source)[..., 1:] if seed % 2 else caches[0, :, :1].to(source)
        )
        fa3.append_kv(new, new, *cache)
    assert not missing(stand_in, precompiled)


@pytest.mark.parametrize("seed", range(12))
def test_large_heads(stand_in, precompiled, seed):
    pick = random.Random(seed)
    dtype, dims = pick.choice([BF16, FP16]), [(512, 512), (576, 512), (320, 256)][seed % 3]
    features = [name for name in OPTIONS if pick.random() < 0.3] + ["backward"] * (dims[0] <= 512)
    fa3.precompile(dtypes=[dtype], head_dims=[dims], causal=True, features=features)
    for _ in range(30):
        batch, kv_heads, queries, keys = size(pick, 9), size(pick, 4), size(pick, 3000), size(pick, 20000)
        heads, lead = kv_heads * size(pick, 40), () if "varlen" in features else (batch,)
        q, k, v = (
            empty(*lead, *shape, dtype=dtype).requires_grad_("backward" in features)
            for shape in ((queries, heads, dims[0]), (keys, kv_heads, dims[0]), (keys, kv_heads, dims[1]))
        )
        inputs = q, k, pick.choice([v, k[..., : dims[1]]])
        options = random_options(pick, features, True, batch, heads, keys)
        if lead:
            out = fa3.forward(*inputs, **options)
        else:
            out = fa3.forward_varlen(*inputs, empty(batch + 1), empty(batch + 1), **options)
        if q.requires_grad:
            torch.autograd.grad(out, inputs, out)
    assert not missing(stand_in, precompiled)


@pytest.mark.parametrize("kinds", [["paged"], ["sparse"], ["paged", "varlen", "sparse"]], ids="-".join)
@pytest.mark.parametrize(
    ("dtype", "storage", "dims"),
    [
        (BF16, None, (576, 512)),
        (FP16, FP8, (576, 512)),
        (FP8, None, (576, 512)),
        (BF16, torch.uint8, (576, 512)),
        (BF16, None, (512, 512)),
        (BF16, E5M2, (128, 128)),
    ],
    ids=str,
)
def test_latent_caches_and_sparse_calls(stand_in, precompiled, kinds, dtype, storage, dims):
    pick = random.Random(f"{kinds}{dtype}{storage}{dims}")
    features = [*kinds, *(name for name in ("softcap", "sinks") if pick.random() < 0.4)]
    fa3.precompile(dtypes=[dtype], head_dims=[dims], causal=True, features=features, cache_dtype=storage)
    widths = (656, 656) if storage == torch.uint8 else dims
    for _ in range(30):
        batch, heads, page_size, pages = size(pick, 300), size(pick, 128), size(pick, 128), size(pick, 300)
        k_cache, apart = (torch.empty(2, page_size, 1, width, dtype=storage or dtype) for width in widths)
        caches, table = (k_cache, pick.choice([k_cache[..., : widths[1]], apart])), (empty(batch, pages), empty(batch))
        options = random_options(pick, features, True, batch, heads, pages * page_size)
        q = empty(batch, size(pick, 300), heads, dims[0], dtype=dtype)
        if "varlen" in kinds:
            ragged = {"cu_seqlens_q": empty(batch + 1), "max_seqlen_q": pick.choice([None, 1, 50])}
            fa3.forward_paged(q[0], *caches, *table, batch_invariant=pick.random() < 0.2, **ragged, **options)
        if "paged" in kinds:
            fa3.forward_paged(q, *caches, *table, batch_invariant=pick.random() < 0.2, **options)
        if "sparse" in kinds:
            del options["causal"]
            fa3.forward_sparse(q[0], *caches, empty(q.shape[1], size(pick, 4096)), **options)
        new = torch.empty(batch, 1, 1, dims[0], dtype=dtype)
        fa3.append_kv(new, new[..., : dims[1]], *caches, *table)
    assert not missing(stand_in, precompiled)


def test_rows_of_656_bytes_imply_their_dtype_and_dims(precompiled):
    assert _main(["precompile", "--features", "paged", "sparse", "--cache-dtype", "uint8"]) == 0
    implied = set(precompiled)
    precompiled.clear()
    fa3.precompile(dtypes=[BF16], head_dims=[(576, 512)], features=["paged", "sparse"], cache_dtype=torch.uint8)
    assert implied == precompiled != set()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_other_operations(stand_in, precompiled, dtype):
    features, pick = ["paged", "merge_states", "sampling", "segment_gemm"], random.Random(0)
    fa3.precompile(dtypes=[dtype], head_dims=[64], causal=False, features=features)
    for other in (dtype, torch.float32):
        q, caches, table = empty(1, 1, 2, 64, dtype=dtype), torch.empty(2, 1, 9, 2, 64, dtype=dtype), torch.ones(9, 8)
        fa3.compat.flash_attn_with_kvcache(q, *caches, q, q, None, table.to(other), table.to(other), 3)
        fa3.merge_states([q.to(other)] * 2, [torch.empty(1, 2, 1)] * 2)
        probs = torch.empty(2, 3, 50, dtype=other)
        fa3.sampling.top_p_sampling_from_probs(probs[0], 0.5)
        fa3.sampling.chain_speculative_sampling(probs[:, :2], empty(2, 2), probs)
    for _ in range(40):
        weights = torch.empty(2, 64, 8 * size(pick, 64), dtype=dtype)
        weights = pick.choice([weights, weights.mT.contiguous().mT])
        fa3.segment_gemm(empty(size(pick, 50000), 64, dtype=dtype), weights, empty(3))
    assert not missing(stand_in, precompiled)


def test_the_command_passes_its_options_on(precompiled):
    options = ["--dtype", "fp16", "--head-dim", "192/128", "--mask", "causal", "--cache-dtype", "e5m2"]
    assert _main(["precompile", *options, "--features", "paged", "sinks"]) == 0
    from_command = set(precompiled)
    precompiled.clear()
    fa3.precompile(dtypes=[FP16], head_dims=[(192, 128)], causal=True, features=["paged", "sinks"], cache_dtype=E5M2)
    assert from_command == precompiled != set()
