"""return_max_logit."""

import math

import pytest
import torch

import fa3
from combinations import random_call
from support import BF16, FEATURES, FP8, all_head_dims, all_paths, error, make_inputs, make_ragged, opcheck, scores_of


def wanted(q, k, _v, *offsets, **options):
    features = {name: value for name, value in options.items() if name in FEATURES}
    if not offsets:
        return scores_of(q, k, **features).amax((0, 2, 3))
    found = [q.new_full(q.shape[1:2], -math.inf, dtype=torch.float64)]
    for index in range(len(offsets[0]) - 1):
        rows, keys = (x[None, at[index] : at[index + 1]] for x, at in zip((q, k), offsets, strict=True))
        planes = {name: options[name] for name in ("mask", "bias") if name in options}
        features |= {name: x[index % len(x), :, : rows.shape[1], : keys.shape[1]] for name, x in planes.items()}
        if rows.numel() and keys.numel():
            found.append(scores_of(rows, keys, first_batch=index, **features).amax((0, 2, 3)))
    return torch.stack(found).amax(0)


def check_max_logit(*arguments, **options):
    attend = fa3.forward if len(arguments) == 3 else fa3.forward_varlen
    out, lse, max_logit = attend(*arguments, **options, return_lse=True, return_max_logit=True)
    plain, plain_lse = attend(*arguments, **options, return_lse=True)
    is_fp8 = arguments[0].dtype == FP8
    # FP8 scores are summed in 14 bits, and fp8=True rounds Q and K. The GPU's tanh is 2^-11 off.
    slack = 0.05 if options.get("fp8") and not is_fp8 else 1e-3 if is_fp8 or options.get("softcap") else 1e-5
    torch.testing.assert_close(max_logit.double(), wanted(*arguments, **options), atol=4 * slack, rtol=slack)
    assert max_logit.dtype == torch.float32 and torch.allclose(lse, plain_lse, atol=0.1)
    assert error(out, plain.double()) < (0.04 if is_fp8 or options.get("fp8") else 0.005)


@all_paths
@all_head_dims
@pytest.mark.parametrize("data", ["noise", "biased"])
def test_matches_float64(device, dtype, fp8, dim, data):
    inputs = make_inputs(device, dtype, batch=2, queries=333, keys=1500, heads=4, kv_heads=2, dim=dim, data=data)
    check_max_logit(*inputs, causal=True, fp8=fp8)


@pytest.mark.parametrize("scale", [0.1, -0.1, 0.0, 500.0])
@pytest.mark.parametrize("options", [{}, {"window_size": (300, 0)}], ids=str)
def test_scores_that_are_all_negative_or_huge(device, scale, options):
    q, k, v = make_inputs(device, queries=70, keys=1100, data="biased")
    check_max_logit(q.abs(), -k.abs(), v, softmax_scale=scale, **options)


def test_hidden_scores_and_sinks_do_not_count(device):
    q, k, v = make_inputs(device, queries=300, keys=700)
    k[:, 290], mask = (
        9 * q[:, 5],
        (torch.arange(700, device=device) != 290) & torch.tensor([True, False]).to(device)[:, None, None],
    )
    check_max_logit(q, k, v, mask=mask, sinks=torch.full((2,), 99.0, device=device))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 1, 9000), (1, 40, 9000), (80, 9, 17)])
def test_shapes_that_split_or_have_kernels_of_their_own(device, batch, queries, keys):
    check_max_logit(*make_inputs(device, batch=batch, queries=queries, keys=keys))


@pytest.mark.parametrize("seed", range(300, 312))
def test_with_random_features(device, seed):
    arguments, options = random_call(seed, device)
    check_max_logit(*arguments, **options)


def test_tokens_of_no_sequence_do_not_count(device):
    q, k, v, *_ = make_ragged(device, BF16, [300])
    q[:7], q[200:] = 100, 100
    offsets = torch.tensor([7, 7, 200], dtype=torch.int32, device=device)
    torch.full((2, 300), 1e9, device=device)  # the rows' maxima get this memory
    check_max_logit(q, k, v, offsets, offsets)


@pytest.mark.parametrize("sizes", [{"queries": 0, "keys": 5}, {"keys": 0}, {"batch": 0}], ids=str)
def test_no_score_gives_minus_infinity(device, sizes):
    assert fa3.forward(*make_inputs(device, **sizes), return_max_logit=True)[1].tolist() == [-math.inf] * 2


def step(q, k, v):
    return fa3.forward(q, k, v, causal=True, deterministic=True, return_max_logit=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_those_without_it(device, compiled):
    inputs = [x.requires_grad_() for x in make_inputs(device)]
    out, max_logit = (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)(*inputs)
    plain = fa3.forward(*inputs, causal=True, deterministic=True)
    assert not max_logit.requires_grad and torch.allclose(max_logit.double(), wanted(*inputs, causal=True))
    for got, want in zip(*(torch.autograd.grad(each, inputs, inputs[0]) for each in (out, plain)), strict=True):
        assert error(got, want.double()) < 0.005


def test_out_vmap_and_the_operators_checks(device):
    inputs = make_inputs(device, batch=2, queries=20)
    out = torch.empty_like(inputs[0])
    assert fa3.forward(*inputs, out=out, return_max_logit=True)[0] is out
    assert torch.equal(torch.vmap(step)(*(x[:, None] for x in inputs))[1].amax(0), step(*inputs)[1])
    opcheck(lambda: step(*inputs))


def test_it_must_be_a_flag():
    with pytest.raises(TypeError, match="return_max_logit must be True or False"):
        fa3.forward(*make_inputs("cpu", queries=2), return_max_logit=1)
