"""Gradients."""

import math

import pytest
import torch

import fa3
from combinations import random_call
from fa3._attention.gradients import BACKWARD
from fa3._attention.kernels import backward
from fa3._attention.kernels.backward_schedule import Stretch
from fa3._hooks import slope, steps
from gradients import SEEDS, call_of, check_gradients, gradients_of, run_backward, run_bad_offsets
from support import (
    BF16,
    FP8,
    FP16,
    ROOT,
    all_head_dims,
    both_masks,
    error,
    make_inputs,
    make_ragged,
    reference,
    run_python,
    run_under_memcheck,
)
from test_hard_inputs import MISALIGNED
from test_score_mod import HOOKS, alibi

both_orders = pytest.mark.parametrize("deterministic", [False, True], ids=["free", "deterministic"])


def causal_reference(q, k, v, sinks):
    return reference(q, k, v, True)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@all_head_dims
@both_masks
@pytest.mark.parametrize("data", ["noise", "biased", "spiky"])
def test_matches_float64(device, dtype, dim, causal, data):
    check_gradients(*make_inputs(device, dtype, batch=2, queries=333, dim=dim, data=data), causal=causal)


@all_head_dims
@both_orders
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 700), (700, 40), (128, 128), (129, 513), (400, 65)])
def test_lengths(device, dim, deterministic, queries, keys):
    inputs = make_inputs(device, queries=queries, keys=keys, dim=dim)
    check_gradients(*inputs, causal=True, deterministic=deterministic, through_lse=True)


@pytest.mark.gpu
@all_head_dims
@both_orders
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (7, 100), (128, 128)])
def test_short_lengths_in_the_kernel_for_long_ones(whole_tiles, dim, deterministic, queries, keys):
    inputs = make_inputs("cuda", queries=queries, keys=keys, dim=dim)
    check_gradients(*inputs, causal=True, deterministic=deterministic, through_lse=True)


@all_head_dims
@both_orders
def test_two_keys(request, device, dim, deterministic):
    """One row then has all of dQ and dK, and its delta comes from the rounded output. See docs/training.md."""
    if (device, dim) == ("cuda", 128):
        request.applymarker(pytest.mark.xfail(reason="needs precise_gradients", raises=AssertionError, strict=True))
    inputs = make_inputs(device, queries=700, keys=2, dim=dim)
    check_gradients(*inputs, causal=True, deterministic=deterministic, through_lse=True)


def test_precise_gradients_of_two_keys_meet_the_usual_bound_at_every_seed(device):
    for seed in range(60):
        torch.manual_seed(seed)
        inputs = make_inputs(device, queries=700, keys=2)
        check_gradients(*inputs, causal=True, through_lse=True, precise_gradients=True)


