"""fa3.compat's functions that take no cache."""

import inspect
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fa3
from fa3 import compat
from support import BF16, FP8, TOLERANCE, chunk_mask, compare, error, make_inputs, make_ragged, offsets_of, reference

_SHARED = "q_descale=None k_descale=None v_descale=None window_size=(-1,-1) attention_chunk=0 softcap=0.0"
_TAIL = (
    f"softmax_scale=None causal=False qv=None {_SHARED} num_splits=1 pack_gqa=None deterministic=False sm_margin=0 "
    "return_attn_probs=False"
)
UPSTREAM = {
    "flash_attn_func": f"q k v {_TAIL}",
    "flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None "
    f"seqused_k=None {_TAIL}",
    "flash_attn_qkvpacked_func": f"qkv softmax_scale=None causal=False {_SHARED} deterministic=False num_heads_q=None "
    "sm_margin=0 return_attn_probs=False",
    "flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None "
    "cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None "
    "cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None q_descale=None k_descale=None v_descale=None "
    "softmax_scale=None causal=False window_size=(-1,-1) attention_chunk=0 softcap=0.0 rotary_interleaved=True "
    "scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 return_softmax_lse=False",
}


def spelled(function):
    parameters = inspect.signature(function).parameters.values()
    assert all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    return " ".join(str(each.replace(annotation=each.empty)).replace(" ", "") for each in parameters)


@pytest.mark.parametrize("name", UPSTREAM)
def test_names_order_and_defaults_are_upstreams(name):
    assert spelled(getattr(compat, name)) == UPSTREAM[name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", UPSTREAM)
def test_the_installed_upstream_has_those_signatures(name):
    assert spelled(getattr(pytest.importorskip("fa3_fwd_interface"), name)) == UPSTREAM[name]


@pytest.mark.gpu
def test_results_are_the_installed_upstreams():
    upstream = pytest.importorskip("fa3_fwd_interface")
    q, k, v, *offsets = make_ragged("cuda", BF16, [100, 7, 300], [200, 64, 300], heads=4, kv_heads=2)
    lengths = torch.tensor([150, 20, 299], dtype=torch.int32, device="cuda")
    caches = make_inputs("cuda", batch=3, queries=2, keys=320, heads=4, kv_heads=2)
    partial, lse = torch.randn(3, 2, 50, 4, 128, device="cuda"), torch.randn(3, 2, 4, 50, device="cuda").mT
    for call in (
        lambda module: module.flash_attn_func(q[None], k[None], v[None], 0.1, True, return_attn_probs=True),
        lambda module: module.flash_attn_varlen_func(
            q, k, v, *offsets, 300, 300, None, lengths, return_attn_probs=True
        ),
        lambda module: module.flash_attn_with_kvcache(
            *caches, cache_seqlens=lengths, cache_leftpad=lengths // 3, num_splits=1, return_softmax_lse=True
        ),
        lambda module: module.flash_attn_combine(partial, lse),
    ):
        ours, theirs = call(compat), call(upstream)
        assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
        assert all(error(x, y.double()) < 2 * TOLERANCE[BF16] for x, y in zip(ours[:2], theirs[:2], strict=True))


def used_reference(q, k, v, q_offsets, k_offsets, q_used, k_used, chunk, **features):
    out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=torch.float64)
    lse = out.new_full((q.shape[1], len(q)), -math.inf)
    for q_start, k_start, queries, keys in zip(q_offsets.tolist(), k_offsets.tolist(), q_used, k_used, strict=False):
        rows, columns = slice(q_start, q_start + queries), slice(k_start, k_start + keys)
        mask = chunk_mask(queries, keys, chunk, q.device)
        part, part_lse = reference(q[None, rows], k[None, columns], v[None, columns], mask=mask, **features)
        out[rows], lse[:, rows] = part[0], part_lse[0]
    return out, lse


@pytest.mark.parametrize("chunk", [0, 1, 48, 1000])
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (70, 200), (200, 70)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (20, 5), "softcap": 4.0}], ids=str)
def test_dense(device, queries, keys, chunk, options):
    q, k, v = make_inputs(device, batch=2, queries=queries, keys=keys, heads=4, kv_heads=2, data="biased")
    got = compat.flash_attn_func(q, k, v, attention_chunk=chunk, return_attn_probs=True, **options)
    want = reference(q, k, v, mask=chunk_mask(queries, keys, chunk, device), **options)
    compare(got, want, TOLERANCE[BF16], softcap=options.get("softcap"))
    assert torch.equal(compat.flash_attn_func(q, k, v, attention_chunk=chunk, **options), got[0])


sequences = st.lists(
    st.tuples(*[st.integers(0, 90)] * 2, *[st.sampled_from([0, 0, 1, 30])] * 2), min_size=1, max_size=4
)


