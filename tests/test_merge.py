"""merge_states."""

import math

import pytest
import torch

import fa3
from support import BF16, FP16, TOLERANCE, error, make_inputs, reference, run_under_memcheck


def states(q, k, v, cuts):
    parts = [
        reference(q, keys, values)
        for keys, values in zip(k.tensor_split(cuts, 1), v.tensor_split(cuts, 1), strict=True)
    ]
    return [out for out, _ in parts], [lse.float() for _, lse in parts]


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", [128, 75])
@pytest.mark.parametrize("cuts", [[], [0, 1, 200, 200], list(range(5, 205, 5))], ids=["one", "five", "many"])
@pytest.mark.parametrize("data", ["noise", "biased", "spiky"])
def test_gives_attention_over_all_the_keys(device, dtype, dim, cuts, data):
    inputs = make_inputs(device, batch=2, queries=37, keys=300, heads=3, dim=dim, data=data)
    outs, lses = states(*inputs, cuts)
    outs = [out.to(dtype).masked_fill(lse.mT.isinf()[..., None], math.nan) for out, lse in zip(outs, lses, strict=True)]
    (out, lse), (want, want_lse) = fa3.merge_states(outs, lses), reference(*inputs)
    assert out.dtype == dtype and out.is_contiguous() and error(out, want) < TOLERANCE.get(dtype, 1e-5)
    torch.testing.assert_close(lse.double(), want_lse, atol=1e-5, rtol=1e-6)
    for forms in ((torch.stack(outs), torch.stack(lses)), (outs, torch.stack(lses))):
        torch.testing.assert_close(fa3.merge_states(*forms), (out, lse))
    ragged = fa3.merge_states([part[1] for part in outs], [part[1] for part in lses])
    torch.testing.assert_close(ragged, (out[1], lse[1]))


def test_merges_what_forward_returns(device):
    q, k, v = make_inputs(device, keys=500)
    parts = [
        fa3.forward(q, k[:, :300], v[:, :300], return_lse=True),
        fa3.forward(q, k[:, 300:], v[:, 300:], causal=True, return_lse=True),
    ]
    assert error(fa3.merge_states(*zip(*parts, strict=True))[0], reference(q, k, v, causal=True)[0]) < TOLERANCE[BF16]


def test_rows_with_no_keys_and_extreme_lses(device):
    outs = torch.tensor([1.0, 3.0], device=device).view(2, 1, 1, 1).repeat(1, 3, 1, 8)
    lses = torch.tensor([[-math.inf, 1e30, -1e30], [-math.inf, 1e30, -math.inf]], device=device).view(2, 1, 3)
    out, lse = fa3.merge_states(outs, lses)
    assert out[:, 0, 0].tolist() == [0, 2, 1] and torch.equal(lse, lses[0])
    assert fa3.merge_states(outs[:, :0], lses[..., :0])[0].shape == (0, 1, 8)


OUT, LSE = torch.zeros(2, 5, 3, 8), torch.zeros(2, 3, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        (None, [LSE], "outs must be a list of tensors or a stacked tensor, got NoneType"),
        ([], [], "outs has no parts"),
        ([OUT, 1], [LSE] * 2, r"outs\[1\] must be a torch.Tensor"),
        ([OUT, OUT.half()], [LSE] * 2, r"outs\[1\] has .*float16.*must have outs\[0\]'s"),
        ([OUT[0, 0]], [LSE], r"outs has parts of shape \(3, 8\)"),
        ([OUT.double()], [LSE], "outs has dtype torch.float64"),
        ([OUT], [LSE.half()], "lses has dtype torch.float16"),
        ([OUT], [LSE.mT], r"lses has parts and shape \(1, 2, 5, 3\), but must have \(1, 2, 3, 5\)"),
        ([OUT] * 2, [LSE], "lses has parts and shape"),
        ([OUT], [LSE.to("meta")], "lses is on meta"),
    ],
)
def test_refuses(outs, lses, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fa3.merge_states(outs, lses)


@pytest.mark.gpu
@pytest.mark.slow
def test_memcheck_is_clean():
    code = "import torch, fa3; fa3.merge_states(torch.ones(3, 7, 5, 12).cuda(), torch.ones(3, 5, 7).cuda())[0].cpu()"
    run_under_memcheck("-c", code)