@all_head_dims
def test_precise_gradients_of_keys_and_values_with_shared_offsets(device, dim):
    q, k, v = make_inputs(device, queries=384, dim=dim)
    check_gradients(q, k + 8, v + 2, causal=True, precise_gradients=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_precise_gradients_with_random_features(device, seed):
    arguments, options = random_call(seed, device)
    check_gradients(*arguments, **options | {"fp8": False}, precise_gradients=True, through_lse=seed % 2 == 0)


@all_head_dims
@pytest.mark.parametrize("hiding", [-1e10, -1e20, -1e30])
def test_pads_under_a_large_finite_mask(device, dim, hiding):
    inputs, pads = make_inputs(device, queries=300, dim=dim), 140
    dout = torch.randn_like(inputs[0])

    def additive(score, batch, head, query, key):
        return score + torch.where((key < pads) | (key > query), hiding, 0.0)

    attend = call_of((), {"score_mod": additive})
    assert all(each.isfinite().all() for each in gradients_of(attend, inputs, None, dout, None))
    dout[:, :pads] = 0
    unpadded = [x[:, pads:] for x in inputs]
    exact = gradients_of(causal_reference, unpadded, None, dout[:, pads:], None, torch.float64)
    for got, want in zip(gradients_of(attend, inputs, None, dout, None), exact, strict=True):
        assert (got[:, :pads] == 0).all() and error(got[:, pads:], want) < 0.005


@all_head_dims
def test_gradients_are_finite_under_huge_scores(device, dim):
    q, k, v = make_inputs(device, dim=dim)
    found = gradients_of(call_of((), {}), [q * 1e5, k * 1e5, v], None, torch.ones_like(q), None)
    assert all(each.isfinite().all() for each in found)


@all_head_dims
@pytest.mark.parametrize("deviation", [8, 40])
def test_weights_sum_to_one_after_an_fp8_forward(device, dim, deviation):
    """Channel c of dO is 1 in row c alone, so that channel of dV holds the row's weights."""
    q, k, v = make_inputs(device, queries=512, dim=dim)
    dout = torch.eye(512, dim).flip(0)[None, :, None].expand_as(q).to(q)
    attend = call_of((), {"causal": True, "fp8": True})
    dv = gradients_of(attend, [q * deviation, k * deviation, v], None, dout, None)[2]
    assert (dv.float().sum(1) - 1).abs().max() < 0.02


def test_scratch_memory_follows_the_tokens_of_many_short_sequences(stand_in):
    q = torch.empty(80_000, 4, 128, dtype=BF16, requires_grad=True)
    offsets = torch.arange(0, 80_001, 4, dtype=torch.int32)
    torch.autograd.grad(fa3.forward_varlen(q, q, q, offsets, offsets), q, q)
    (planned,) = BACKWARD._plans.values()
    assert max(math.prod(each.shape) * each.dtype.itemsize for each in planned.plan.buffers) < 1.3 * 4 * q.numel()


@pytest.fixture
def divide(monkeypatch):
    """Sets the parts of the first streams' tiles, which stay whole in a fixed order, and of the last one's."""

    def set_parts(body, tail):
        def fixed(problem, *_):
            streams, parts = problem.inputs.batch * problem.inputs.kv_heads, 1 if problem.deterministic else body
            return Stretch(streams - 1, parts, 2), Stretch(1, tail, 3)

        monkeypatch.setattr(backward, "divide_work", fixed)
        BACKWARD.forget_plans()

    yield set_parts
    BACKWARD.forget_plans()


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256)], ids=str)
@both_orders
@pytest.mark.parametrize("parts", [(1, 1), (1, 5), (2, 32)], ids=str)
def test_divided_tiles(divide, dims, deterministic, parts):
    divide(*parts)
    sizes, order = {"heads": 6, "kv_heads": 2, "dim": dims[0], "value_dim": dims[1]}, {"deterministic": deterministic}
    dense = make_inputs("cuda", batch=2, queries=700, keys=900, **sizes)
    check_gradients(*dense, causal=True, **order)
    check_gradients(*dense, window_size=(150, 20), **order)
    check_gradients(*make_ragged("cuda", BF16, [300, 0, 1, 500], [300, 140, 200, 0], **sizes), **order)
    mask = (torch.rand(6, 11, 8) < 0.3).repeat_interleave(64, 1).repeat_interleave(128, 2)[:, :700, :900]
    check_gradients(*dense, mask=mask.cuda(), **order)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize(("queries", "keys"), [(1500, 1500), (700, 1900), (1900, 700), (130, 130)])
def test_mirrored_streams(monkeypatch, dim, queries, keys):
    monkeypatch.setattr("fa3._attention.kernels.backward_schedule._FEWEST_MIRRORED_WAVES", 0)
    inputs = make_inputs("cuda", batch=3, queries=queries, keys=keys, heads=24, dim=dim)
    options = {"causal": True, "deterministic": True}
    check_gradients(*inputs, **options)
    first = run_backward(inputs, options)
    assert all(all(map(torch.equal, first, run_backward(inputs, options))) for _ in range(5))


@pytest.mark.parametrize("seed", SEEDS[:12])
@pytest.mark.gpu
def test_divided_tiles_with_random_features(divide, seed):
    divide(1 + seed % 2, 3)
    arguments, options = random_call(seed, "cuda")
    check_gradients(*arguments, **options | {"fp8": False, "deterministic": seed % 3 == 0})


@pytest.mark.gpu
@all_head_dims
def test_a_deterministic_pass_does_not_touch_what_a_mask_hides(dim):
    """One tile in 40 is visible, so a tile has to look far back for the one that it follows."""
    q, k, v = make_inputs("cuda", queries=300, keys=128 * 81, dim=dim)
    visible = torch.arange(k.shape[1], device="cuda") // 128 % 40 == 0
    v[:, ~visible] = math.nan
    dq, dk, dv = run_backward([q, k, v], {"mask": visible, "deterministic": True})
    alone = run_backward([q.detach(), k.detach()[:, visible], v.detach()[:, visible]], {})
    assert all(
        error(got, want.double()) < 0.005 for got, want in zip((dq, dk[:, visible], dv[:, visible]), alone, strict=True)
    )
    assert (dk[:, ~visible] == 0).all() and (dv[:, ~visible] == 0).all()


@pytest.mark.gpu
@all_head_dims
@both_orders
@pytest.mark.parametrize(("batch", "queries", "keys"), [(150, 30, 200), (3, 1500, 1500)])
def test_many_tiles_for_each_worker(dim, deterministic, batch, queries, keys):
    inputs = make_inputs("cuda", batch=batch, queries=queries, keys=keys, heads=9, dim=dim)
    check_gradients(*inputs, causal=True, deterministic=deterministic)


