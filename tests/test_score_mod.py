"""score_mod: what it may contain, and what it is refused."""

import math

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention

import fa3
from fa3._hooks.cpp import write_hook
from fa3._hooks.steps import OPERATIONS
from gradients import check_gradients
from support import (
    BF16,
    FP16,
    TOLERANCE,
    all_paths,
    both_widths,
    check,
    error,
    hook_steps,
    make_inputs,
    make_ragged,
    reference,
)

pytestmark = pytest.mark.usefixtures("whole_tiles")


def alibi(heads, device):
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
    return lambda score, batch, head, q_index, kv_index: score - slopes[head] * (q_index - kv_index).abs()


def relative_bias(heads, device):
    table = torch.randn(heads, 129, device=device).bfloat16()
    return lambda score, batch, head, q_index, kv_index: score + table[head, (kv_index - q_index).clamp(-64, 64) + 64]


@all_paths
@pytest.mark.parametrize("make", [alibi, relative_bias])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_examples(device, dtype, fp8, make, dim):
    check(*make_inputs(device, dtype, queries=300, keys=2100, heads=4, dim=dim), score_mod=make(4, device), fp8=fp8)


@both_widths
def test_indices_are_those_of_the_sequence_and_the_query_head(device, dtype):
    bias = torch.randn(3, 6, 140, 200, device=device)

    def add_bias(score, batch, head, q_index, kv_index):
        return score + bias[batch, head, q_index, kv_index]

    sizes = {"heads": 6, "kv_heads": 2}
    check(*make_ragged(device, dtype, [140, 2, 77], [9, 200, 131], **sizes), score_mod=add_bias)
    check(*make_inputs(device, dtype, batch=3, queries=20, keys=200, **sizes), score_mod=add_bias)


def test_the_order_is_scale_cap_hook_mask(device):
    options = {"softcap": 1.5, "softmax_scale": -0.3, "mask": torch.rand(200, 200, device=device) < 0.5}
    check(*make_inputs(device), causal=True, score_mod=lambda score, *_: 1 - 2 * score, **options)


def maths(s, b, h, q, k):
    x = s / 4
    size = x.abs() + 0.5
    smooth = torch.exp(-size) + x.exp2() + torch.expm1(x) + size.log() + size.log2() + size.log10() + size.log1p()
    smooth += size.sqrt() + torch.rsqrt(size) + torch.sigmoid(x) + x.atan() + torch.erf(x) + size.reciprocal()
    smooth += size**x + x**3 + torch.square(x) + 2**x + (-size) ** -1 + torch.nn.functional.relu(x)
    return (smooth + torch.sin(k * 7.0) + (q - k).cos() + torch.minimum(x, -x) + x.clamp(min=-0.1, max=0.2)) / 4


def integers(s, b, h, q, k):
    d = q - k
    whole = d // 7 % 3 + d % -5 + (d & 3) + (q | 1) % 2 + (q ^ k) % 2 + (~d >> 6) + (1 << h) + d.sign() + 2**h
    whole += torch.div(d, -64, rounding_mode="floor") + torch.max(-d, h) // 100 + (d.long() * 2**33 > 0)
    x = d / 4
    rounded = x.floor() % 1.5 + (x.ceil() - x.round()) + (x.trunc() - x.int()) + x // 32.0
    return s + (whole + rounded).to(s.dtype) / 4


def conditions(s, b, h, q, k):
    near = ((q - k <= 40) & (k - q < 9)) | (k == 0) | ((q > 150) ^ (k >= 100))
    odd = torch.logical_xor(torch.logical_and(q % 2, k != 5), torch.logical_or(~near, torch.logical_not(h)))
    s = s.where(odd, torch.ones_like(s) - s).masked_fill(q == 3, -math.inf)
    return torch.where(near, s + odd.float(), torch.tensor(-math.inf))


def buckets(s, b, h, q, k):
    """As in T5: a distance of 16, 32 or 64 lies exactly on an edge."""
    return s + (torch.log2((q - k).abs().clamp_min(8) / 8) * 2).long() % 3


def only_a_bias(s, b, h, q, k):
    return -k / 50


def rounding_tanh(s, b, h, q, k):
    return s + torch.tanh(s) / 16


def soft_limits(s, b, h, q, k):
    """Far out, a plain exponential would overflow. On the diagonal the argument is exactly zero."""
    x, functional = s * (q - k), torch.nn.functional
    return (functional.logsigmoid(x) + functional.softplus(x) + functional.softplus(s, 3, threshold=2)) / (q + k + 1)


def joined_masks(s, b, h, q, k):
    near = flex_attention.and_masks(lambda b, h, i, j: i - j < 30, lambda b, h, i, j: j - i < 9)
    return torch.where(flex_attention.or_masks(near, lambda b, h, i, j: j == 0)(b, h, q, k), s, -math.inf)


