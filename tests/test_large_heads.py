"""Head dims over 256, in dense and ragged batches."""

import math

import pytest
import torch

import fa3
from gradients import check_gradients
from support import (
    BF16,
    FP8,
    FP16,
    TOLERANCE,
    both_masks,
    check,
    error,
    full,
    make_inputs,
    make_ragged,
    poisoned_like,
    reference,
    run_under_memcheck,
    scores_of,
)
from test_dropout import SEED, dropping
from test_hard_inputs import MISALIGNED


@pytest.mark.parametrize("dims", [(512, 512), (576, 512), (320, 256), (64, 512), (260, 30)], ids=str)
@both_masks
def test_head_dims(device, dims, causal):
    check(*make_inputs(device, batch=2, queries=250, keys=333, dim=dims[0], value_dim=dims[1]), causal=causal)


@pytest.mark.parametrize("data", ["biased", "spiky"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP8])
def test_dtypes_and_data(device, dtype, data):
    check(*make_inputs(device, dtype, queries=128, keys=700, dim=512, data=data), softmax_scale=0.02)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "kv_heads"),
    [
        (1, 1, 9000, 8, 1),
        (3, 5, 2, 7, 1),
        (2, 3, 130, 129, 1),
        (1, 1100, 300, 20, 4),
        (70, 64, 64, 5, 5),
        (1, 192, 3000, 1, 1),
    ],
)
@both_masks
def test_shapes(device, batch, queries, keys, heads, kv_heads, causal):
    check(
        *make_inputs(device, batch=batch, queries=queries, keys=keys, heads=heads, kv_heads=kv_heads, dim=512),
        causal=causal,
    )


@both_masks
def test_ragged(device, causal):
    arguments = make_ragged(device, BF16, [200, 0, 1, 65, 30], [200, 9, 1400, 64, 0], heads=6, kv_heads=2, dim=512)
    check(*arguments, causal=causal)
    check_gradients(*arguments, causal=causal, through_lse=True)


def options_of(name, device):
    table = torch.randn(4, 300, device=device)
    mask = (torch.rand(2, 1, 200, 300) < 0.8) & (torch.arange(300) // 64 != torch.arange(200)[:, None] // 64)
    return {
        "window": {"window_size": (70, 10), "sinks": table[:, 0].clone(), "softmax_scale": -0.03},
        "cap and hook": {"softcap": 2.0, "score_mod": lambda s, b, h, q, k: s * (1 + b) + table[h, k]},
        "mask": {"mask": mask.to(device), "causal": True},
        "bias": {"bias": torch.randn(200, 300, device=device).to(BF16)},
    }[name]


@pytest.mark.parametrize("name", ["window", "cap and hook", "mask", "bias"])
def test_options(device, name):
    inputs = make_inputs(device, batch=2, queries=200, keys=300, heads=4, kv_heads=2, dim=512)
    check(*inputs, **options_of(name, device))
    check_gradients(*inputs, **options_of(name, device))


def test_dropout(device, monkeypatch):
    monkeypatch.setattr(torch, "randint", lambda _, size, **options: torch.full(size, SEED, **options))
    inputs = make_inputs(device, queries=100, keys=200, dim=384)
    check(*inputs, **dropping(inputs))
    check_gradients(*inputs, **dropping(inputs))


def test_max_logit(device):
    q, k, v = make_inputs(device, dim=512, data="spiky")
    found = fa3.forward(q, k, v, return_max_logit=True)[1]
    torch.testing.assert_close(found.double(), scores_of(q, k).amax((0, 2, 3)), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dims", [(512, 512), (320, 256), (72, 500)], ids=str)
@pytest.mark.parametrize(("queries", "keys", "causal"), [(250, 333, False), (333, 130, True)])
def test_gradients(device, dims, queries, keys, causal):
    sizes = {"batch": 2, "queries": queries, "keys": keys, "heads": 6, "kv_heads": 2}
    check_gradients(*make_inputs(device, dim=dims[0], value_dim=dims[1], **sizes), causal=causal)


def test_precise_gradients_under_shared_offsets(device):
    q, k, v = make_inputs(device, queries=200, dim=512)
    check_gradients(q / 4, k + 8, v + 2, causal=True, precise_gradients=True, through_lse=True)


def test_fp8_is_asked_for_in_vain(device):
    inputs = make_inputs(device, queries=128, dim=512)
    assert torch.equal(fa3.forward(*inputs, fp8=True), fa3.forward(*inputs))


def test_fp8_inputs_keep_their_descales(device):
    ones = full(1, 1, device, FP8, 512)
    out, lse = fa3.forward(
        ones,
        ones,
        ones,
        softmax_scale=1.0,
        k_descale=0.25,
        v_descale=torch.full((1, 1), 0.5, device=device),
        return_lse=True,
    )
    assert (out == 0.5).all() and float(lse) == pytest.approx(128)


def test_v_may_be_the_first_channels_of_k(device):
    q, k, _ = make_inputs(device, queries=256, keys=300, dim=576)
    assert torch.equal(check(q, k, k[..., :512])[0], fa3.forward(q, k, k[..., :512].clone()))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (1, 65537)])
