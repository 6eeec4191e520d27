"""dropout_p. The mask is read back through an identity V, and results are compared with float64 under it."""

import itertools
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fa3
from combinations import random_call
from fa3._attention.policies.dropout import philox
from gradients import check_gradients
from support import (
    BF16,
    FP8,
    FP16,
    QUANTIZED_TOLERANCE,
    all_paths,
    check,
    error,
    make_inputs,
    make_ragged,
    opcheck,
    reference,
)

SEED = 5


def kept_by(device, batch, heads, queries, keys, probability):
    """What the first call after `torch.manual_seed(SEED)` keeps, as (batch, head, query, key)."""
    q, k = (torch.zeros(batch, length, heads, 128, dtype=BF16, device=device) for length in (queries, keys))
    found = []
    for columns in torch.eye(keys, -(-keys // 128) * 128, dtype=BF16, device=device).split(128, dim=1):
        torch.manual_seed(SEED)
        found.append(fa3.forward(q, k, columns[None, :, None].expand_as(k), dropout_p=probability) != 0)
    return torch.cat(found, dim=3)[..., :keys].transpose(1, 2)


@pytest.fixture
def same_seed(monkeypatch):
    """Every call then draws the same mask, on either device."""
    seed = 0x7EDC_BA98_FFFF_FFFE  # adding a head to its lower half wraps around
    monkeypatch.setattr(torch, "randint", lambda _, size, **options: torch.full(size, seed, **options))


def dropping(arguments, probability=0.25):
    """The options for fa3, and for the reference."""
    q, k = arguments[:2]
    if offsets := arguments[3:]:
        batch, queries, keys = len(offsets[0]) - 1, *(int(each.diff().max()) for each in offsets)
    else:
        batch, queries, keys = len(q), q.shape[1], k.shape[1]
    kept = kept_by(q.device, batch, q.shape[-2], queries, keys, probability)
    return {"dropout_p": probability, "weight_factors": kept / (1 - probability)}


def test_philox_gives_the_published_answer():
    assert list(map(int, philox([torch.tensor(0)] * 4))) == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]


@pytest.mark.gpu
def test_both_devices_draw_the_same_bits_from_a_seed(same_seed):
    assert torch.equal(*(kept_by(device, 2, 3, 600, 700, 0.3).cpu() for device in ("cpu", "cuda")))


def test_the_bits_follow_from_the_place_and_not_from_the_shape(device):
    assert torch.equal(kept_by(device, 3, 4, 300, 650, 0.5)[:2, :3, :1, :77], kept_by(device, 2, 3, 1, 77, 0.5))


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5, 0.999])
def test_weights_are_dropped_independently_and_at_the_right_rate(device, probability):
    dropped = ~kept_by(device, 4, 4, 512, 256, probability)
    normal = (dropped.double() - probability) / math.sqrt(probability * (1 - probability))
    assert abs(normal.mean()) < 5 / math.sqrt(normal.numel())
    for axis in range(4):
        means = normal.movedim(axis, 0).flatten(1).mean(1)
        assert means.abs().max() < 7 * math.sqrt(len(means) / normal.numel())
        for distance in (1, 2, 8, 16) if axis > 1 else (1, 2):
            count = normal.shape[axis] - distance
            products = normal.narrow(axis, distance, count) * normal.narrow(axis, 0, count)
            assert abs(products.mean()) < 7 / math.sqrt(products.numel())


@all_paths
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("data", ["biased", "spiky"])
def test_the_output_has_the_mask_and_the_lse_has_not(device, same_seed, dtype, fp8, dim, data):
    inputs = make_inputs(device, dtype, batch=2, queries=150, keys=420, heads=4, kv_heads=2, dim=dim, data=data)
    tolerance = None
    if fp8:  # quantising spiky data can cost more than the usual bound, with or without dropout
        undropped = error(fa3.forward(*inputs, causal=True, fp8=True), reference(*inputs, causal=True)[0])
        tolerance = max(QUANTIZED_TOLERANCE, 1.1 * undropped)
    check(*inputs, causal=True, fp8=fp8, tolerance=tolerance, **dropping(inputs))


@pytest.mark.parametrize(("queries", "keys", "batch"), [(1, 3000, 1), (9, 17, 70)], ids=["decode", "short"])
def test_shapes_that_have_kernels_of_their_own(device, same_seed, queries, keys, batch):
    inputs = make_inputs(device, batch=batch, queries=queries, keys=keys, heads=4, kv_heads=2)
    check(*inputs, **dropping(inputs))
    check_gradients(*inputs, **dropping(inputs))


