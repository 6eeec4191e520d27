"""The kernels for many short sequences. As a program it runs random and bad calls for compute-sanitizer."""

import math
import random

import pytest
import torch

import fa3
from gradients import check_gradients, run_backward
from stand_in import forget_plans
from support import BF16, FP8, FP16, both_masks, check, full, make_inputs, make_ragged, run_under_memcheck

SEEDS = range(24)
DIMS = [(32, 32), (64, 64), (72, 40), (128, 128)]


def check_both(*arguments, **options):
    check(*arguments, **options)
    return check_gradients(*arguments, through_lse=True, **options)


def random_call(seed, device):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    (dim, value_dim), kv_heads = DIMS[seed % 4], pick.choice([3, 7])
    heads, batch = kv_heads * pick.choice([1, 1, 2, 5]), pick.randint(44, 50)
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim}
    sizes["data"], dtype = pick.choice(["noise", "biased", "spiky"]), FP16 if seed % 5 == 0 else BF16
    queries, keys = (pick.choice([5, 16, 24, 49, 100, 128]) for _ in range(2))
    bias = (torch.randn(heads, queries, keys) / 2).to(device)
    features = {
        "causal": True,
        "window_size": (pick.choice([-1, 3, 40]), pick.choice([-1, 0, 20])),
        "softcap": pick.choice([1.0, 30.0]),
        "sinks": torch.randn(heads).to(device),
        "mask": (torch.rand(*(pick.choice([1, size]) for size in (batch, heads, queries)), keys) < 0.7).to(device),
        "score_mod": lambda score, batch, head, q_index, kv_index: (
            score * (1 + batch % 2) + bias[head, q_index, kv_index]
        ),
    }
    options = {name: value for name, value in features.items() if pick.random() < 0.3}
    if pick.random() < 0.5:
        lengths = ([most, *pick.choices(range(most + 1), k=batch - 1)] for most in (queries, keys))
        arguments = make_ragged("cpu", dtype, *lengths, **sizes)
        options |= {"max_seqlen_q": queries, "max_seqlen_k": keys}
    else:
        arguments = make_inputs("cpu", dtype, batch=batch, queries=queries, keys=keys, **sizes)
    return [tensor.to(device) for tensor in arguments], options


def run_bad_offsets():
    """Nothing is promised of the results."""
    values = ([0, 300, 100, 400, 0], [-5, 2**31 - 1, -(2**31), 7, 401], [400, 0, 400, 0, 400], [900] * 5)
    offsets = [torch.tensor(each).int().cuda() for each in values]
    inputs = [x.cuda() for x in make_ragged("cpu", BF16, [400], heads=80, kv_heads=40, dim=64)[:3]]
    for q_offsets in offsets:
        for k_offsets in offsets:
            run_backward([*inputs, q_offsets, k_offsets], {"max_seqlen_q": 8, "max_seqlen_k": 8})


@pytest.fixture
def at_any_length(monkeypatch):
    """Also where the forward kernel is faster."""
    monkeypatch.setattr("fa3._attention.kernels.short._MOST_FORWARD_CELLS", math.inf)
    forget_plans()
    yield
    forget_plans()


def titles(stand_in):
    return [launch.program.title for launch in stand_in.launches]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_pass_is_one_launch(stand_in, at_any_length, seed):
    run_backward(*random_call(seed, "cpu"))
    attention = [title for title in titles(stand_in) if "mask" not in title or "masked" in title]
    assert len(attention) == 2 and all("short sequences" in title for title in attention)


@pytest.mark.parametrize(
    "change",
    [
        {"batch": 2},
        {"queries": 65, "keys": 65},
        {"queries": 129, "dim": 16},
        {"keys": 129},
        {"dim": 136},
        {"dtype": FP8},
    ],
    ids=str,
)
def test_other_calls_are_left_to_the_other_kernels(stand_in, change):
    fa3.forward(*make_inputs("cpu", **{"batch": 70, "queries": 20, "keys": 20, "dim": 64} | change))
    assert not any("short" in title for title in titles(stand_in))


@pytest.mark.parametrize(("queries", "launches"), [(32, 1), (33, 3)])
def test_a_few_streams_take_the_short_backward_pass_if_their_rows_fit_one_round(stand_in, queries, launches):
    run_backward(make_inputs("cpu", queries=queries, heads=4, kv_heads=1), {})
    assert len(stand_in.launches) == 1 + launches