HOOKS = [soft_limits, joined_masks, maths, integers, conditions, buckets, only_a_bias, rounding_tanh]


@pytest.mark.parametrize("hook", HOOKS)
def test_operations_mean_what_they_do_in_pytorch(device, hook):
    check(*make_inputs(device, FP16, dim=64), score_mod=hook)


def augmented(s, b, h, q, k):
    t = s
    t *= 2
    return s + t


def through_aliases(s, b, h, q, k):
    same, copy, d = s.float(), s * 1, q - k
    same.sub_(1).mul_(0.5)
    d //= 16
    d += (h + 1).long()
    copy += d.to(copy.dtype) / 8 + (d / 2).to(s.device, torch.int32)
    return s + copy + torch.finfo(copy.dtype).eps


@pytest.mark.parametrize("hook", [augmented, through_aliases])
@pytest.mark.parametrize("route", ["inference", "training", "compiled"])
def test_in_place_operations_mean_what_they_do_in_pytorch(device, hook, route):
    def attend(*inputs):
        return fa3.forward(*inputs, score_mod=hook)

    def on_whole_tensors(score, *indices):
        return hook(score.float(), *(index.int().expand(score.shape).clone() for index in indices))

    inputs = [x.requires_grad_(route == "training") for x in make_inputs(device, FP16, dim=64)]
    torch.compiler.reset()
    out = (torch.compile(attend, fullgraph=True, backend="aot_eager") if route == "compiled" else attend)(*inputs)
    assert error(out, reference(*inputs, score_mod=on_whole_tensors)[0]) < TOLERANCE[FP16]


def pythons_abs(s, b, h, q, k):
    distance = abs(q - k)
    return torch.where(abs(abs(h - 1)) * distance < 90, abs(s) - distance / 50, +s)


@pytest.mark.parametrize("hook", [pythons_abs, lambda s, *_: abs(s), *HOOKS])
def test_torch_compile_records_the_same_hook(device, hook):
    def attend(*inputs):
        return fa3.forward(*inputs, score_mod=hook, mask=lambda b, h, q, k: abs(q - k) <= 150)

    inputs = make_inputs(device, FP16, dim=64)
    torch.compiler.reset()
    assert error(torch.compile(attend, fullgraph=True, backend="aot_eager")(*inputs), attend(*inputs).double()) < 1e-4


def changed_after_abs(s, b, h, q, k):
    size = abs(s)
    s *= 2
    return s + size


@pytest.mark.parametrize("hook", [lambda s, *_: s.T, lambda s, *_: s.data + 1, changed_after_abs])
def test_what_torch_compile_hides_from_the_tape_is_refused(hook):
    torch.compiler.reset()
    # From PyTorch 2.14 on, `.T` reaches the tape as `numpy_T`.
    with pytest.raises(Exception, match=r"a property of a traced value|uses `numpy_T`|`x\.abs\(\)` is fine"):
        torch.compile(fa3.forward, fullgraph=True, backend="eager")(*make_inputs("cpu"), score_mod=hook)


def changing(gain, offset):
    return lambda s, b, h, q, k: s * gain + (q + offset - k).abs().clamp(max=64) / -16


def test_numbers_that_change_become_parameters(stand_in):
    inputs = make_inputs("cpu")
    for step in range(50):
        fa3.forward(*inputs, score_mod=changing(0.5 + step / 8, step))
    assert len({program.source for program in stand_in.programs}) == 2
    numbers = {name: value for name, value in stand_in.launches[-1].params.items() if name.startswith("number")}
    assert numbers == {"number0": 0.5 + 49 / 8, "number1": 49}


def test_changing_numbers_give_the_right_results_and_gradients(device):
    for gain, offset in ((0.5, 3), (0.75, -20), (-1.0, 7), (0.5, 3)):
        inputs = make_inputs(device, FP16, dim=64)
        check(*inputs, score_mod=changing(gain, offset))
        check_gradients(*inputs, score_mod=changing(gain, offset), tolerance=0.002)


def test_a_scalar_on_the_host_is_read_in_each_call(device):
    inputs, gain = make_inputs(device), torch.tensor(0.5)
    for value in (0.5, 2.0):
        gain.fill_(value)
        check(*inputs, score_mod=lambda s, b, h, q, k: s * gain + np.float32(0.25) * h)


def test_every_operation_is_tested():
    assert {step.op for hook in HOOKS for step in hook_steps(hook)} >= set(OPERATIONS)


