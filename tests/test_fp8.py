"""FP8 inputs: descales, the transposed V, long contexts and the fast softmax."""

import math

import pytest
import torch

import fa3
from support import BF16, FP8, all_head_dims, both_masks, check, error, full, make_inputs, reference


@pytest.fixture(autouse=True, params=["kernel", "pass"])
def transposer(request, monkeypatch, whole_tiles):
    """What transposes V. The pass is for many queries, and comes with larger blocks of keys."""
    if request.param == "pass":
        monkeypatch.setattr("fa3._attention.choice._few_rows_see_a_key", lambda _: False)


both_softmaxes = pytest.mark.parametrize("fast", [False, True], ids=["default", "fast"])


@pytest.mark.gpu
@all_head_dims
@both_softmaxes
def test_a_long_constant_sum_is_not_truncated(dim, fast):
    k = make_inputs("cuda", FP8, queries=262144, heads=1, dim=dim)[0]
    out = fa3.forward(full(0, 4, "cuda", FP8, dim), k, full(1.875, 262144, "cuda", FP8, dim), fast_softmax=fast)
    assert (out.float() / 1.875 - 1).abs().max() < 0.025


@pytest.mark.gpu
@all_head_dims
@both_softmaxes
@pytest.mark.parametrize("keys", [1500, 1728, 1792, 1920, 2048, 3400, 8192, 131072, 262144])
def test_biased_values_stay_right_at_any_length(dim, fast, keys):
    q, k, v = make_inputs("cuda", torch.float32, queries=130, keys=keys, heads=1, dim=dim)
    check(q.to(FP8), k.to(FP8), (v + 1).to(FP8), fast_softmax=fast, tolerance=0.025)


@all_head_dims
@both_softmaxes
@pytest.mark.parametrize("heavy", [slice(2), slice(-2, None)], ids=["first", "last"])
def test_many_small_weights_still_count(device, dim, fast, heavy):
    q, k, v = (full(value, length, device, torch.float32, dim) for value, length in ((1, 1), (0, 4098), (1, 4098)))
    k[:, heavy, :, 0], v[:, heavy] = 8, 0
    out = fa3.forward(q.to(FP8), k.to(FP8), v.to(FP8), softmax_scale=1.0, fast_softmax=fast)
    assert (out.float() / (4096 / (4096 + 2 * math.exp(8))) - 1).abs().max() < 0.06


@pytest.mark.gpu
@all_head_dims
@both_softmaxes
@pytest.mark.parametrize("level", [-30, 0])
def test_a_long_faint_tail_after_a_peak_still_counts(dim, fast, level):
    """The last key, which is visited first, weighs as much as the 160,000 before it: each is below e4m3's range."""
    keys = 160_000
    q, k, v = (full(value, length, "cuda", torch.float32, dim) for value, length in ((1, 1), (0, keys), (1, keys)))
    k[..., 1], k[:, -1, :, 0], v[:, -1] = level, 12, 0
    check(q.to(FP8), k.to(FP8), v.to(FP8), softmax_scale=1.0, fast_softmax=fast)


@all_head_dims
@both_softmaxes
def test_scores_that_fall_for_a_long_way(device, dim, fast):
    q, k, v = make_inputs(device, torch.float32, queries=20, keys=30000, heads=1, dim=dim)
    q[..., 0], k[..., 0] = 2 * round(dim**0.5), torch.linspace(-440, 0, 30000, device=device)[:, None]
    check(q.to(FP8), k.to(FP8), v.to(FP8), fast_softmax=fast, tolerance=0.04 if fast else None)


def test_a_tiny_scale_is_as_good_as_zero(device):
    check(*make_inputs(device, FP8), causal=True, softmax_scale=1e-36)


DESCALE_FORMS = {
    "float": lambda value, device: value,
    "scalar on the host": lambda value, device: torch.tensor(value),
    "scalar": lambda value, device: torch.tensor(value, device=device),
    "one element": lambda value, device: torch.tensor([value], device=device),
    "expanded": lambda value, device: torch.tensor(value, device=device).expand(2, 3),
}


@both_softmaxes
@pytest.mark.parametrize("form", DESCALE_FORMS)
@pytest.mark.parametrize("transposed", [False, True])
def test_descales_apply_on_every_path(device, fast, form, transposed):
    ones = torch.ones(2, 1, 3, 128, device=device).to(FP8)
    k_descale, v_descale = (DESCALE_FORMS[form](value, device) for value in (0.25, 0.5))
    options = {"k_descale": k_descale, "v_descale": v_descale, "softmax_scale": 1.0, "fast_softmax": fast}
    out, lse = fa3.forward(ones, ones, fa3.transpose_v(ones) if transposed else ones, return_lse=True, **options)
    assert out.dtype == BF16 and (out == 0.5).all()
    torch.testing.assert_close(lse, torch.full_like(lse, 32.0))


@all_head_dims
def test_descales_for_each_head_with_any_strides_and_sign(device, dim):
    inputs = make_inputs(device, FP8, batch=3, heads=4, kv_heads=2, dim=dim)
    descales = (torch.rand(3, 2, 6, device=device) + 0.5).permute(0, 2, 1)[:, ::2]
    descales[0, 0, 0], descales[1, 1, 1] = -1.0, 0.0
    options = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    scaled = [
        tensor.double() * descale.repeat_interleave(tensor.shape[2] // 2, dim=1)[:, None, :, None]
        for tensor, descale in zip(inputs, descales, strict=True)
    ]
    assert error(fa3.forward(*inputs, causal=True, **options), reference(*scaled, causal=True)[0]) < 0.03


@all_head_dims
@pytest.mark.parametrize("keys", [1, 16, 17, 129, 1025])
def test_transposed_layout(device, dim, keys):
    v = torch.randint(256, (2, keys, 3, dim), dtype=torch.uint8, device=device)
    transposed = fa3.transpose_v(v.view(FP8))
    assert (transposed.shape, transposed.dtype, transposed.device) == (v.shape, FP8, v.device)
    stored = transposed._data.view(torch.uint8)
    order = [
        run + key
        for run in range(0, stored.shape[3], 16)
        for pair in (0, 2, 4, 6)
        for key in (pair, pair + 1, pair + 8, pair + 9)
    ]
    padded = torch.nn.functional.pad(v.permute(0, 2, 3, 1), (0, stored.shape[3] - keys))
    assert torch.equal(stored, padded[..., order])


@all_head_dims
def test_a_transposed_v_gives_the_same_bits(device, dim):
    q, k, v = make_inputs(device, FP8, keys=1100, dim=dim)
    assert torch.equal(fa3.forward(q, k, fa3.transpose_v(v)), fa3.forward(q, k, v))


@all_head_dims
@both_masks
@pytest.mark.parametrize("data", ["noise", "biased", "spiky"])
@pytest.mark.parametrize("keys", [900, 2100])
def test_fast_softmax_error(device, dim, causal, data, keys):
    inputs = make_inputs(device, FP8, queries=600, keys=keys, dim=dim, data=data)
    check(*inputs, causal=causal, fast_softmax=True, tolerance=0.04)