@settings(max_examples=40)
@given(sequences, st.sampled_from([0, 1, 7, 32]), st.booleans(), st.integers(0, 40))
def test_used_lengths_and_chunks_with_gradients(device, sequences, chunk, causal, leading):
    q_used, k_used, q_spare, k_spare = zip(*sequences, strict=True)
    offsets = [
        offsets_of([a + b for a, b in zip(*pair, strict=True)], device) + leading
        for pair in ((q_used, q_spare), (k_used, k_spare))
    ]
    inputs = make_inputs(device, queries=int(offsets[0][-1]) + 3, keys=int(offsets[1][-1]) + 3, heads=4, kv_heads=2)
    inputs, used = [x[0] for x in inputs], [torch.tensor(x, dtype=torch.int32, device=device) for x in (q_used, k_used)]
    exact = [x.double().requires_grad_() for x in inputs]
    for x, starts, lengths in zip(inputs, (offsets[0], offsets[1], offsets[1]), (q_used, k_used, k_used), strict=True):
        for (start, end), length in zip(itertools.pairwise(starts.tolist()), lengths, strict=True):
            x[start + length : end] = math.nan
        x.requires_grad_()
    options = {"causal": causal, "attention_chunk": chunk, "return_attn_probs": True}
    got = compat.flash_attn_varlen_func(*inputs, *offsets, 90, 90, *used, **options)
    want = used_reference(*exact, *offsets, q_used, k_used, chunk, causal=causal)
    compare([x.detach() for x in got], [x.detach() for x in want], TOLERANCE[BF16])
    dout = torch.randn_like(got[0])
    exact_gradients = torch.autograd.grad(want[0], exact, dout.double(), materialize_grads=True)
    for found, wanted in zip(torch.autograd.grad(got[0], inputs, dout), exact_gradients, strict=True):
        torch.testing.assert_close(found.double(), wanted, atol=0.05, rtol=0.02)


def test_each_sequence_keeps_its_descales_when_it_is_cut(device):
    q, k, v = make_inputs(device, FP8, batch=3, queries=100)
    descales = torch.rand(3, 3, 2, device=device) + 0.5
    got = compat.flash_attn_func(q, k, v, None, True, None, *descales, attention_chunk=32)
    scaled = (x.double() * descale[:, None, :, None] for x, descale in zip((q, k, v), descales, strict=True))
    assert error(got, reference(*scaled, True, mask=chunk_mask(100, 100, 32, device))[0]) < TOLERANCE[FP8]


@pytest.mark.parametrize(("shape", "heads"), [((3, 2), None), ((8,), 4)])
def test_packed_qkv_and_its_gradient(device, shape, heads):
    qkv = torch.randn(2, 90, *shape, 128, device=device).bfloat16().requires_grad_()
    exact = qkv.detach().double().requires_grad_()
    out = compat.flash_attn_qkvpacked_func(qkv, 0.05, True, num_heads_q=heads)
    want, _ = reference(*(exact.split([4, 2, 2], 2) if heads else exact.unbind(2)), True, 0.05)
    out.sum().backward(), want.sum().backward()
    assert error(out.detach(), want.detach()) < TOLERANCE[BF16] and error(qkv.grad, exact.grad) < 2 * TOLERANCE[BF16]


def test_combine(device):
    q, k, v = make_inputs(device, batch=2, queries=30, keys=90)
    parts = [reference(q, k[:, at], v[:, at]) for at in (slice(0), slice(50), slice(50, 90))]
    outs, lses = (torch.stack(each).float() for each in zip(*parts, strict=True))
    target = torch.full_like(q, math.nan)
    out, lse = compat.flash_attn_combine(outs, lses.mT, target, BF16)
    assert out is target and compat.flash_attn_combine(outs, lses.mT.contiguous())[0].dtype == torch.float32
    compare((out, lse.mT), reference(q, k, v), TOLERANCE[BF16])


def test_upstreams_looser_types(device):
    q, k, v, *offsets = make_ragged(device, BF16, [40, 60])
    out = compat.flash_attn_varlen_func(q, k, v, *offsets, *[torch.tensor(60)] * 2, causal=1, window_size=[-2, -1])
    assert torch.equal(out, fa3.forward_varlen(q, k, v, *offsets, max_seqlen_q=60, max_seqlen_k=60, causal=True))