@pytest.mark.parametrize("dims", [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("option", [None, "deterministic", "precise_gradients"])
def test_gradients(device, same_seed, dims, option):
    inputs = make_inputs(device, batch=2, queries=210, keys=300, heads=4, kv_heads=2, dim=dims[0], value_dim=dims[1])
    check_gradients(*inputs, causal=True, through_lse=True, **dropping(inputs), **{option: True} if option else {})


@pytest.mark.gpu
def test_many_tiles_for_each_worker(same_seed):
    inputs = make_inputs("cuda", batch=3, queries=1100, heads=12, dim=128)
    check(*inputs, window_size=(333, 10), **dropping(inputs))
    check_gradients(*inputs, **dropping(inputs))


@pytest.mark.parametrize("seed", range(200, 216))
def test_with_random_features(device, same_seed, seed):
    arguments, options = random_call(seed, device)
    options |= dropping(arguments)
    check(*arguments, **options)
    if arguments[0].dtype != FP8:
        check_gradients(*arguments, **options | {"fp8": False})


def test_a_second_scale_keeps_dropouts(device, same_seed):
    inputs = make_inputs(device)
    for scale in (0.1, 0.2):
        check(*inputs, softmax_scale=scale, **dropping(inputs))


def training_step(attend, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(SEED)
    out = attend(*leaves)
    return out, *torch.autograd.grad(out, leaves, inputs[0])


def attend(q, k, v):
    return fa3.forward(q, k, v, dropout_p=0.25, deterministic=True)


def test_the_generator_sets_the_mask(device):
    inputs = make_inputs(device)
    first, second = (training_step(attend, inputs) for _ in range(2))
    assert all(map(torch.equal, first, second)) and not torch.equal(attend(*inputs), first[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_mask_again(device, reentrant):
    inputs = make_inputs(device)
    leaves = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(SEED)
    checkpoint(attend, *leaves, use_reentrant=reentrant).backward(inputs[0])
    assert all(map(torch.equal, (x.grad for x in leaves), training_step(attend, inputs)[1:]))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_step_has_one_mask_for_both_passes(device, backend):
    """With an identity V and dO, the output is the dropped weights, and dV is their transpose."""
    q, k, _ = make_inputs(device, queries=128)
    eye = torch.eye(128).to(q)[None, :, None].expand_as(q).contiguous().requires_grad_()
    compiled = torch.compile(attend, fullgraph=True, backend=backend)
    outs = [compiled(q, k, eye) for _ in range(2)]
    (dv,) = torch.autograd.grad(outs[0], eye, eye.detach())
    assert torch.equal(dv.transpose(1, 3) == 0, outs[0] == 0) and not torch.equal(*outs)
    assert 0.23 < (outs[0] == 0).float().mean() < 0.27


def test_the_operators_pass_pytorchs_checks(device):
    opcheck(lambda: attend(*make_inputs(device, queries=20)))


def test_vmap_draws_as_it_is_told(device):
    inputs = [x.expand(2, *x.shape) for x in make_inputs(device, queries=20)]
    same, different = (torch.vmap(attend, randomness=kind)(*inputs) for kind in ("same", "different"))
    assert torch.equal(*same) and not torch.equal(*different)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh():
    inputs, graph = make_inputs("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(*inputs)
    results = [(graph.replay(), out.clone())[1] for _ in range(3)]
    assert not any(torch.equal(*pair) for pair in itertools.combinations(results, 2))


@pytest.mark.parametrize("zero", [0, 0.0, torch.zeros(1).numpy()[0]])
def test_zero_is_no_dropout_and_draws_nothing(zero):
    inputs, state = make_ragged("cpu", FP16, [5, 9]), torch.get_rng_state()
    assert torch.equal(fa3.forward_varlen(*inputs, dropout_p=zero), fa3.forward_varlen(*inputs))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("value", "kind"),
    [(1.0, ValueError), (-0.1, ValueError), (math.nan, ValueError), ("0.1", TypeError), (None, TypeError)],
)
def test_a_bad_probability(value, kind):
    with pytest.raises(kind, match="dropout_p must be"):
        fa3.forward(*make_inputs("cpu", queries=2), dropout_p=value)
