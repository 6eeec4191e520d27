"""Upstream's two passes on their own, as ring-attention libraries call them."""

import math

import pytest
import torch

import fa3
from fa3.compat import _flash_attn_backward, _flash_attn_forward, flash_attn_varlen_func, flash_attn_with_kvcache
from gradients import gradients_of
from support import BF16, FP8, TOLERANCE, compare, error, make_inputs, make_ragged, reference


def integers(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_shards_of_the_keys_give_the_whole_gradients(device):
    q, k, v = make_inputs(device, batch=2, queries=70, keys=200, heads=4, kv_heads=2, data="biased")
    dout, shards = torch.randn_like(q), [slice(0, 130), slice(130, 200)]
    parts = [_flash_attn_forward(q, k[:, keys], v[:, keys], softcap=20.0)[:2] for keys in shards]
    out, lse = fa3.merge_states(*zip(*parts, strict=True))
    dq, dk, dv = torch.full((2, *q.shape), math.nan).to(q), torch.full_like(k, math.nan), torch.full_like(v, math.nan)
    for own, keys in zip(dq, shards, strict=True):
        into = {"dq": own, "dk": dk[:, keys], "dv": dv[:, keys]}
        _flash_attn_backward(dout, q, k[:, keys], v[:, keys], out, lse, softcap=20.0, **into)

    def plain(q, k, v, sinks):
        return reference(q, k, v, softcap=20.0, dtype=q.dtype)

    rounded, exact = (gradients_of(plain, (q, k, v), None, dout, None, dtype) for dtype in (BF16, torch.float64))
    for ours, theirs, want in zip((dq.sum(0), dk, dv), rounded, exact, strict=True):
        assert error(ours, want) < 2 * error(theirs, want)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("partly_used", [False, True])
@pytest.mark.parametrize("older", [False, True])
def test_the_passes_are_those_of_autograd(device, ragged, partly_used, older):
    dense = [*make_inputs(device, batch=2, queries=60, keys=90), None, None]
    q, k, v, *offsets = make_ragged(device, BF16, [60, 33], [90, 70]) if ragged else dense
    used = [integers(device, 60, 20), integers(device, 45, 70)] if partly_used else [None, None]
    leaves, dout = [x.clone().requires_grad_() for x in (q, k, v)], torch.randn_like(q)
    options = {"causal": True, "window_size": (30, 0), "deterministic": True, "return_attn_probs": True}
    want, want_lse = flash_attn_varlen_func(*leaves, *offsets, 60, 90, *used, 0.2, **options)
    window = {"window_size": (30, 0)} if older else {"window_size_left": 30, "window_size_right": 0}
    target, gradients = torch.full_like(q, math.nan), [torch.full_like(x, math.nan) for x in (q, k, v)]
    leading = (q, k, v, None, None, None, target, *offsets, None, *used, 60, 90)
    out, lse, *scratch = _flash_attn_forward(*leading, softmax_scale=0.2, causal=True, **window)
    assert out is target and torch.equal(out, want) and torch.equal(lse, want_lse) and len(scratch) == 2
    window["causal" if older else "is_causal"] = True
    _flash_attn_backward(
        dout, q, k, v, out, lse, *offsets, *used, 60, 90, *gradients, 0.2, deterministic=True, **window
    )
    assert all(map(torch.equal, gradients, torch.autograd.grad(want, leaves, dout)))


def test_left_padding_without_a_cache(device):
    q, k, v, *offsets = make_ragged(device, BF16, [9, 30], [50, 80])
    k[:7] = v[:7] = k[50:70] = v[50:70] = math.nan
    lengths = {"leftpad_k": integers(device, 7, 20), "seqused_k": integers(device, 50, 75)}
    out, lse, *_ = _flash_attn_forward(
        q, k, v, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1], causal=True, **lengths
    )
    for rows, keys in ((slice(9), slice(7, 50)), (slice(9, 39), slice(70, 125))):
        want = reference(q[None, rows], k[None, keys], v[None, keys], True)
        compare((out[None, rows], lse[None, :, rows]), want, TOLERANCE[BF16])


@pytest.mark.parametrize("chunk", [0, 16])
def test_a_cache_with_unused_queries(device, chunk):
    q, k, v = make_inputs(device, batch=3, queries=8, keys=64)
    rows, lengths, used = integers(device, 2, 0, 1), integers(device, 64, 20, 35), [8, 3, 0]
    options = {"causal": True, "attention_chunk": chunk}
    given = {"kv_batch_idx": rows, "seqused_k": lengths, "seqused_q": integers(device, *used)}
    out, *_ = _flash_attn_forward(q, k, v, **given, **options)
    for request, count in enumerate(used):
        one = slice(request, request + 1)
        want = flash_attn_with_kvcache(
            q[one, :count], k, v, cache_seqlens=lengths[one], cache_batch_idx=rows[one], **options
        )
        assert error(out[one, :count], want.double()) < TOLERANCE[BF16] and not out[one, count:].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dout": torch.ones(1, 9, 2, 128)}, r"dout is torch\.float32"),
        ({"out": torch.ones(1, 8, 2, 128).bfloat16()}, r"out is .* \(1, 8, 2, 128\), but must be"),
        ({"softmax_lse": torch.ones(1, 9, 2)}, r"softmax_lse is .* but must be torch\.float32 of \(1, 2, 9\)"),
        ({"dk": torch.ones(1, 9, 1, 128).bfloat16().expand(1, 9, 2, 128)}, "dk has strides"),
        ({"k": torch.ones(1, 9, 3, 128).bfloat16()}, "k"),
    ],
)
def test_bad_tensors_for_the_backward_pass(change, message):
    q, k, v = make_inputs("cpu", queries=9)
    given = {"dout": q, "q": q, "k": k, "v": v, "out": q, "softmax_lse": torch.zeros(1, 2, 9)}
    with pytest.raises(ValueError, match=message):
        _flash_attn_backward(**given | change)


def test_bad_offsets_for_the_backward_pass():
    q, k, v, offsets, _ = make_ragged("cpu", BF16, [4, 5])
    with pytest.raises(ValueError, match=r"cu_seqlens_k\[2\] is 18"):
        _flash_attn_backward(q, q, k, v, q, torch.zeros(2, 9), offsets, 2 * offsets)


def test_one_graph_under_torch_compile(device):
    def step(q, k, v):
        out, lse, *_ = _flash_attn_forward(q, k, v, causal=True)
        dq, dk, dv = (torch.empty_like(x) for x in (q, k, v))
        _flash_attn_backward(out, q, k, v, out, lse, dq=dq, dk=dk, dv=dv, is_causal=True, deterministic=True)
        return dq, dk, dv

    inputs = make_inputs(device)
    assert all(map(torch.equal, torch.compile(step, fullgraph=True, backend="aot_eager")(*inputs), step(*inputs)))


def test_fp8_has_no_backward_pass():
    q, k, v = make_inputs("cpu", FP8)
    out, lse, *_ = _flash_attn_forward(q, k, v)
    with pytest.raises(NotImplementedError, match="no gradients for FP8"):
        _flash_attn_backward(out, q, k, v, out, lse)