def test_keys_that_grow_and_shrink_change_the_kernel(stand_in):
    q, k, v = make_inputs("cpu", batch=70, queries=1, keys=200, dim=64)
    for keys in (20, 100, 129, 200, 127):
        fa3.forward(q, k[:, :keys], v[:, :keys])
    assert ["short" in title for title in titles(stand_in)] == [True, True, False, False, True]
    assert stand_in.launches[0].blocks < stand_in.launches[1].blocks


@pytest.mark.gpu
@both_masks
@pytest.mark.parametrize("dims", DIMS, ids=str)
@pytest.mark.parametrize("length", [8, 17, 33, 49, 65, 128])
def test_lengths(at_any_length, length, dims, causal):
    inputs = make_inputs("cuda", batch=45, queries=length, heads=3, dim=dims[0], value_dim=dims[1])
    check_both(*inputs, causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_random_features_match_float64(at_any_length, seed):
    arguments, options = random_call(seed, "cuda")
    check_both(*arguments, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("group", [5, 12, 71, 129])
@pytest.mark.parametrize("queries", [1, 9])
def test_group_sizes(at_any_length, group, queries):
    check_both(*make_inputs("cuda", batch=130, queries=queries, keys=40, heads=group, kv_heads=1, dim=64), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "group"), [(128, 1), (32, 4), (3, 7)])
def test_gradients_of_a_few_streams(queries, group):
    check_gradients(*make_inputs("cuda", queries=queries, keys=90, heads=2 * group, kv_heads=2), causal=True)


@pytest.mark.gpu
def test_a_wrong_bound_changes_no_result():
    arguments = make_ragged("cuda", BF16, [3, 300, 0, 50, *[2] * 40], [200, 129, 7, 0, *[5] * 40], heads=9, dim=64)
    check_both(*arguments, causal=True, max_seqlen_q=4, max_seqlen_k=4)


@pytest.mark.gpu
def test_garbage_beside_the_sequences_stays_out():
    q, k, v, offsets, _ = make_ragged("cuda", BF16, [1, 33, 100], heads=50, dim=64)
    inputs = [torch.nn.functional.pad(x, (0, 0, 0, 0, 3, 2), value=math.nan) for x in (q, k, torch.ones_like(v))]
    bounds = {"max_seqlen_q": 100, "max_seqlen_k": 100}
    out, lse = fa3.forward_varlen(*inputs, offsets + 3, offsets + 3, return_lse=True, **bounds)
    assert (out[3:-2] - 1).abs().max() < 0.01 and (out[[0, 2, -1]] == 0).all() and (lse[:, :3] == -math.inf).all()
    for gradient in run_backward([*inputs, offsets + 3, offsets + 3], bounds):
        assert gradient.isfinite().all() and (gradient[[0, 2, -1]] == 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_odd_scales(scale):
    check_both(*make_inputs("cuda", batch=70, queries=40, dim=64), causal=True, softmax_scale=scale)


@pytest.mark.gpu
def test_extreme_scores():
    x = full(133120, 1, "cuda", dim=64).expand(200, 1, 1, 64)
    assert (fa3.forward(x, x, x) == 133120).all()
    assert all(gradient.isfinite().all() for gradient in run_backward([x.clone() for _ in "qkv"], {}))


@pytest.mark.gpu
def test_heads_first_and_shared_keys():
    q, k, v = (
        x.transpose(1, 2).contiguous().transpose(1, 2) for x in make_inputs("cuda", batch=70, queries=24, dim=64)
    )
    check_both(q, k[:1].expand_as(k), v)


@pytest.mark.gpu
def test_tensors_past_two_billion_elements():
    q = torch.empty(2**16 + 9, 32, 16, 64, dtype=BF16, device="cuda")
    q[-9:] = torch.randn(9, 32, 16, 64)
    assert torch.equal(fa3.forward(q, q, q)[-9:], check(q[-9:], q[-9:], q[-9:])[0])


@pytest.mark.gpu
@pytest.mark.slow
def test_memcheck_is_clean():
    run_under_memcheck("test_short.py")


if __name__ == "__main__":
    for seed in SEEDS:
        run_backward(*random_call(seed, "cuda"))
    run_bad_offsets()
    torch.cuda.synchronize()
