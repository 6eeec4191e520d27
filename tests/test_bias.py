"""The bias, its gradient, and those of the tensors that a score_mod reads."""

import math
import random

import pytest
import torch

import fa3
from fa3._hooks.tape import with_host_scalars_read
from support import (
    BF16,
    FEATURES,
    FP16,
    TOLERANCE,
    OperatorCalls,
    all_paths,
    check,
    error,
    make_inputs,
    make_ragged,
    ragged_reference,
    reference,
)
from test_dropout import SEED, dropping

F32 = torch.float32
SIZES = {"batch": 6, "heads": 4, "kv_heads": 2, "queries": 200, "keys": 264}
SHAPES = [
    (6, 4, 200, 264),
    (1, 4, 200, 264),
    (6, 1, 200, 264),
    (200, 264),
    (6, 1, 1, 264),
    (4, 1, 264),
    (4, 200, 1),
    (264,),
    (),
]


def noise(shape, device, dtype=BF16):
    return torch.randn(shape).to(device, dtype)


def check_learned(arguments, learned, options_of, through_lse=False, tolerance=None, **own):
    """Compares all gradients with float64. `options_of` makes the options from the `learned` tensors."""
    q, _, v, *offsets = arguments
    dout = torch.randn(*q.shape[:-1], v.shape[-1]).to(q)
    dlse = torch.randn(*q.shape[:-3], q.shape[-2], q.shape[-3]).to(q.device) * through_lse

    def run(function, exact):
        leaves = [(x.double() if exact else x).detach().requires_grad_() for x in (*arguments[:3], *learned)]
        options = options_of(*leaves[3:])
        if exact:
            options = {name: value for name, value in (options | own).items() if name in FEATURES}
        else:
            options |= {name: value for name, value in own.items() if name != "weight_factors"} | {"return_lse": True}
        torch.manual_seed(SEED)
        out, lse = function(*leaves[:3], *offsets, **options)
        [torch.full_like(x, math.nan, dtype=kind) for x in learned * 2 for kind in (x.dtype, F32)]  # for the allocator
        weights = [dout.to(out), dlse.to(lse)]
        return out, *torch.autograd.grad([out, lse], leaves, weights, materialize_grads=True)

    found = run(fa3.forward_varlen if offsets else fa3.forward, False)
    wanted = run(ragged_reference if offsets else reference, True)
    for number, (ours, want, like) in enumerate(zip(found, wanted, (dout, *arguments[:3], *learned), strict=True)):
        assert (ours.shape, ours.dtype) == (like.shape, like.dtype)
        rounding = max(TOLERANCE[q.dtype], TOLERANCE.get(ours.dtype, 0))
        assert error(ours, want) < (tolerance or 2 * rounding) or (number == 0 and own.get("fp8")), number
    return found[4:]


def as_bias(bias):
    return {"bias": bias}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=["bf16", "f32"])
def test_every_broadcast(device, shape, dtype):
    inputs, bias = make_inputs(device, dim=64, **SIZES), noise(shape, device, dtype)
    check(*inputs, bias=bias)
    check_learned(inputs, [bias], as_bias, through_lse=True)  # without the LSE, a bias of a whole row has no effect


@pytest.mark.parametrize("dims", [(32, 32), (80, 80), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize(("batch", "dtype"), [(1, BF16), (6, BF16), (1, F32)], ids=["shared", "own", "f32"])
def test_head_dims(device, dims, batch, dtype):
    inputs = make_inputs(device, batch=6, queries=333, keys=401, dim=dims[0], value_dim=dims[1])
    check_learned(inputs, [noise((batch, 2, 333, 401), device, dtype)], as_bias, causal=batch == 1)


@all_paths
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("batch", [1, 6])
def test_in_every_precision(device, dtype, fp8, dim, batch):
    inputs = make_inputs(device, dtype, batch=6, queries=300, keys=500, dim=dim)
    check(*inputs, fp8=fp8, bias=noise((batch, 2, 300, 500), device) / 2)


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 70, "queries": 49, "heads": 4, "dim": 32},
        {"batch": 70, "queries": 20, "keys": 33, "heads": 8, "kv_heads": 2, "dim": 64},
        {"batch": 2, "queries": 1, "keys": 3001, "heads": 8, "kv_heads": 2},
        {"batch": 1, "queries": 70, "keys": 5000, "heads": 6, "kv_heads": 2},
        {"batch": 9, "queries": 1100, "heads": 3, "dim": 64},
    ],
    ids=["short", "short grouped", "decode", "split", "many items"],
)
@pytest.mark.parametrize("window", [(-1, -1), (37, 0)])
def test_in_every_kernel(device, sizes, window):
    q, k, v = make_inputs(device, **sizes)
    bias = noise((q.shape[2], q.shape[1], k.shape[1]), device)
    check(q, k, v, bias=bias, window_size=window)
    check_learned([q, k, v], [bias], as_bias, window_size=window)


