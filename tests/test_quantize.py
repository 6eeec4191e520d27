"""`fp8=True` on 16-bit inputs, and the quantiser that it shares with `int8=True`."""

import itertools
import math

import pytest
import torch

import fa3
from support import BF16, FP8, FP16, all_head_dims, both_masks, check, error, full, make_inputs, make_ragged, reference
from support import QUANTIZED_TOLERANCE as TOLERANCE

pytestmark = pytest.mark.usefixtures("whole_tiles")
both_modes = pytest.mark.parametrize("mode", ["int8", "fp8"])


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
@all_head_dims
@both_masks
@pytest.mark.parametrize("keys", [700, 2100])
def test_matches_float64_and_keeps_the_dtype(device, dtype, dim, causal, keys):
    q, k, v = make_inputs(device, dtype, batch=2, queries=300, keys=keys, heads=4, kv_heads=2, dim=dim)
    out, lse = check(q, k, v, causal=causal, fp8=True, tolerance=TOLERANCE)
    assert out.dtype == dtype
    assert (lse - reference(q, k, v, causal)[1]).abs().max() < 0.05
    assert torch.equal(out, fa3.forward(q, k, v, causal=causal, fp8=True))


def test_with_fast_softmax(device):
    check(*make_inputs(device, keys=900), fp8=True, fast_softmax=True, tolerance=TOLERANCE)


@all_head_dims
def test_large_means_cost_nothing(device, dim):
    q, k, v = make_inputs(device, FP16, keys=900, heads=4, kv_heads=2, dim=dim)
    k_mean, v_mean = (10 * torch.randn_like(k[:, :1]) for _ in range(2))
    k, v = k + k_mean, v + v_mean
    out, lse = fa3.forward(q, k, v, fp8=True, return_lse=True)
    want, want_lse = reference(q, k, v)
    v_mean = v_mean.double().repeat_interleave(2, dim=2)
    assert error(out - v_mean, want - v_mean) < 1.5 * TOLERANCE  # the output's own rounding adds to it
    assert (lse - want_lse).abs().max() < 0.05


@pytest.mark.gpu
@all_head_dims
def test_the_sampled_mean_adds_no_bias_at_long_context(dim):
    check(*make_inputs("cuda", queries=128, keys=131072, heads=4, dim=dim), fp8=True, tolerance=TOLERANCE)


def test_rows_that_see_no_key_get_no_mean(device):
    q, k, v = make_inputs(device, queries=300, keys=20, data="biased")
    out, lse = check(q, k, v, causal=True, fp8=True, tolerance=TOLERANCE)
    assert (out[:, :280] == 0).all() and (lse[..., :280] == -math.inf).all()


@all_head_dims
@pytest.mark.parametrize("keys", [1000, 40000])
def test_scores_too_large_for_the_seed_keep_their_order(device, dim, keys):
    q, k, v = make_inputs(device, queries=100, keys=keys, dim=dim)
    best = torch.randint(keys, (100,), device=device)
    q = k[:, best]
    for mode, scale in itertools.product(("int8", "fp8"), (3.0, 300.0, 1e12)):
        out, lse = fa3.forward(q, k, v, softmax_scale=scale, return_lse=True, **{mode: True})
        want, want_lse = reference(q, k, v, softmax_scale=scale)
        assert error(out, want) < TOLERANCE and error(lse, want_lse) < 0.01


@all_head_dims
@pytest.mark.parametrize("keys", [1000, 40000])
def test_values_that_the_sample_missed_do_not_saturate(device, dim, keys):
    q, k, v = make_inputs(device, queries=64, keys=keys, dim=dim)
    v[0, 3, 0] *= 1000
    q[:, :, 0] = 0  # even weights: otherwise the rounding of that one key's few large weights is most of the error
    k[0, 5, 1] = 300 * q[0, 0, 1]
    out, lse = fa3.forward(q, k, v, fp8=True, return_lse=True)
    want, want_lse = reference(q, k, v)
    assert error(out[:, :, 0], want[:, :, 0]) < TOLERANCE
    assert abs(lse[0, 1, 0] / want_lse[0, 1, 0] - 1) < TOLERANCE


