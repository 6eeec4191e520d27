"""Inputs of the kinds that have broken attention kernels."""

import math

import pytest
import torch

import fa3
from support import BF16, FP8, all_dtypes, all_head_dims, both_widths, check, full, make_inputs, poisoned_like


@both_widths
@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (1, 65537)])
def test_more_work_than_a_grid_dimension_holds(device, dtype, batch, heads):
    q, k, v = make_inputs(device, dtype, batch=batch, queries=1, heads=heads)
    assert torch.equal(fa3.forward(q, k, v, out=poisoned_like(q)), v.to(BF16))


@both_widths
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("sizes", [{"keys": 0}, {"queries": 0, "keys": 5}, {"batch": 0}, {"heads": 0}])
def test_empty_tensors(device, dtype, fp8, sizes):
    q, k, v = make_inputs(device, dtype, **sizes)
    for values in (v, fa3.transpose_v(v)) if dtype == FP8 else (v,):
        out, lse = fa3.forward(q, k, values, fp8=fp8, return_lse=True, out=poisoned_like(q))
        assert out.shape == q.shape and (out == 0).all()
        assert lse.shape == (q.shape[0], q.shape[2], q.shape[1]) and (lse == -math.inf).all()


@all_dtypes
@all_head_dims
@pytest.mark.parametrize("queries", [5, 400], ids=["rows", "whole-tiles"])
def test_rows_that_see_no_key(device, dtype, dim, queries):
    out, lse = check(*make_inputs(device, dtype, queries=queries, keys=2, dim=dim), causal=True)
    assert (out[:, :-2] == 0).all() and (lse[..., :-2] == -math.inf).all()


@both_widths
@pytest.mark.parametrize("keys", [1, 33, 129])
def test_garbage_beside_the_data(device, dtype, keys):
    q, k, v, out = (torch.full((2, 300, 3, 128), math.nan, device=device) for _ in range(4))
    inside = (slice(1), slice(keys), slice(1, 2))
    q[inside], k[inside], v[inside], out = 0.0, 1.0, 1.0, out.to(BF16)
    fa3.forward(*(tensor.to(dtype)[inside] for tensor in (q, k, v)), out=out[inside])
    assert (out[inside] == 1).all()
    assert int((~out.isnan()).sum()) == keys * 128


@pytest.mark.parametrize("keys", [1, 500])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_scores(device, keys, sign):
    x = full(133120, keys, device, dim=64)
    assert torch.equal(fa3.forward(x, sign * x, x), x)


def test_one_huge_score_among_ordinary_ones(device):
    q, k, v = make_inputs(device, queries=100, keys=900)
    q[..., 0], k[..., 0], k[:, 450, :, 0], k[:, 800:, :, 0] = 1e4, 0, 1e4, -1e4
    assert torch.equal(fa3.forward(q, k, v), v[:, 450:451].expand_as(q))
    k[:, 450, :, 0] = 0
    check(q, k, v)


def test_scale_zero_averages_the_visible_keys(device):
    q, k, _ = make_inputs(device, queries=130, heads=1)
    v = torch.arange(130.0, device=device).view(1, 130, 1, 1).expand_as(k).to(BF16)
    out, _ = check(q, k, v, causal=True, softmax_scale=0.0)
    assert torch.equal(out, v / 2)


@all_dtypes
@pytest.mark.parametrize("scale", [-0.1, 1e-30, 0.5])
def test_odd_scales(device, dtype, scale):
    check(*make_inputs(device, dtype, queries=130, keys=600), causal=True, softmax_scale=scale)


@both_widths
@pytest.mark.parametrize("name", "qkv")
def test_nan_reaches_its_own_head_and_no_other(device, dtype, name):
    inputs = dict(zip("qkv", make_inputs(device, torch.float32, queries=300, heads=150, dim=64), strict=True))
    inputs[name][0, 7, 0, 0] = math.nan
    out = fa3.forward(*(tensor.to(dtype) for tensor in inputs.values()))
    assert out[0, 7, 0, 0].isnan() and out[:, :, 1:].isfinite().all()


MISALIGNED = {
    "storage offset 1": lambda x: torch.cat((x.flatten()[:1], x.flatten()))[1:].view(x.shape),
    "row stride 65": lambda x: torch.cat((x, x[..., :1]), dim=3)[..., :64],
    "last dimension strided": lambda x: x.mT.contiguous().mT,
    "expanded over heads": lambda x: x[:, :, :1].expand(x.shape),
    "expanded over the batch": lambda x: x[:1].expand(x.shape),
    "expanded over tokens": lambda x: x[:, :1].expand(x.shape),
}


@both_widths
@pytest.mark.parametrize("layout", MISALIGNED)
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_awkward_layouts(device, dtype, layout, which):
    inputs = make_inputs(device, dtype, batch=2, heads=4, dim=64)
    inputs[which] = MISALIGNED[layout](inputs[which])
    check(*inputs)


@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_out_may_be_an_input(device, which):
    inputs = make_inputs(device, queries=700, heads=40, dim=64)
    want = fa3.forward(*inputs)
    assert fa3.forward(*inputs, out=inputs[which]) is inputs[which]
    assert torch.equal(inputs[which], want)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "fp8"), [(BF16, False), (FP8, False), (BF16, True)])
def test_tensors_past_two_to_the_31_elements(dtype, fp8):
    x = torch.empty(2**14 + 8, 128, 8, 128, dtype=dtype, device="cuda")
    x[:] = make_inputs("cuda", dtype, queries=128, heads=8)[0]
    x[-2:] = make_inputs("cuda", dtype, batch=2, queries=128, heads=8)[0]
    out, lse = fa3.forward(x, x, x, softmax_scale=0.02, fp8=fp8, return_lse=True)
    for part in (slice(2), slice(-2, None)):
        alone, alone_lse = check(
            x[part], x[part], x[part], softmax_scale=0.02, fp8=fp8, tolerance=0.06 if fp8 else None
        )
        assert torch.equal(out[part], alone) and torch.equal(lse[part], alone_lse)
    del x, out, lse
    torch.cuda.empty_cache()
