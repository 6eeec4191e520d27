"""Tensors that hold no plain memory, tracers and modes, and torch.func: through every operation."""

import io

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import fa3
from fa3 import compat, sampling
from support import BF16, FP8, check, make_inputs, make_ragged, offsets_of, reference


def _paged(device):
    q, k_cache, v_cache = make_inputs(device, batch=2, queries=3, keys=16)
    return [q, k_cache, v_cache, offsets_of([1], device)[:, None], offsets_of([9, 4], device)[1:].clone()]


def _append(q, k_cache, v_cache, table, lengths):
    caches = k_cache.clone(), v_cache.clone()
    fa3.append_kv(q, -q, *caches, table, lengths)
    return torch.stack(caches)


def _rotate(q, k_cache, v_cache, _table, lengths):
    table = q[0, 0, :1, :8].expand(16, 8)
    return compat.flash_attn_with_kvcache(q, k_cache.clone(), v_cache.clone(), q, q, None, table, table, lengths)


def _hooked(q, k, v):
    bias = k[0, :, 0, 0]
    return fa3.forward(q, k, v, score_mod=lambda s, b, h, i, j: s + bias[j] * (b + 1))


def _into_out(q, k, v):
    out = torch.empty_like(q)
    fa3.forward(q, k, v, out=out)
    return out


def _dense(device):
    return make_inputs(device, batch=2, queries=40)


# A function of tensors with one result, and what makes its inputs.
CALLS = {
    "dense": (lambda q, k, v: fa3.forward(q, k, v, window_size=[9, 0], softcap=5), _dense),
    "out": (_into_out, _dense),
    "hook": (_hooked, _dense),
    "mask": (lambda q, k, v: fa3.forward(q, k, v, mask=fa3.pack_mask(k[0, :, 0, :40] > 0)), _dense),
    "fp8": (lambda q, k, v: fa3.forward(q.to(FP8), k.to(FP8), fa3.transpose_v(v.to(FP8)), v_descale=0.5), _dense),
    "ragged": (fa3.forward_varlen, lambda device: make_ragged(device, BF16, [30, 9])),
    "paged": (fa3.forward_paged, _paged),
    "append": (_append, _paged),
    "rotary": (_rotate, _paged),
    "merge": (lambda q, k, v: fa3.merge_states([q, k], [v[..., at].mT.float() for at in (0, 1)])[0], _dense),
    "sampling": (lambda q, k, v: sampling.top_k_renorm_probs(q[0, 0].abs(), 5), _dense),
    "gemm": (
        lambda q, k, v, offsets, _: fa3.segment_gemm(q[:, 0], k.permute(1, 2, 0), offsets),
        lambda device: make_ragged(device, BF16, [30, 9]),
    ),
}
every_call = pytest.mark.parametrize(("function", "make"), CALLS.values(), ids=CALLS)


class Tagged(torch.Tensor):
    pass


@every_call
def test_fake_tensors_give_a_fake_result(device, function, make):
    inputs = make(device)
    want = function(*inputs)
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(x) for x in inputs]
        got = function(*fakes)
    assert isinstance(got, FakeTensor)
    assert (got.shape, got.stride(), got.dtype, got.device) == (want.shape, want.stride(), want.dtype, want.device)


@every_call
def test_subclasses(device, function, make):
    inputs = make(device)
    others = [x.flip(-1) if x.is_floating_point() else x.clone() for x in inputs]
    pair = function(*map(TwoTensor, inputs, others))
    assert torch.equal(pair.a, function(*inputs)) and torch.equal(pair.b, function(*others))
    tagged = function(*(x.as_subclass(Tagged) for x in inputs))
    assert type(tagged) is Tagged and torch.equal(tagged, pair.a)


def _jit_trace(function, inputs):
    stored = io.BytesIO()
    torch.jit.save(torch.jit.trace(lambda *x: function(*x), inputs, check_trace=False), stored)
    return torch.jit.load(io.BytesIO(stored.getvalue()))


def _export(function, inputs):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, *x: function(*x)})
    return torch.export.export(module(), tuple(inputs)).module()