def test_one_graph_under_torch_compile(device):
    q, k, v, *offsets = make_ragged(device, BF16, [40, 60])
    used = torch.tensor([33, 60], dtype=torch.int32, device=device)

    def attend(q):
        dense = compat.flash_attn_func(q[None], k[None], v[None], causal=True, attention_chunk=16)
        return dense[0] + compat.flash_attn_varlen_func(q, k, v, *offsets, 60, 60, used, used, causal=True)

    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(q), attend(q))


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"window_size": torch.tensor([20, 5])}, {"window_size": (20, 5)}),
        ({"window_size": (torch.tensor(20), torch.tensor([-7]))}, {"window_size": (20, -1)}),
        ({"softcap": -1.0, "num_splits": -1}, {}),
        ({name: torch.full((1, 2), 3.0) for name in ("q_descale", "k_descale", "v_descale")}, {}),
    ],
)
@pytest.mark.parametrize("function", [compat.flash_attn_func, compat.flash_attn_with_kvcache])
def test_arguments_that_upstream_takes(device, function, given, meant):
    inputs = make_inputs(device)
    assert torch.equal(function(*inputs, **given), function(*inputs, **meant))


@pytest.mark.parametrize("ragged", ["neither", "q", "k"])
def test_padded_tensors_with_used_lengths(device, ragged):
    q, k, v = make_inputs(device, batch=3, queries=40, keys=90, heads=4, kv_heads=2)
    q_used, k_used, offsets = [40, 0, 17], [3, 90, 50], [offsets_of([length] * 3, device) for length in (40, 90)]
    flat = [x.flatten(0, 1) for x in (q, k, v)]
    want = used_reference(*flat, *offsets, q_used, k_used, 0, causal=True)
    inputs = [flat[0] if ragged == "q" else q, *(flat[1:] if ragged == "k" else (k, v))]
    given = [each if ragged == side else None for side, each in zip("qk", offsets, strict=True)]
    used = [torch.tensor(x, dtype=torch.int32, device=device) for x in (q_used, k_used)]
    out, lse = compat.flash_attn_varlen_func(*inputs, *given, 40, 90, *used, causal=True, return_attn_probs=True)
    assert out.shape == inputs[0].shape and lse.shape == ((4, 120) if ragged == "q" else (3, 4, 40))
    compare((out.flatten(0, -3), lse.movedim(-2, 0).flatten(1)), want, TOLERANCE[BF16])


@pytest.mark.parametrize(
    ("function", "dtype"), [(compat.flash_attn_func, FP8), (compat.flash_attn_with_kvcache, BF16)], ids=["fp8", "cache"]
)
def test_a_call_with_no_gradients_raises_only_in_backward(device, function, dtype):
    inputs = make_inputs(device, dtype)
    want, out = function(*inputs), function(*(x.requires_grad_() for x in inputs))
    assert torch.equal(out, want)
    with pytest.raises(NotImplementedError, match="fa3 has no gradients for"):
        out.sum().backward()


def test_flash_attn_2s_order_of_arguments_is_warned_of():
    q, k, v = make_inputs("cpu")
    with pytest.warns(UserWarning, match=r"softmax_scale is 0.* fa3\.compat\.flash_attn"):
        out = compat.flash_attn_func(q, k, v, 0.0, causal=True)
    assert error(out, reference(q, k, v, True, 0.0)[0]) < TOLERANCE[BF16]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"qv": torch.ones(1)}, ValueError, r"qv is torch.float32 of shape \(1,\)"),
        ({"attention_chunk": -1}, ValueError, "attention_chunk must be positive"),
        ({"attention_chunk": 1.5}, TypeError, "attention_chunk must be an integer"),
        ({"seqused_k": torch.tensor([1, 2])}, TypeError, "seqused_k has dtype torch.int64"),
        ({"seqused_q": torch.tensor([1]).int()}, ValueError, r"seqused_q has shape \(1,\)"),
        ({"seqused_k": torch.tensor([4, 7]).int()}, ValueError, r"seqused_k\[1\] is 7, but must be from 0 to 6"),
        ({"seqused_q": 0.0}, TypeError, "flash-attn 2 has dropout_p in that place"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=message):
        compat.flash_attn_varlen_func(*make_ragged("cpu", BF16, [4, 6]), 6, 6, **options)


def test_bad_descales():
    with pytest.raises(ValueError, match="k_descale has shape"):
        compat.flash_attn_varlen_func(
            *make_ragged("cpu", FP8, [4, 6]), 6, 6, k_descale=torch.ones(3, 2), attention_chunk=2
        )


def test_bad_packed_and_partial_tensors():
    with pytest.raises(ValueError, match=r"qkv has shape \(1, 4, 7, 8\) and num_heads_q is 4"):
        compat.flash_attn_qkvpacked_func(torch.ones(1, 4, 7, 8).bfloat16(), num_heads_q=4)
    with pytest.raises(ValueError, match="out_partial and lse_partial have shapes"):
        compat.flash_attn_combine(torch.ones(2, 1, 5, 3, 8), torch.ones(2, 1, 3, 5))
    with pytest.raises(ValueError, match=r"out is torch\.bfloat16"):
        compat.flash_attn_combine(torch.ones(2, 1, 5, 3, 8), torch.ones(2, 1, 5, 3), torch.ones(1, 5, 3, 8).bfloat16())