@pytest.mark.parametrize("shape", [(5, 2, 300, 290), (2, 333, 400), (5, 1, 1, 290), (1, 300, 1)], ids=str)
@pytest.mark.parametrize("bounds", [{}, {"max_seqlen_q": 300, "max_seqlen_k": 290}], ids=["unbounded", "bounded"])
def test_ragged_sequences_use_the_top_left_corner(device, shape, bounds):
    arguments = make_ragged(device, BF16, [300, 0, 5, 129, 40], [200, 7, 290, 129, 0], dim=64)
    check_learned(arguments, [noise(shape, device)], as_bias, through_lse=True, **bounds)


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize("dim", [64, 256])
def test_minus_infinity_hides_keys_and_whole_rows(device, batch, dim):
    inputs, bias = make_inputs(device, batch=6, queries=150, keys=400, dim=dim), noise((batch, 1, 150, 400), device)
    bias[..., 130:] = bias[..., 7, :] = bias[..., 20:60, :128] = -math.inf
    out, lse = check(*inputs, bias=bias)
    assert not out[:, 7].any() and (lse[..., 7] == -math.inf).all()
    (gradient,) = check_learned(inputs, [bias], as_bias)
    assert not gradient[bias == -math.inf].any()


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_the_most_negative_number_hides_keys_too(device, dtype):
    inputs, bias = make_inputs(device, batch=2, keys=400), torch.zeros(2, 1, 1, 400, dtype=dtype, device=device)
    bias[0, ..., 100:] = bias[1, ..., :300] = torch.finfo(dtype).min
    check_learned(inputs, [bias], as_bias)


def test_it_comes_after_the_cap_and_before_the_hook(device):
    inputs, bias = make_inputs(device, batch=6, dim=64), 2 * noise((2, 200, 200), device)
    options = {"softcap": 1.0, "score_mod": lambda score, b, h, q, k: score * score / 8 + k % 3}
    check(*inputs, bias=bias, **options)
    check_learned(inputs, [bias], as_bias, **options)