TRACERS = {
    "make_fx": lambda function, inputs: make_fx(lambda *x: function(*x))(*inputs),
    "symbolic": lambda function, inputs: make_fx(lambda *x: function(*x), tracing_mode="symbolic")(*inputs),
    "functionalize": lambda function, _: torch.func.functionalize(function),
    "export": _export,
    "jit": _jit_trace,
    "compile": lambda function, _: torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@every_call
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_computes_on_new_inputs(device, function, make, tracer):
    if tracer == "functionalize" and function in (_append, _rotate):
        pytest.skip("torch.func.functionalize takes no custom operator that writes")
    torch.compiler.reset()
    traced, inputs = TRACERS[tracer](function, make(device)), make(device)
    assert torch.equal(traced(*inputs), function(*inputs))


@every_call
@pytest.mark.parametrize("all_mapped", [False, True])
def test_vmap_gives_what_a_loop_does(device, function, make, all_mapped):
    sets = [make(device) for _ in range(3)]
    axes = [
        int(x.is_floating_point()) if all_mapped or index == 0 or function in (_append, _rotate) else None
        for index, x in enumerate(sets[0])
    ]
    sets = [
        [x if axis is not None else first for x, first, axis in zip(each, sets[0], axes, strict=True)] for each in sets
    ]
    stacks = [each[0] if axis is None else torch.stack(each, axis) for *each, axis in zip(*sets, axes, strict=True)]
    assert torch.equal(torch.vmap(function, tuple(axes))(*stacks), torch.stack([function(*each) for each in sets]))


def _loss(q, k, v, sinks, hook):
    options = {"sinks": sinks, "score_mod": lambda s, b, h, i, j: s * (b + 1)} if hook else {}
    out, lse = fa3.forward(q, k, v, causal=True, deterministic=True, return_lse=True, **options)
    return fa3.merge_states([out, out * 2], [lse, lse * 2])[0].float().square().sum() + sinks.sum()


@pytest.mark.parametrize("hook", [False, True], ids=["plain", "hook and sinks"])
def test_grad_and_vmap_inside_each_other(device, hook):
    stacks = [torch.stack(each) for each in zip(*(_dense(device) for _ in range(3)), strict=True)]
    stacks.append(torch.randn(3, 2, device=device))
    leaves = [x.clone().requires_grad_() for x in stacks]
    want = torch.autograd.grad(sum(_loss(*each, hook) for each in zip(*leaves, strict=True)), leaves)

    def loss(*inputs):
        return _loss(*inputs, hook)

    gradient = torch.func.grad(loss, (0, 1, 2, 3))
    for got in (
        [torch.stack(each) for each in zip(*map(gradient, *stacks), strict=True)],
        torch.vmap(gradient)(*stacks),
        torch.func.grad(lambda *x: torch.vmap(loss)(*x).sum(), (0, 1, 2, 3))(*stacks),
        torch.autograd.grad(torch.vmap(loss)(*leaves).sum(), leaves),
    ):
        torch.testing.assert_close(list(got), list(want), rtol=0, atol=1e-5)


def test_jacrev(device):
    q, k, v = make_inputs(device, queries=3, heads=1, dim=8)
    want = torch.func.jacrev(lambda x: reference(x, k, v)[0])(q.double())
    torch.testing.assert_close(
        torch.func.jacrev(lambda x: fa3.forward(x, k, v))(q).double(), want, rtol=0.03, atol=0.02
    )


def test_what_torch_func_cannot_have_is_refused():
    q, k, v = _dense("cpu")
    gradient = torch.func.grad(lambda x: fa3.forward(x, k, v).float().sum())
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.func.grad(lambda x: gradient(x).float().sum())(q)
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(lambda x: fa3.forward(x, k, v), (q,), (q,))


def test_a_subclass_may_come_as_the_gradient(device):
    leaves = [x.requires_grad_() for x in _dense(device)]
    out, douts = fa3.forward(*leaves, deterministic=True), _dense(device)[:2]
    got = torch.autograd.grad(out, leaves, TwoTensor(*douts), retain_graph=True)
    assert all(map(torch.equal, (x.b for x in got), torch.autograd.grad(out, leaves, douts[1])))


def test_lazy_tensors(device):
    q, k, v = _dense(device)
    assert torch.equal(fa3.forward(q, k, v), fa3.forward(q, k, torch._neg_view(-v)))
    assert torch.equal(
        fa3.forward(q * 0, k, v), fa3.forward(torch._efficientzerotensor(q.shape, dtype=BF16, device=device), k, v)
    )


def test_freed_memory_is_refused(device):
    q, k, v = _dense(device)
    fa3.forward(q, k, v)
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="k has no memory"):
        fa3.forward(q, k, v)


def _flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_flops_are_counted(device):
    q, k, v = (
        x.requires_grad_() for x in make_inputs(device, batch=3, queries=20, keys=50, heads=4, kv_heads=2, value_dim=64)
    )
    scores = 3 * 4 * 20 * 50
    assert _flops(lambda: fa3.forward(q, k, v, causal=True)) == 2 * scores * (128 + 64)
    assert _flops(fa3.forward(q, k, v).sum().backward) == 2 * scores * (3 * 128 + 2 * 64)
    ragged = make_ragged(device, BF16, [5, 9], [7, 11])
    assert _flops(lambda: fa3.forward_varlen(*ragged)) == 4 * 128 * 2 * (5 * 7 + 9 * 11)
    assert _flops(lambda: fa3.forward_paged(*_paged(device))) == 4 * 128 * 2 * 3 * (9 + 13)
    assert _flops(lambda: CALLS["gemm"][0](*ragged)) == 2 * 14 * 128 * 18
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(x) for x in ragged]
        assert _flops(lambda: fa3.forward_varlen(*fakes, max_seqlen_q=9, max_seqlen_k=11)) == 4 * 128 * 2 * 2 * 9 * 11


@pytest.mark.parametrize("compiled", [False, True])
def test_numpy_scalars_and_lists(device, compiled):
    inputs = _dense(device)
    tidy = {"causal": True, "window_size": (9, 0), "softcap": 2.0, "softmax_scale": 0.25, "return_lse": True}
    untidy = {
        "causal": np.True_,
        "window_size": [np.int64(9), np.int32(0)],
        "softcap": np.float32(2),
        "softmax_scale": np.float64(0.25),
        "return_lse": np.True_,
        "fp8": np.False_,
        "deterministic": np.True_,
    }

    def attend(*inputs):
        return fa3.forward(*inputs, **untidy)

    got = (make_fx(attend)(*inputs) if compiled else attend)(*inputs)
    assert all(map(torch.equal, got, fa3.forward(*inputs, **tidy)))


@every_call
def test_the_default_dtype_and_device_do_not_matter(device, function, make):
    inputs = make(device)
    want = function(*inputs), fa3.forward(*(x := _dense(device)), fp8=True)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            got = function(*inputs), fa3.forward(*x, fp8=True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, got, want))


def test_a_descale_on_the_host_is_read_in_each_call(device):
    inputs, descale = make_inputs(device, FP8), torch.ones(())
    want = check(*inputs)[0]
    for value in (0.5, 2.0):
        assert torch.equal(fa3.forward(*inputs, v_descale=descale.fill_(value)), want * value)