@pytest.mark.parametrize(
    "dims",
    [
        (3, 5),
        (32, 32),
        (48, 48),
        (72, 72),
        (96, 96),
        (112, 40),
        (64, 128),
        (192, 128),
        (136, 136),
        (160, 200),
        (24, 256),
        (256, 8),
    ],
    ids=str,
)
@pytest.mark.parametrize("softcap", [0, 3])
def test_head_dims(device, dims, softcap):
    check_gradients(*make_inputs(device, dim=dims[0], value_dim=dims[1]), causal=True, softcap=softcap)


@both_orders
@pytest.mark.parametrize("group", [2, 5, 71])
def test_grouped_heads(device, deterministic, group):
    check_gradients(*make_inputs(device, heads=2 * group, kv_heads=2), causal=True, deterministic=deterministic)


@all_head_dims
@both_orders
def test_ragged_with_empty_sequences(device, dim, deterministic):
    inputs = make_ragged(device, BF16, [300, 0, 1, 77, 64, 5], [300, 140, 200, 0, 129, 2], heads=4, kv_heads=2, dim=dim)
    check_gradients(*inputs, causal=True, deterministic=deterministic, through_lse=True)


def test_tokens_of_no_sequence_may_hold_nan_and_get_no_gradient(device):
    q, k, v, *_ = make_ragged(device, BF16, [300])
    for x in (q, k, v):
        x[:7], x[250:] = math.nan, math.nan
    offsets = torch.tensor([7, 100, 250], dtype=torch.int32, device=device)
    sinks = torch.zeros(2, device=device)
    for gradient in check_gradients(q, k, v, offsets, offsets, sinks=sinks, through_lse=True)[:3]:
        assert (gradient[:7] == 0).all() and (gradient[250:] == 0).all()


@both_orders
@pytest.mark.parametrize("window", [(0, 0), (100, 0), (63, 200), (-1, 30), (300, -1)], ids=str)
def test_windows(device, deterministic, window):
    inputs = make_inputs(device, queries=500, keys=900)
    check_gradients(*inputs, window_size=window, deterministic=deterministic, through_lse=True)


@all_head_dims
@both_orders
def test_masks_with_empty_blocks_rows_and_columns(device, dim, deterministic):
    mask = (torch.rand(2, 1, 20, 6) < 0.4).repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :2500, :700]
    mask[..., 256:384], mask[:, :, 5] = False, False
    mask[:, :, 1000:1100] &= torch.rand(100, 700) < 0.5
    inputs = make_inputs(device, batch=2, queries=2500, keys=700, heads=2, kv_heads=1, dim=dim)
    check_gradients(*inputs, mask=mask.to(device), packed=True, deterministic=deterministic)


@all_head_dims
def test_soft_cap_and_sinks(device, dim):
    sinks = torch.randn(8, device=device) + 4
    check_gradients(*make_inputs(device, heads=8, dim=dim), causal=True, softcap=2.0, sinks=sinks, through_lse=True)


@pytest.mark.parametrize("scale", [-0.1, 0.0, 0.5])
def test_odd_scales(device, scale):
    check_gradients(*make_inputs(device), causal=True, softmax_scale=scale)


def more_slopes(s, b, h, q, k):
    return torch.sin(s) + s.cos() / (2 + s * s) + (s + 100.0) % 1000.0 + s.floor() * 0 + torch.maximum(s, s * 0.5) - 100


def test_every_operation_that_takes_a_score_has_a_slope():
    numeric = {name for name, each in steps.OPERATIONS.items() if each.rule in (steps.Rule.FLOATS, steps.Rule.NUMBERS)}
    assert numeric == {*slope._SLOPES, *slope._PARTIAL_SLOPES, *slope._CHOICES, *slope.FLAT}


@pytest.mark.parametrize("hook", [*HOOKS, more_slopes])
def test_hooks(device, hook):
    check_gradients(*make_inputs(device, FP16, dim=64), score_mod=hook, tolerance=0.002)


@pytest.mark.parametrize("hook", [*HOOKS, more_slopes])
def test_a_hook_is_the_same_with_and_without_gradients(hook):
    q, k, v = make_inputs("cpu", FP16, dim=64)
    without = fa3.forward(q, k, v, score_mod=hook)
    assert error(fa3.forward(q.requires_grad_(), k, v, score_mod=hook).detach(), without.double()) < 1e-4


def test_a_hook_that_reads_a_tensor(device):
    check_gradients(*make_inputs(device, heads=4), causal=True, softcap=5.0, score_mod=alibi(4, device))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_features(device, seed):
    arguments, options = random_call(seed, device)
    check_gradients(*arguments, **options | {"fp8": False, "deterministic": seed % 4 == 0}, through_lse=seed % 2 == 1)


