"""`int8=True`. What it shares with `fp8=True` is in test_quantize.py."""

import math

import pytest
import torch

import fa3
from combinations import random_call
from support import (
    BF16,
    FP8,
    FP16,
    INT8_TOLERANCE,
    all_head_dims,
    both_masks,
    check,
    error,
    make_inputs,
    make_ragged,
    reference,
)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
@all_head_dims
@both_masks
@pytest.mark.parametrize(("queries", "keys"), [(300, 700), (1, 2100), (1100, 2100)])
def test_matches_float64_and_keeps_the_dtype(device, dtype, dim, causal, queries, keys):
    q, k, v = make_inputs(device, dtype, batch=2, queries=queries, keys=keys, heads=4, kv_heads=2, dim=dim)
    out, lse = check(q, k, v, causal=causal, int8=True)
    assert out.dtype == dtype
    assert (lse - reference(q, k, v, causal)[1]).abs().max() < 0.02
    assert torch.equal(out, fa3.forward(q, k, v, causal=causal, int8=True))


@pytest.mark.parametrize(("dim", "value_dim"), [(40, 40), (96, 96), (100, 36), (160, 160), (192, 128), (64, 256)])
def test_other_head_dims(device, dim, value_dim):
    sizes = {"heads": 6, "kv_heads": 2, "dim": dim, "value_dim": value_dim}
    check(*make_inputs(device, queries=300, keys=500, **sizes), causal=True, int8=True)
    check(*make_ragged(device, BF16, [130, 0, 9, 70], [2100, 5, 40, 0], **sizes), causal=True, int8=True)


@pytest.mark.parametrize("seed", range(100, 124))
def test_random_options(device, seed):
    arguments, options = random_call(seed, device)
    arguments[:3] = (x.to(BF16) if x.dtype == FP8 else x for x in arguments[:3])
    check(*arguments, **options | {"fp8": False, "int8": True})


@pytest.mark.parametrize("data", ["biased", "spiky"])
def test_hard_data_costs_less_than_in_fp8(device, data):
    inputs = make_inputs(device, queries=500, keys=3000, data=data)
    want = reference(*inputs)[0]
    int8, fp8 = (error(fa3.forward(*inputs, **{mode: True}), want) for mode in ("int8", "fp8"))
    assert int8 < min(0.03, 1.05 * fp8)


@pytest.mark.gpu
@all_head_dims
def test_the_error_does_not_grow_with_the_length(dim):
    check(*make_inputs("cuda", queries=128, keys=131072, heads=4, dim=dim), int8=True)


@pytest.mark.parametrize("scale", [0.0, -0.09, 1e-30])
def test_any_scale(device, scale):
    check(*make_inputs(device, keys=500), causal=True, softmax_scale=scale, int8=True)


def test_each_query_and_each_block_of_keys_has_its_own_unit(device):
    q, k, v = make_inputs(device, queries=600)
    q[:, 1::2] *= 1000
    k[:, 512:] *= 1000
    out, want = fa3.forward(q, k, v, causal=True, int8=True), reference(q, k, v, causal=True)[0]
    assert error(out[:, :512:2], want[:, :512:2]) < INT8_TOLERANCE
    assert out.isfinite().all()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_key_far_above_those_visited_before_it_overflows_nothing(device, dtype, dim, sign):
    """Keys are visited from the last to the first. Each head has its own lead, and there are too many to be split."""
    q, k, v = make_inputs(device, dtype, batch=1, queries=1152, keys=1152, heads=16, kv_heads=16, dim=dim)
    leads = torch.linspace(20, 110, 16, device=device)
    q[:], k[0, 300] = sign * (1 + q / 16), leads[:, None] * dim**-0.5
    v *= 1e12 if dtype == BF16 else 1
    out, lse = fa3.forward(q, k, v, softmax_scale=sign * dim**-0.5, int8=True, return_lse=True)
    torch.testing.assert_close(out, v[:, 300:301].expand_as(out), rtol=0.01, atol=float(v.max()) / 1000)
    assert (lse[0] / leads[:, None] - 1).abs().max() < 0.05


@pytest.mark.parametrize("mode", ["int8", "fp8"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_does_not_become_a_number(device, mode, value):
    q, k, v = make_inputs(device, keys=500)
    q[0, 7, 0, 3] = k[0, 301, 1, 100] = value
    out = fa3.forward(q, k, v, **{mode: True})
    assert out[0, 7, 0].isnan().all() and out[0, :, 1].isnan().all()
    assert out[0, 8:, 0].isfinite().all()


def test_gradients_are_those_of_16_bits(device):
    inputs = [x.requires_grad_() for x in make_inputs(device, queries=300, data="biased")]
    dout = torch.randn_like(inputs[0])
    got, want = (
        torch.autograd.grad(fa3.forward(*inputs, causal=True, deterministic=True, **mode), inputs, dout)
        for mode in ({"int8": True}, {"precise_gradients": True})
    )
    assert all(map(torch.equal, got, want))


def test_dropout_drops_the_same_weights(device):
    inputs, outs = make_inputs(device, queries=300), []
    for int8 in (False, True):
        torch.manual_seed(1)
        outs.append(fa3.forward(*inputs, causal=True, dropout_p=0.3, int8=int8))
    assert error(outs[1], outs[0].double()) < INT8_TOLERANCE


def test_the_largest_logit_has_the_mean_of_k_in_it(device):
    q, k, v = make_inputs(device, queries=300)
    got, want = (fa3.forward(q, k + 3, v, int8=int8, return_max_logit=True)[1] for int8 in (True, False))
    torch.testing.assert_close(got, want, atol=0.05, rtol=0)


def test_under_torch_compile(device):
    inputs = make_inputs(device)
    compiled = torch.compile(lambda *x: fa3.forward(*x, int8=True), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), fa3.forward(*inputs, int8=True))
    assert not torch.equal(compiled(*inputs), fa3.forward(*inputs))