@pytest.mark.parametrize("seed", range(14))
def test_with_random_other_options(device, seed):
    pick = random.Random(seed)
    batch, queries, keys = pick.choice([1, 6]), pick.choice([30, 150, 300]), pick.choice([77, 300])
    sizes = {"batch": batch, "queries": queries, "keys": keys, "heads": 4, "kv_heads": pick.choice([1, 4])}
    inputs = make_inputs(device, pick.choice([BF16, FP16]), dim=pick.choice([64, 128, 192]), **sizes)
    bias = noise((pick.choice([1, batch]), pick.choice([1, 4]), queries, keys), device, pick.choice([FP16, F32]))
    options = {
        "causal": True,
        "window_size": (100, 30),
        "softmax_scale": -0.1,
        "sinks": noise(4, device, F32),
        "mask": ((torch.rand(batch, 1, queries, keys) < 0.7) & (torch.arange(keys) // 128 != 1)).to(device),
        "deterministic": True,
        "precise_gradients": True,
        "dropout_p": 0.25,
    }
    options = {name: value for name, value in options.items() if pick.random() < 0.4}
    if "dropout_p" in options:
        options |= dropping(inputs)
    check_learned(inputs, [bias], as_bias, **options)


def test_after_an_fp8_forward_pass_the_gradient_is_that_of_16_bits(device):
    check_learned(make_inputs(device, batch=6), [noise((2, 200, 200), device)], as_bias, fp8=True)


def test_untidy_tensors_give_the_same(device):
    inputs, bias = make_inputs(device, batch=6, keys=201), noise((2, 200, 201), device)
    want = fa3.forward(*inputs, bias=bias)
    shifted = torch.empty(bias.numel() + 1, dtype=BF16, device=device)[1:].view_as(bias).copy_(bias)
    for form in (bias.mT.contiguous().mT, shifted, bias.expand(6, -1, -1, -1), torch.nn.Parameter(bias)):
        assert torch.equal(fa3.forward(*inputs, bias=form), want)
    check_learned(inputs, [bias.double()], as_bias)
    check_learned(inputs, [bias.expand(6, -1, -1, -1)], as_bias)


def test_the_bias_alone_may_be_learned_and_then_frozen(device):
    (q, k, v), bias = make_inputs(device), noise((2, 200, 200), device, F32)
    exact = bias.double().requires_grad_()
    reference(q, k, v, bias=exact)[0].square().sum().backward()
    for learns in (False, True, False, True):
        own = bias.clone().requires_grad_(learns)
        fa3.forward(q.requires_grad_(not learns), k, v, bias=own).float().square().sum().backward()
        assert error(own.grad, exact.grad) < 0.02 if learns else own.grad is None


HOOKS = {
    "slopes": ([(4,)], lambda x: lambda s, b, h, q, k: s + x[h] * (k - q) / 100),
    "table": ([(4, 65)], lambda x: lambda s, b, h, q, k: s + x[h, (k - q).clamp(-32, 32) + 32]),
    "scalar": ([()], lambda x: lambda s, b, h, q, k: s * x),
    "read twice": ([(3, 4, 300)], lambda x: lambda s, b, h, q, k: s + x[b, h, q] * x[b, h, k]),
    "two": ([(300, 300), (4,)], lambda x, y: lambda s, b, h, q, k: (s + x[q, k]).tanh() * y[h]),
    "wrapped": ([(50,)], lambda x: lambda s, b, h, q, k: s + x[-(k % 50) - 1]),
}


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("kind", ["dense", "ragged", "deterministic"])
def test_tensors_that_a_hook_reads(device, name, kind):
    (shapes, hook_of), sizes = HOOKS[name], {"heads": 4, "kv_heads": 2, "dim": 64}
    if kind == "ragged":
        arguments = make_ragged(device, BF16, [300, 17, 130], **sizes)
    else:
        arguments = make_inputs(device, batch=3, queries=200, keys=300, **sizes)
    learned = [noise(shape, device, F32) for shape in shapes]
    options = {"causal": kind != "dense", "deterministic": kind == "deterministic", "precise_gradients": True}
    check_learned(arguments, learned, lambda *tensors: {"score_mod": hook_of(*tensors)}, **options)


def test_a_hook_may_index_by_the_score_and_come_with_a_bias(device):
    """Whole scores keep rounding from moving one to another entry."""
    q, k, v = make_inputs(device, dim=64)
    learned = [noise(7, device), noise((200, 200), device).round()]

    def options(table, bias):
        return {"bias": bias, "score_mod": lambda s, b, h, i, j: s / 8 + table[(s + 0.5).floor().long() % 7]}

    check_learned([q.round(), k.round(), v], learned, options, softmax_scale=1.0)


def test_deterministic_gradients_have_the_same_bits(device):
    inputs = make_inputs(device, batch=5, queries=600, heads=4, dim=64)
    table, bias = (noise(shape, device, F32).requires_grad_() for shape in ((4, 65), (4, 600, 600)))

    def gradients():
        out = fa3.forward(*inputs, bias=bias, score_mod=HOOKS["table"][1](table), deterministic=True)
        return torch.autograd.grad(out, [table, bias], inputs[0])

    first = gradients()
    assert all(all(map(torch.equal, gradients(), first)) for _ in range(3))


def test_what_only_a_mask_reads_gets_zeros(device):
    limit = torch.full((2,), 50.0, device=device, requires_grad=True)
    fa3.forward(*make_inputs(device), mask=lambda b, h, q, k: k < limit[h]).sum().backward()
    assert not limit.grad.any()


def test_with_no_keys_the_gradient_is_zero(device):
    bias = noise((200, 1), device).requires_grad_()
    fa3.forward(*make_inputs(device, keys=0), bias=bias).sum().backward()
    assert not bias.grad.any()


@pytest.mark.parametrize("transform", ["compile", "grad", "vmap", "checkpoint"])
def test_under_pytorchs_transforms(device, transform):
    inputs = make_inputs(device, batch=2, queries=70, heads=4, dim=64)
    learned = noise((4, 70, 70), device, F32).requires_grad_(), noise((4, 65), device, F32).requires_grad_()

    def loss(bias, table):
        return fa3.forward(*inputs, bias=bias, score_mod=HOOKS["table"][1](table)).float().square().sum()

    want, by_func = torch.autograd.grad(loss(*learned), learned), torch.func.grad(loss, (0, 1))
    found = {
        "compile": lambda: torch.autograd.grad(
            torch.compile(loss, fullgraph=True, backend="aot_eager")(*learned), learned
        ),
        "grad": lambda: by_func(*learned),
        "vmap": lambda: [x[1] for x in torch.vmap(by_func)(*(torch.stack([2 * x, x]) for x in learned))],
        "checkpoint": lambda: torch.autograd.grad(
            torch.utils.checkpoint.checkpoint(loss, *learned, use_reentrant=False), learned
        ),
    }[transform]()
    for ours, wanted in zip(found, want, strict=True):
        assert error(ours, wanted.double()) < 1e-4


@pytest.mark.parametrize("precise", [False, True])
def test_the_operators_keep_their_promises(device, precise):
    inputs, bias = make_inputs(device, queries=20, dim=16), noise((20, 20), device).requires_grad_()
    out = fa3.forward(*inputs, bias=bias, precise_gradients=precise)
    with OperatorCalls() as calls:
        torch.autograd.grad(out, bias, inputs[0])
    assert [operator._opname for operator, _ in calls.seen] == ["attention_backward", "attention_learned_gradient"]
    for operator, args in calls.seen:
        torch.library.opcheck(operator, tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in args))


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_bias_anew():
    inputs, bias = make_inputs("cuda", batch=6), noise((2, 200, 200), "cuda")

    def step():
        own = bias.detach().requires_grad_()
        out = fa3.forward(*inputs, bias=own)
        return out.detach(), *torch.autograd.grad(out, own, inputs[0])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    bias.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


@pytest.mark.parametrize(
    ("bias", "kind", "message"),
    [
        (torch.zeros(3, 200, 200), ValueError, r"bias has shape \(3, 200, 200\), but must broadcast"),
        (torch.zeros(200, 199), ValueError, "bias has shape"),
        (torch.zeros(1, 1, 1, 1, 1), ValueError, "bias has shape"),
        (torch.zeros(200, 200, dtype=torch.bool), TypeError, "bias has dtype torch.bool"),
        (torch.zeros(200, dtype=torch.int32), TypeError, "bias has dtype torch.int32"),
        (1.0, TypeError, "bias must be a torch.Tensor"),
        ([[1.0]], TypeError, "bias must be a torch.Tensor"),
    ],
)
def test_a_bad_bias_is_refused(bias, kind, message):
    with pytest.raises(kind, match=message):
        fa3.forward(*make_inputs("cpu"), bias=bias)


def test_a_ragged_bias_must_cover_the_longest_sequence():
    with pytest.raises(ValueError, match="sequence 1 of cu_seqlens_k has 40 tokens, but bias covers only 30"):
        fa3.forward_varlen(*make_ragged("cpu", BF16, [10, 40]), bias=torch.zeros(40, 30))


def test_a_decoding_step_does_not_take_over_the_plan_of_a_shorter_bias(stand_in):
    bias = torch.zeros(304)
    fa3.forward(*make_inputs("cpu", queries=1, keys=304), bias=bias)
    with pytest.raises(ValueError, match="bias has shape"):
        fa3.forward(*make_inputs("cpu", queries=1, keys=305), bias=bias)


def test_a_host_scalar_cannot_be_learned_on_the_gpu():
    learned, fixed = torch.ones((), requires_grad=True), torch.ones(())
    assert with_host_scalars_read("['tensor',0],['tensor',1]", (fixed, learned)) == (
        "['float','1.0'],['tensor',0]",
        (learned,),
    )