def test_more_work_than_a_grid_dimension_holds(batch, heads):
    q, k, v = make_inputs("cuda", batch=batch, queries=1, heads=heads, dim=512)
    assert torch.equal(fa3.forward(q, k, v, out=poisoned_like(q)), v)


@pytest.mark.gpu
def test_tensors_past_two_to_the_31_elements():
    x = torch.empty(2**15 + 8, 128, 1, 512, dtype=BF16, device="cuda")
    x[:], x[-1:] = (make_inputs("cuda", queries=128, heads=1, dim=512)[0] for _ in range(2))
    out = fa3.forward(x, x, x, softmax_scale=0.005)[-2:]
    assert error(out, reference(x[-2:], x[-2:], x[-2:], softmax_scale=0.005)[0]) < TOLERANCE[BF16]


@pytest.mark.parametrize("sizes", [{"keys": 0}, {"queries": 0, "keys": 5}, {"batch": 0}])
def test_empty_tensors(device, sizes):
    q, k, v = (x.requires_grad_() for x in make_inputs(device, dim=512, **sizes))
    out, lse = fa3.forward(q, k, v, return_lse=True)
    assert (
        not out.any()
        and (lse == -math.inf).all()
        and not any(x.any() for x in torch.autograd.grad(out.sum(), (q, k, v)))
    )


@pytest.mark.parametrize("keys", [1, 33, 129])
def test_garbage_beside_the_data(device, keys):
    q, k, v, out = (torch.full((2, 200, 3, 512), math.nan, dtype=BF16, device=device) for _ in range(4))
    inside = (slice(1), slice(keys), slice(1, 2), slice(456))
    q[inside], k[inside], v[inside] = 0.0, 1.0, 1.0
    fa3.forward(q[inside], k[inside], v[inside], out=out[inside])
    assert (out[inside] == 1).all() and int((~out.isnan()).sum()) == keys * 456


def test_extreme_scores_and_scale_zero(device):
    x = full(133120, 128, device, dim=512)
    assert torch.equal(fa3.forward(x, -x, x), x)
    q, k, _ = make_inputs(device, queries=128, heads=1, dim=512)
    v = torch.arange(128.0, device=device).view(1, 128, 1, 1).expand_as(k).to(BF16)
    assert torch.equal(check(q, k, v, causal=True, softmax_scale=0.0)[0], v / 2)


@pytest.mark.parametrize(("first", "last"), [(150, -150), (-30, -300), (-300, -30), (0, 0)])
def test_scores_that_drift_along_the_keys(device, first, last):
    """The maximum must follow them whether they are negative or not. Many heads keep the tiles whole."""
    q, k, v = make_inputs(device, queries=64, keys=700, heads=140, dim=512)
    q[..., 0], k[..., 0] = 512**0.5, torch.linspace(first, last, 700, device=device)[:, None]
    check(q, k, v)


@pytest.mark.parametrize("layout", [name for name in MISALIGNED if name != "row stride 65"])
def test_awkward_layouts(device, layout):
    check(*map(MISALIGNED[layout], make_inputs(device, batch=2, queries=128, dim=512)))


def test_sdpa_is_served():
    from fa3.integrations._aten import _sdpa_call

    q = torch.zeros(1, 1, 8, 512, dtype=BF16, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fa3.integrations._aten.is_hopper", lambda _: True)
        assert _sdpa_call(q, q, q) is not None and _sdpa_call(*[q[..., :256]] * 3) is None


@pytest.mark.parametrize(
    ("dims", "learned", "message"),
    [
        ((576, 512), "q", "q has head dim 576, but gradients need"),
        ((512, 512), "bias", "bias or a tensor in score_mod"),
    ],
)
def test_gradients_that_are_lacking_are_refused_at_once(dims, learned, message):
    tensors = dict(
        zip("qkv", make_inputs("cpu", queries=8, dim=dims[0], value_dim=dims[1]), strict=True), bias=torch.zeros(8)
    )
    tensors[learned].requires_grad_()
    with pytest.raises(NotImplementedError, match=message):
        fa3.forward(**tensors)


@pytest.mark.gpu
@pytest.mark.slow
def test_memcheck_is_clean():
    run_under_memcheck("large_heads.py")