def test_captured_tensors_of_every_kind(device):
    documents = (torch.arange(200, device=device) // 60).to(torch.int16)
    order, keep = torch.randperm(200, device=device), torch.rand(200, device=device) < 0.8
    table, gain = torch.randn(200, 2, device=device).double().T, torch.tensor([0.7], device=device).half()

    def hook(score, batch, head, q_index, kv_index):
        score = gain * score + table[head, order[kv_index]] + table[-1, q_index - kv_index]
        return torch.where((documents[q_index] == documents[kv_index]) & keep[kv_index], score, -math.inf)

    check(*make_inputs(device), score_mod=hook)


def test_a_tensor_on_the_left_of_an_operator():
    two = torch.tensor(2)

    def hook(s, b, h, q, k):
        return two - s + two / (s.abs() + 1) + two**h + two // (h + 1) + two % (k + 1) + (two < q).int() + (two & k)

    check(*make_inputs("cpu"), score_mod=hook)


def test_hiding_keys_with_the_lowest_float(device):
    def hook(score, batch, head, q_index, kv_index):
        return torch.where(q_index >= kv_index, score, torch.finfo(score.dtype).min)

    check(*make_inputs(device, queries=700), score_mod=hook)


def test_indices_may_come_one_at_a_time():
    hooks = (lambda s, b, h, q, k: TABLE[h][k], lambda s, b, h, q, k: TABLE[h, k])
    assert len({hook_steps(hook) for hook in hooks}) == 1


def test_an_index_out_of_range_reads_the_last_element(device):
    inputs, table = make_inputs(device), torch.randn(50, device=device)
    got = fa3.forward(*inputs, score_mod=lambda s, b, h, q, k: s + table[(k - 100) * 2**32 + k.long()] + table[k * 3])
    want = check(*inputs, score_mod=lambda s, b, h, q, k: s + table[-1] + table[(k * 3).clamp(max=49)])[0]
    assert torch.equal(got, want)


def test_new_values_and_new_tensors_are_used_and_compile_nothing(device):
    inputs, sources = make_inputs(device), set()

    def hook(score, batch, head, q_index, kv_index):
        return score + bias[kv_index]

    for size in (200, 300):
        bias = torch.randn(size, device=device)
        for _ in range(2):
            bias.normal_()
            check(*inputs, score_mod=hook)
            sources.add(write_hook(hook_steps(hook)))
    assert len(sources) == 1


@pytest.mark.gpu
def test_a_graph_reads_captured_tensors_at_each_replay():
    inputs, bias, graph = make_inputs("cuda"), torch.zeros(200, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fa3.forward(*inputs, score_mod=lambda s, b, h, q, k: s + bias[k])
    bias.normal_()
    graph.replay()
    assert torch.equal(out, check(*inputs, score_mod=lambda s, b, h, q, k: s + bias[k])[0])


TABLE = torch.zeros(4, 8)
REFUSED = [
    (lambda s, b, h, q, k: torch.lgamma(s), NotImplementedError, "uses `lgamma`.*It supports.*tanh"),
    (lambda s, b, h, q, k: s.softmax(-1), NotImplementedError, "uses `softmax`"),
    (lambda s, b, h, q, k: q.add_(s), NotImplementedError, "`add_` to put a torch.float32 in a torch.int32"),
    (lambda s, b, h, q, k: TABLE[0, 0].add_(s), NotImplementedError, "`add_` to change a captured tensor"),
    (lambda s, b, h, q, k: torch.add(s, q, alpha=2), NotImplementedError, "`add` with 2 arguments and `alpha`"),
    (lambda s, b, h, q, k: s.max(0), NotImplementedError, "`max` with 2 arguments"),
    (lambda s, b, h, q, k: s * s.shape[0], NotImplementedError, r"uses `\.shape`"),
    (lambda s, b, h, q, k: s if q > k else 0, NotImplementedError, "`if`.*torch.where"),
    (lambda s, b, h, q, k: math.exp(s), NotImplementedError, r"math\.exp\(s\).*torch's functions"),
    (lambda s, b, h, q, k: s & 1, NotImplementedError, "bitwise_and on a float"),
    (lambda s, b, h, q, k: s + TABLE[h], NotImplementedError, r"shape \(4, 8\) with 1 indices"),
    (lambda s, b, h, q, k: s + TABLE[h, s], NotImplementedError, "an index of dtype torch.float32"),
    (lambda s, b, h, q, k: s + TABLE[h, :], NotImplementedError, "slice"),
    (lambda s, b, h, q, k: s + TABLE.to("meta")[h, k], ValueError, "a tensor in score_mod is on meta"),
    (lambda s, b, h, q, k: s + TABLE[:0][h, k], ValueError, r"a tensor in score_mod has shape \(0, 8\)"),
    (lambda s, b, h, q, k: s + TABLE.cfloat()[h, k], TypeError, "a tensor in score_mod has dtype"),
    (lambda s, b, h, q, k: None, TypeError, "score_mod must return a score, got NoneType"),
    (lambda s, q, k: s, TypeError, "score_mod must take the five arguments"),
]


@pytest.mark.parametrize(("hook", "kind", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_cannot_be_compiled_is_named(hook, kind, message):
    with pytest.raises(kind, match=message):
        fa3.forward(*make_inputs("cpu", BF16, queries=8), score_mod=hook)
