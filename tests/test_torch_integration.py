"""fa3.integrations.torch. Without a GPU, the operators that SDPA would choose on one are served on the CPU."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fa3
from fa3._attention.run import Forward
from fa3.integrations.torch import activate, deactivate
from stand_in import forget_plans
from support import BF16, FP16, TOLERANCE, error, make_inputs, make_ragged, ragged_reference, reference

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="needs PyTorch 2.9")


class DeclinedError(Exception):
    pass


class NoKernel:
    def call_boxed(self, *_, **__):
        raise DeclinedError


def cpu_kernel(operator, key, get_kernel=getattr(torch.library, "get_kernel", None)):  # noqa: B008
    return get_kernel(operator, key) if operator is aten.scaled_dot_product_attention.default else NoKernel()


@pytest.fixture
def served(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("fa3.integrations.torch._DISPATCH_KEY", "CPU")
        monkeypatch.setattr("fa3.integrations._aten.is_hopper", lambda _: True)
        monkeypatch.setattr("torch.library.get_kernel", cpu_kernel)
    yield device
    deactivate()


def test_activating_where_pytorch_lacks_the_kernels_changes_nothing(monkeypatch):
    """As in a build without CUDA. No build has the flash and cuDNN operators for the CPU."""
    monkeypatch.setattr("fa3.integrations.torch._DISPATCH_KEY", "CPU")
    q, k, v = torch.randn(3, 1, 2, 9, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    with activate():
        assert torch.equal(torch.nn.functional.scaled_dot_product_attention(q, k, v), expected)


def fa3_kernels(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.name == "fa3_kernel" for event in profile.events())


def heads_first(device, dtype=BF16, contiguous=False, **sizes):
    inputs = (x.transpose(1, 2) for x in make_inputs(device, dtype, batch=2, data="spiky", **sizes))
    return [(x.contiguous() if contiguous else x).detach().requires_grad_() for x in inputs]


def check_with_gradients(attend, inputs, exact):
    """Returns the output and the gradients."""
    out, leaves = attend(*inputs), [x.detach().double().requires_grad_() for x in inputs]
    dout, want = torch.randn_like(out), exact(*leaves)
    found = (out.detach(), *torch.autograd.grad(out, inputs, dout))
    for got, wanted in zip(found, (want.detach(), *torch.autograd.grad(want, leaves, dout.double())), strict=True):
        assert error(got, wanted) < 2 * TOLERANCE[out.dtype]
    return found


def top_left(causal, scale=None):
    def attend(q, k, v):
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril() if causal else None
        return reference(*(x.transpose(1, 2) for x in (q, k, v)), False, scale, mask=mask)[0].transpose(1, 2)

    return attend


lengths = pytest.mark.parametrize(("queries", "keys"), [(200, 200), (70, 200), (200, 70)])


@lengths
@pytest.mark.parametrize(("causal", "contiguous"), [(False, True), (True, False), (True, True)])
def test_the_cudnn_operator_aligns_top_left_and_keeps_strides(served, queries, keys, causal, contiguous):
    inputs = heads_first(served, contiguous=contiguous, queries=queries, keys=keys, heads=4, kv_heads=2)

    def attend(*inputs):
        return aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, causal, scale=0.1)[0]

    with activate():
        found = check_with_gradients(attend, inputs, top_left(causal, 0.1))
    assert [x.stride() for x in found] == [x.stride() for x in (inputs[0], *inputs)]


@lengths
def test_the_flash_operator_aligns_bottom_right(served, queries, keys):
    inputs = [x.transpose(1, 2) for x in heads_first(served, FP16, contiguous=True, queries=queries, keys=keys)]

    def attend(*inputs):
        return aten._flash_attention_forward(*inputs, None, None, queries, keys, 0.0, True, False)[0]

    with activate():
        found = check_with_gradients(attend, inputs, lambda *x: reference(*x, True)[0])
    assert [x.stride() for x in found] == [x.stride() for x in (inputs[0], *inputs)]


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 3)])
@pytest.mark.parametrize("compiled", [False, True])
def test_varlen_attn(served, window, compiled):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    *inputs, q_offsets, k_offsets = make_ragged(served, BF16, [50, 1, 130], [70, 9, 130])

    def attend(*inputs):
        return varlen.varlen_attn(*inputs, q_offsets, k_offsets, 130, 130, window_size=window)

    def check():
        check_with_gradients(
            torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend,
            [x.requires_grad_() for x in inputs],
            lambda *x: ragged_reference(*x, q_offsets, k_offsets, window_size=window)[0],
        )

    with activate():
        assert check() is None if served == "cpu" else fa3_kernels(check) >= 4


def test_the_ragged_cudnn_operators(served):
    q, k, v, *offsets = make_ragged(served, BF16, [50, 130])
    with activate():
        out, lse, *_, seed, _, _ = aten._cudnn_attention_forward(q, k, v, None, *offsets, 130, 130, True)
        found = aten._cudnn_attention_backward(out, q, k, v, out, lse, seed, seed, None, *offsets, 130, 130, 0.0, False)
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    want = ragged_reference(*leaves, *offsets)[0]
    for got, wanted in zip(
        (out, *found), (want.detach(), *torch.autograd.grad(want, leaves, out.double())), strict=True
    ):
        assert error(got, wanted) < 2 * TOLERANCE[BF16]


def test_switching_on_and_off(served):
    def is_active():
        return torch._C._dispatch_dump("aten::_flash_attention_forward") != before

    before = torch._C._dispatch_dump("aten::_flash_attention_forward")
    with pytest.raises(KeyError), activate():
        with activate():
            assert is_active()
        assert is_active()
        raise KeyError
    assert not is_active()
    first = activate()
    deactivate(), deactivate()
    second = activate()
    first.remove()
    assert is_active()
    second.remove()
    assert not is_active()


@pytest.mark.parametrize("device", ["cpu"])
def test_what_is_declined(served):
    q, k, v = make_inputs(served, queries=8)
    with activate():
        for call in (
            lambda: aten._flash_attention_forward(q, k, v, None, None, 8, 8, 0.1, False, False),
            lambda: aten._flash_attention_forward(q, k, v, None, None, 8, 8, 0.0, False, False, alibi_slopes=q),
            lambda: aten._scaled_dot_product_cudnn_attention(q, k, v, q, True, 0.0, True),
            lambda: aten._scaled_dot_product_cudnn_attention(q.float(), k.float(), v.float(), None, True),
        ):
            with pytest.raises(DeclinedError):
                call()


@pytest.fixture
def our_calls(monkeypatch):
    forget_plans()
    calls, run = [], Forward.run
    monkeypatch.setattr(Forward, "run", lambda *each: calls.append(each[2]) or run(*each))
    return calls


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("queries", "causal", "masked"), [(200, True, False), (1, False, False), (1, False, True), (70, False, True)]
)
@pytest.mark.parametrize("contiguous", [False, True])
def test_eager_inference_takes_the_short_cut(served, our_calls, mode, queries, causal, masked, contiguous):
    q, k, v = heads_first(served, contiguous=contiguous, queries=queries, keys=200, heads=4, kv_heads=2)
    mask = torch.rand(2, 1, queries, 200, device=served) < 0.5 if masked else None
    with mode(), activate():
        out = sdpa(q, k, v, mask, is_causal=causal, scale=0.1, enable_gqa=True)
        want = reference(*(x.transpose(1, 2) for x in (q, k, v)), causal, 0.1, mask=mask)[0].transpose(1, 2)
    assert len(our_calls) == 1 and not our_calls[0].return_lse
    assert error(out, want) < TOLERANCE[BF16] and out.squeeze().stride() == q.squeeze().stride()


@pytest.mark.parametrize("device", ["cpu"])
@torch.no_grad()
def test_the_short_cut_tells_calls_apart(served, stand_in):
    q, k, v = heads_first("cpu", queries=3, keys=3)
    calls = [{}, {"scale": 0.5}, {"is_causal": True}, {"attn_mask": torch.ones(3, 3, dtype=torch.bool)}]
    with activate():
        for options in calls * 2:
            sdpa(q, k, v, **options)
    found = [
        (x.params["score_scale"], x.params.get("window_right"), "mask.bits" in x.params)
        for x in stand_in.launches
        if x.program.shared_bytes
    ]
    assert found[:4] == found[4:] and len(set(found)) == 4


@torch.no_grad()
def test_the_short_cut_leaves_broadcasts_and_errors_to_pytorch(served):
    q, k, v = heads_first(served, queries=70, keys=200, heads=4, kv_heads=2)
    calls = (
        lambda: sdpa(q, k[:1], v[:1], enable_gqa=True),
        lambda: sdpa(q, k[:, :1], v[:, :1]),
        lambda: sdpa(q[0], k[0], v[0], enable_gqa=True),
        lambda: sdpa(q, k, v, is_causal=True, enable_gqa=True),
    )
    wanted = [call() for call in calls]
    with activate():
        torch.testing.assert_close([call() for call in calls], wanted, atol=0.05, rtol=0.02)
        with pytest.raises(RuntimeError):
            sdpa(q, k, v)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_sdpa_compiles_while_active(served, mode):
    inputs = heads_first(served)
    torch.compiler.reset()
    with mode(), activate():
        out = torch.compile(lambda *x: sdpa(*x, is_causal=True) * 1, fullgraph=True)(*inputs)
        assert error(out, top_left(True)(*inputs)) < TOLERANCE[BF16]


@pytest.mark.gpu
@lengths
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("backend", [None, SDPBackend.FLASH_ATTENTION])
def test_sdpa_runs_our_kernels(queries, keys, causal, backend):
    inputs = heads_first("cuda", queries=queries, keys=keys, heads=4, kv_heads=2)

    def check():
        check_with_gradients(lambda *x: sdpa(*x, is_causal=causal, enable_gqa=True), inputs, top_left(causal))

    backends = [backend] if backend and (queries == keys or not causal) else None
    with activate(), sdpa_kernel(backends) if backends else torch.enable_grad():
        assert fa3_kernels(check) >= 4  # the forward, and the backward's three
    assert fa3_kernels(check) == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [{"dim": 192, "value_dim": 128}, {"dim": 72}, {"dim": 20}, {"queries": 1, "keys": 999}], ids=str
)
def test_sdpa_on_other_shapes(sizes):
    inputs = heads_first("cuda", contiguous=True, **sizes)
    with activate():
        assert fa3_kernels(lambda: check_with_gradients(sdpa, inputs, top_left(False))) >= 4


@pytest.mark.slow
def test_graphs_compiled_after_each_switch_have_gradients(served):
    inputs = heads_first(served, contiguous=True)
    for switch in (activate, deactivate) * 2:
        switch()
        torch.compiler.reset()
        attend = torch.compile(lambda *x: sdpa(*x, is_causal=True) * 1, fullgraph=True, backend="aot_eager")
        check_with_gradients(attend, inputs, top_left(True))


@pytest.mark.gpu
@pytest.mark.slow
def test_a_compiled_graph_follows_the_switch():
    inputs = heads_first("cuda", contiguous=True)
    attend = torch.compile(lambda *x: sdpa(*x, is_causal=True) * 1, fullgraph=True)

    def check():
        check_with_gradients(attend, inputs, top_left(True))

    check()
    with activate():
        assert fa3_kernels(check) >= 4
    assert fa3_kernels(check) == 0


@pytest.mark.gpu
def test_unsupported_calls_get_pytorchs_own_results():
    inputs = heads_first("cuda")
    mask = torch.rand(200, 200, device="cuda") < 0.5

    def with_cudnn_alone():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            sdpa(*inputs).sum().backward()

    for attend in (
        lambda: sdpa(*(x.float() for x in inputs), dropout_p=0.5),
        lambda: sdpa(*(x.float() for x in inputs)),
        lambda: sdpa(*(x.float() for x in inputs), attn_mask=mask),
        sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)(lambda: sdpa(*inputs, dropout_p=0.5)),
    ):
        results = []

        def run(attend=attend, results=results):
            torch.manual_seed(0)
            out = attend()
            results.append((out, *torch.autograd.grad(out.sum(), inputs)))

        run()
        with activate():
            assert fa3_kernels(run) == 0
        torch.testing.assert_close(*results, atol=0.02, rtol=0.02)
    with activate():
        assert fa3_kernels(with_cudnn_alone) == 0


@pytest.mark.parametrize("dtype", [torch.bool, BF16, torch.float32])
def test_masks_are_taken_with_their_gradients(served, our_calls, dtype):
    inputs, mask = heads_first(served, queries=70, keys=200), torch.randn(2, 1, 70, 200, device=served)
    learned = [] if dtype == torch.bool else [mask.to(dtype).requires_grad_()]

    def exact(q, k, v, bias=None):
        options = {"mask": mask > 0} if bias is None else {"bias": bias}
        return reference(*(x.transpose(1, 2) for x in (q, k, v)), **options)[0].transpose(1, 2)

    with activate():
        check_with_gradients(sdpa if learned else lambda *each: sdpa(*each, mask > 0), inputs + learned, exact)
    assert len(our_calls) == 1


def test_the_cudnn_operator_adds_its_bias(served):
    """Compiled graphs hold it."""
    inputs, bias = heads_first(served, queries=70, keys=200), torch.randn(2, 1, 70, 200).to(served, BF16)

    def exact(*each):
        return reference(*(x.transpose(1, 2) for x in each), bias=bias)[0].transpose(1, 2)

    with activate():
        check_with_gradients(
            lambda *each: aten._scaled_dot_product_cudnn_attention(*each, bias, True)[0], inputs, exact
        )


@pytest.mark.parametrize("masked", [False, True])
def test_dropout_keeps_its_mask_for_a_backward_pass_after_deactivating(served, masked):
    inputs, mask = heads_first(served), torch.rand(200, 200, device=served) < 0.5 if masked else None
    torch.manual_seed(1)
    want = fa3.forward(*(x.transpose(1, 2) for x in inputs), mask=mask, dropout_p=0.5).transpose(1, 2)
    with activate():
        torch.manual_seed(1)
        out, again = (sdpa(*inputs, attn_mask=mask, dropout_p=0.5) for _ in range(2))
    assert torch.equal(out, want) and not torch.equal(out, again)
    for got, wanted in zip(*(torch.autograd.grad(each, inputs, again) for each in (out, want)), strict=True):
        assert error(got, wanted.double()) < 0.001


@pytest.mark.gpu
def test_deterministic_algorithms():
    inputs = heads_first("cuda", queries=2048)
    torch.use_deterministic_algorithms(True)
    try:
        with activate():
            first, second = (torch.autograd.grad(sdpa(*inputs).sum(), inputs) for _ in range(2))
            assert fa3_kernels(lambda: sdpa(*inputs)) and math.isfinite(float(first[0].sum()))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