def test_one_extreme_token_does_not_shift_the_others(device):
    q, k, v = make_inputs(device, queries=900)
    v[:, -1] = 1000
    v[:, 900 * 127 // 128] = 1000
    out, want = fa3.forward(q, k, v, causal=True, fp8=True), reference(q, k, v, causal=True)[0]
    assert error(out[:, :800], want[:, :800]) < TOLERANCE


@pytest.mark.parametrize("value", [0, 3, 60000])
def test_constant_inputs_come_back_exactly(device, value):
    x = full(value, 300, device, FP16)
    assert torch.equal(fa3.forward(x, x, x, fp8=True), x)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_any_magnitude(device, size):
    q, k, v = make_inputs(device)
    check(q * size, k / size, v * size, fp8=True, tolerance=TOLERANCE)


def test_strided_inputs(device):
    q, k, v = torch.randn(2, 4, 300, 3, 64, device=device).bfloat16().permute(3, 0, 2, 1, 4)
    check(q, k, v.mT.contiguous().mT, fp8=True, tolerance=TOLERANCE)


def test_halves_the_error_of_per_tensor_scaling_on_outliers(device):
    inputs = make_inputs(device, queries=2048, keys=8192, heads=4, data="spiky")
    want = reference(*inputs)[0]
    descales = [tensor.abs().max().float() / 448 for tensor in inputs]
    scaled = [(tensor.float() / descale).to(FP8) for tensor, descale in zip(inputs, descales, strict=True)]
    per_tensor = fa3.forward(*scaled, q_descale=descales[0], k_descale=descales[1], v_descale=descales[2])
    assert error(fa3.forward(*inputs, fp8=True), want) <= error(per_tensor, want) / 2


@pytest.mark.gpu
@all_head_dims
def test_the_cpu_rounds_as_the_gpu_does(dim):
    q, k, v = make_inputs("cuda", queries=300, heads=4, dim=dim)
    # One key takes all of a row's weight, so the weights' rounding drops out, and the LSE is a bare score.
    options = {"fp8": True, "softmax_scale": 8.0, "return_lse": True}
    (out, lse), (cpu_out, cpu_lse) = fa3.forward(q, k, v, **options), fa3.forward(q.cpu(), k.cpu(), v.cpu(), **options)
    want, want_lse = reference(q, k, v, softmax_scale=8.0)
    assert error(lse.cpu(), cpu_lse) < error(lse, want_lse) / 4
    assert error(out.cpu(), cpu_out) < error(out, want) / 4


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"fp8": True}, {"fp8": True, "fast_softmax": True}, {"int8": True}], ids=str)
@all_head_dims
def test_the_cpu_rounds_the_weights_too(options, dim):
    inputs = make_inputs("cuda", queries=1300, heads=4, kv_heads=2, dim=dim)
    out, cpu_out = (fa3.forward(*(x.to(at) for x in inputs), causal=True, **options) for at in ("cuda", "cpu"))
    assert error(out.cpu(), cpu_out.double()) < error(out, reference(*inputs, causal=True)[0]) / 3


def hiding(form, device):
    """Options that leave 150 queries only some of 1,500 keys, and which keys those are."""
    keys = torch.arange(1500, device=device)
    seen = keys >= 1250 if form == "window" else (keys % 500 < 40) | (keys == 777)
    rows = seen & (torch.rand(4, 150, 1500, device=device) < 0.7)
    options = {
        "window": {"window_size": (100, 0)},
        "padding": {"mask": seen},
        "rows": {"mask": rows},
        "function": {"mask": seen, "given_mask": lambda batch, head, query, key: (key % 500 < 40) | (key == 777)},
        "bias": {"bias": torch.zeros(rows.shape, device=device).masked_fill(~rows, -math.inf)},
    }
    return options[form], seen


@both_modes
@pytest.mark.parametrize("form", ["window", "padding", "rows", "function", "bias"])
@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
def test_hidden_keys_set_no_mean_and_no_scale(device, mode, form, ragged):
    (options, seen), sizes = hiding(form, device), {"heads": 4, "kv_heads": 2}
    if ragged:
        q, k, v, *offsets = make_ragged(device, BF16, [150, 150], [1500, 1500], **sizes)
    else:
        (q, k, v), offsets = make_inputs(device, batch=2, queries=150, keys=1500, **sizes), ()
    k, v = k + 4 * torch.randn_like(k[..., :1, :, :] if ragged else k[:, :1]), v + 2
    hidden = ~seen.repeat(1 + ragged)[:, None, None]
    others = [(x, x.where(~hidden, 300 * torch.randn_like(x) - 1000)) for x in (k, v)]
    outs = [check(q, *pair, *offsets, **options, **{mode: True})[0] for pair in zip(*others, strict=True)]
    assert torch.equal(*outs)


@both_modes
def test_a_mean_that_only_later_keys_have_is_left_in(device, mode):
    q, k, v = make_inputs(device, queries=1600)
    k[:, 384:] += 50
    v[:, 384:] += 50
    out, want = fa3.forward(q, k, v, causal=True, **{mode: True}), reference(q, k, v, causal=True)[0]
    assert error(out[:, :384], want[:, :384]) < TOLERANCE


@both_modes
def test_tiny_values(device, mode):
    q, k, v = make_inputs(device)
    check(q, k, v * 1e-30, **{mode: True})
    check(q * 1e30, k * 1e-30, v, **{mode: True})
    check(q * 1e15, k * 1e15, v, softmax_scale=1e-31, **{mode: True})