@pytest.mark.parametrize("data", ["noise", "biased", "spiky"])
def test_an_fp8_forward_has_the_gradients_of_16_bits(device, data):
    check_gradients(*make_inputs(device, queries=1000, data=data), causal=True, fp8=True)


@pytest.mark.parametrize("layout", MISALIGNED)
def test_awkward_layouts(device, layout):
    inputs = [MISALIGNED[layout](x) for x in make_inputs(device, batch=2, dim=64) * 2]
    results = []
    for *leaves, dout in (inputs[:4], [x.contiguous() for x in inputs[:4]]):
        leaves = [x.detach().requires_grad_() for x in leaves]
        results.append(torch.autograd.grad(fa3.forward(*leaves, deterministic=True), leaves, dout))
    assert all(error(got, want.double()) < 1e-3 for got, want in zip(*results, strict=True))


def test_a_gradient_through_the_lse_alone(device):
    q, k, v = (x.requires_grad_() for x in make_inputs(device))
    fa3.forward(q, k, v, return_lse=True)[1].sum().backward()
    assert (v.grad == 0).all() and error(q.grad, fa3.forward(q, k, k).double() / 128**0.5) < 0.005


@pytest.mark.parametrize("sizes", [{"keys": 0}, {"queries": 0, "keys": 5}, {"batch": 0}])
def test_empty_tensors(device, sizes):
    inputs = make_inputs(device, **sizes)
    for gradient, x in zip(run_backward(inputs, {}), inputs, strict=True):
        assert gradient.shape == x.shape and (gradient == 0).all()


def test_merged_states_have_the_gradients_of_the_whole(device):
    q, k, v = leaves = [x.requires_grad_() for x in make_inputs(device)]
    parts = [fa3.forward(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(70), slice(70, None), slice(0))]
    merged, whole = fa3.merge_states(*zip(*parts, strict=True)), fa3.forward(q, k, v, return_lse=True)
    weights = [torch.randn_like(x) for x in whole]
    for got, want in zip(*(torch.autograd.grad(each, leaves, weights) for each in (merged, whole)), strict=True):
        assert error(got, want.double()) < 0.008


def test_what_cannot_be_differentiated_says_so(device):
    q, k, v = (x.requires_grad_() for x in make_inputs(device))
    (dq,) = torch.autograd.grad(fa3.forward(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()
    bias = torch.zeros(2, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="a tensor in score_mod requires a gradient"):
        fa3.forward(*make_inputs(device, FP8), score_mod=lambda score, batch, head, *_: score + bias[head])
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        fa3.forward_paged(q, k.detach(), v.detach(), table, table[0])


@pytest.mark.gpu
@all_head_dims
@both_masks
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_deterministic_gradients_have_the_same_bits(dim, causal, kv_heads):
    inputs = make_inputs("cuda", batch=2, queries=3000, heads=8, kv_heads=kv_heads, dim=dim)
    first = run_backward(inputs, {"causal": causal, "deterministic": True})
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(5):
            assert all(map(torch.equal, first, run_backward(inputs, {"causal": causal})))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_memory_is_linear_at_128k_tokens():
    q, k, v = inputs = make_inputs("cuda", queries=2**17, heads=4)
    torch.cuda.reset_peak_memory_stats()
    before, dq = torch.cuda.memory_allocated(), run_backward(inputs, {"causal": True})[0]
    assert torch.cuda.max_memory_allocated() - before < 7 * q.nbytes
    last = run_backward([q.detach()[:, -64:], k, v], {"causal": True})[0]
    assert error(dq[:, -64:], last.double()) < 0.005


@pytest.mark.gpu
def test_more_work_than_a_grid_dimension_holds():
    inputs = make_inputs("cuda", batch=65537, queries=1, heads=1, dim=64)
    assert torch.equal(run_backward(inputs, {})[2], inputs[2])


@pytest.mark.gpu
def test_bad_offsets_leave_the_gpu_usable():
    run_bad_offsets("cuda")
    check_gradients(*make_ragged("cuda", BF16, [100, 300]), causal=True)


@pytest.mark.gpu
@pytest.mark.slow
def test_memcheck_is_clean():
    run_under_memcheck("gradients.py")


@pytest.mark.slow
def test_the_training_example(device):
    small = ("--steps", 6, "--batch", 2, "--length", 64) if device == "cpu" else ()
    printed = run_python(
        ROOT / "examples" / "train_gpt.py", "--device", device, "--modes", "fa3", "int8", "fp8", *small
    )[0]
    print(printed)
    assert "follows SDPA's" in printed
