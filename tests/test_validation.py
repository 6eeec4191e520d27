"""Bad arguments get an error that names them, before anything runs."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import fa3
from fa3._base.checks import check_device
from support import BF16, FP8, FP16, check, make_inputs


def zeros(*shape, dtype=BF16, device="cpu"):
    return torch.zeros(shape or (2, 8, 4, 64), device=device).to(dtype)


IN_FP8 = {name: zeros(dtype=FP8) for name in "qkv"}
BAD_CALLS = [
    ({"q": [1.0]}, TypeError, "q must be a torch.Tensor, got list"),
    ({"v": None}, TypeError, "v must be a torch.Tensor, got NoneType"),
    ({"k": zeros().to_sparse()}, TypeError, "k must be a dense tensor"),
    ({"q": zeros(8, 4, 64)}, ValueError, r"q must have shape \(batch, seq, heads, dim\), got \(8, 4, 64\)"),
    ({"q": zeros(2, 8, 4, 584)}, ValueError, "q has head dim 584.*1 to 576"),
    ({"v": zeros(2, 8, 4, 0)}, ValueError, "v has head dim 0.*1 to 512"),
    ({"v": zeros(2, 8, 4, 520)}, ValueError, "v has head dim 520.*1 to 512"),
    ({"window_size": 5}, TypeError, r"window_size must be two integers, \(left, right\), got 5"),
    ({"window_size": (1.5, 0)}, TypeError, "window_size must be two integers"),
    ({"window_size": (-2, 0)}, ValueError, r"window_size is \(-2, 0\).*-1 for none"),
    ({"softcap": -1.0}, ValueError, "softcap must be positive, or 0"),
    ({"softcap": math.inf}, ValueError, "softcap must be finite"),
    ({"softcap": None}, TypeError, "softcap must be a float, got NoneType"),
    ({"sinks": [0.0] * 4}, TypeError, "sinks must be a torch.Tensor"),
    ({"sinks": zeros(3)}, ValueError, r"sinks has shape \(3,\).*\(4,\)"),
    ({"sinks": zeros(4, dtype=torch.int32)}, TypeError, "sinks has dtype torch.int32"),
    ({"sinks": zeros(4, device="meta")}, ValueError, "sinks is on meta"),
    ({"mask": zeros(8, 8)}, TypeError, "mask has dtype torch.bfloat16, but must be torch.bool"),
    ({"mask": zeros(8, 9, dtype=torch.bool)}, ValueError, r"mask has shape \(8, 9\).*\(2, 4, 8, 8\)"),
    ({"mask": fa3.pack_mask(zeros(2, 8, 8, dtype=torch.bool))}, ValueError, r"mask has shape \(2, 8, 8\)"),
    ({"mask": zeros(1, 2, 4, 8, 8, dtype=torch.bool)}, ValueError, "mask has shape.*must broadcast"),
    ({"mask": zeros(8, 8, dtype=torch.bool, device="meta")}, ValueError, "mask is on meta"),
    ({"score_mod": 3}, TypeError, "score_mod must be a function"),
    ({"v": zeros(2, 8, 4, 32), "out": zeros()}, ValueError, r"out has shape.*\(2, 8, 4, 32\)"),
    ({"q": zeros(dtype=torch.float32)}, TypeError, "q has dtype torch.float32.*torch.bfloat16"),
    ({"q": zeros(dtype=torch.float8_e5m2)}, TypeError, "q has dtype torch.float8_e5m2.*e4m3fn"),
    ({"k": zeros(dtype=FP16)}, TypeError, "k has dtype torch.float16, but must have q's, torch.bfloat16"),
    ({"v": fa3.transpose_v(zeros(dtype=FP8))}, TypeError, "v has dtype torch.float8_e4m3fn"),
    ({"k": zeros(3, 8, 4, 64)}, ValueError, "k has shape.*batch 2"),
    ({"k": zeros(2, 8, 4, 128)}, ValueError, "k has shape.*head dim 64"),
    ({"v": zeros(2, 9, 4, 64)}, ValueError, r"v has shape \(2, 9, 4, 64\), but must have k's"),
    ({"k": zeros(2, 8, 3, 64), "v": zeros(2, 8, 3, 64)}, ValueError, "k has 3 heads.*divide q's 4"),
    ({"k": zeros(2, 8, 0, 64), "v": zeros(2, 8, 0, 64)}, ValueError, "k has 0 heads"),
    ({"k": zeros(2, 1, 4, 64).expand(2, 2**30 + 1, 4, 64)}, ValueError, "k has 1073741825 tokens; at most"),
    ({"v": zeros(device="meta")}, ValueError, "v is on meta, but must be on q's device, cpu"),
    ({name: zeros(device="meta") for name in "qkv"}, ValueError, "q is on meta; fa3 accepts CUDA and CPU"),
    ({"causal": "yes"}, TypeError, "causal must be True or False, got 'yes'"),
    ({"return_lse": None}, TypeError, "return_lse must be True or False"),
    ({"fp8": 1}, TypeError, "fp8 must be True or False"),
    ({"int8": 0}, TypeError, "int8 must be True or False"),
    ({"int8": True, "fp8": True}, ValueError, "int8=True.*fp8=True.*only one"),
    ({"fast_softmax": True}, ValueError, "fast_softmax=True needs.*fp8=True"),
    ({"softmax_scale": math.nan}, ValueError, "softmax_scale must be finite"),
    ({"softmax_scale": 1e39}, ValueError, "softmax_scale must be finite and at most"),
    ({"softmax_scale": torch.ones(())}, TypeError, "softmax_scale must be a float, got Tensor"),
    ({"q_descale": 2.0}, ValueError, "q_descale is only for torch.float8_e4m3fn inputs"),
    ({"q_descale": 2.0, "fp8": True}, ValueError, "q_descale is only for"),
    (IN_FP8 | {"k_descale": "1"}, TypeError, "k_descale must be a float, got str"),
    (IN_FP8 | {"k_descale": math.inf}, ValueError, "k_descale must be finite"),
    (IN_FP8 | {"q_descale": 1e25, "k_descale": 1e25}, ValueError, r"q_descale \* k_descale must be finite"),
    (IN_FP8 | {"v_descale": torch.ones(4)}, ValueError, r"v_descale has shape \(4,\).*\(2, 4\)"),
    (IN_FP8 | {"v_descale": torch.ones(2, 4).double()}, TypeError, "v_descale has dtype torch.float64.*float32"),
    (IN_FP8 | {"v_descale": torch.ones(2, 4, device="meta")}, ValueError, "v_descale is on meta"),
    (IN_FP8 | {"out": zeros(dtype=FP8)}, TypeError, "out has dtype.*must be torch.bfloat16"),
    ({"out": zeros(2, 9, 4, 64)}, ValueError, "out has shape"),
    ({"out": zeros(device="meta")}, ValueError, "out is on meta"),
    ({"out": zeros(1, 8, 4, 64).expand(2, 8, 4, 64)}, ValueError, "out has strides.*overlap"),
    ({"out": zeros().as_strided((2, 8, 4, 64), (64, 64, 64, 1))}, ValueError, "out has strides.*overlap"),
    ({"out": zeros().requires_grad_()}, NotImplementedError, "out requires a gradient"),
    ({"k": zeros().requires_grad_(), "out": zeros()}, NotImplementedError, "out is given, but an input requires"),
    ({"deterministic": 1}, TypeError, "deterministic must be True or False"),
    ({"precise_gradients": "yes"}, TypeError, "precise_gradients must be True or False"),
    (IN_FP8 | {"v": zeros(dtype=FP8).requires_grad_()}, NotImplementedError, "v requires a gradient"),
    (IN_FP8 | {"sinks": zeros(4).requires_grad_()}, NotImplementedError, "sinks requires a gradient"),
    (IN_FP8 | {"q_descale": torch.ones((), requires_grad=True)}, NotImplementedError, "q_descale requires a gradient"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), BAD_CALLS, ids=[call[2] for call in BAD_CALLS])
@pytest.mark.parametrize("training", [False, True])
def test_forward_refuses(changes, kind, message, training):
    with pytest.raises(kind, match=message):
        fa3.forward(**({name: zeros().requires_grad_(training) for name in "qkv"} | changes))


def offsets(*values, **options):
    return torch.tensor(values, **({"dtype": torch.int32} | options))


BAD_RAGGED_CALLS = [
    ({"q": zeros()}, ValueError, r"q must have shape \(tokens, heads, dim\), got \(2, 8, 4, 64\)"),
    ({"k": zeros(8, 4, 32)}, ValueError, "k has shape.*q's head dim 64"),
    ({"v": zeros(9, 4, 64)}, ValueError, "v has shape"),
    ({"v": fa3.transpose_v(zeros(dtype=FP8))}, TypeError, "v must be a torch.Tensor, got TransposedV"),
    ({"cu_seqlens_q": [0, 8]}, TypeError, "cu_seqlens_q must be a torch.Tensor"),
    ({"cu_seqlens_k": offsets(0, 3, 8).long()}, TypeError, "cu_seqlens_k has dtype torch.int64.*int32"),
    ({"cu_seqlens_q": offsets()}, ValueError, r"cu_seqlens_q has shape \(0,\)"),
    ({"cu_seqlens_k": offsets(0, 8)}, ValueError, "cu_seqlens_k has 2 offsets.*3"),
    ({"cu_seqlens_q": offsets(0, 3, 8, device="meta")}, ValueError, "cu_seqlens_q is on meta"),
    ({"max_seqlen_q": torch.tensor(5)}, TypeError, "max_seqlen_q must be an integer or None, got Tensor"),
    ({"max_seqlen_k": -1}, ValueError, "max_seqlen_k must be at least 0"),
    ({"mask": zeros(3, 1, 5, 5, dtype=torch.bool)}, ValueError, r"mask has shape.*\(2, 4, longest, longest\)"),
    ({"mask": zeros(5, 5, dtype=torch.bool), "max_seqlen_k": 6}, ValueError, r"mask has shape.*longest, 6\)"),
    ({"out": zeros(9, 4, 64)}, ValueError, "out has shape"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), BAD_RAGGED_CALLS, ids=[call[2] for call in BAD_RAGGED_CALLS])
def test_forward_varlen_refuses(changes, kind, message):
    good = {name: zeros(8, 4, 64) for name in "qkv"} | {f"cu_seqlens_{side}": offsets(0, 3, 8) for side in "qk"}
    with pytest.raises(kind, match=message):
        fa3.forward_varlen(**(good | changes))


@pytest.mark.parametrize(
    ("v", "message"),
    [(zeros(), "v has dtype torch.bfloat16"), (zeros(8, 64, dtype=FP8), "v must have shape"), (3, "int")],
)
def test_transpose_refuses(v, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fa3.transpose_v(v)


@pytest.mark.parametrize(
    "options",
    [
        {"dtypes": [torch.float32]},
        {"dtypes": BF16},
        {"head_dims": [513]},
        {"features": ["rotary"]},
        {"jobs": 0},
        {"causal": "both"},
        {"cache_dtype": FP8},
        {"cache_dtype": torch.int8, "features": ["sparse"]},
        {"dtypes": [torch.float16], "cache_dtype": torch.uint8, "features": ["paged"]},
        {"head_dims": [512], "cache_dtype": torch.uint8, "features": ["paged"]},
    ],
)
def test_precompile_refuses(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fa3.precompile(**options)


def test_parameters_are_fine_without_gradients(device):
    inputs = [tensor.requires_grad_() for tensor in make_inputs(device)]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not check(*inputs)[0].requires_grad


def test_forward_mode_gradients_are_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="q requires a gradient"):
        fa3.forward(forward_ad.make_dual(zeros(), zeros()), zeros(), zeros())


def test_autograd_notices_a_write_to_out(device):
    q, k, v = make_inputs(device)
    out = torch.zeros_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * out).sum()
    fa3.forward(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(("name", "capability"), [("NVIDIA A100", (8, 0)), ("NVIDIA B200", (10, 0))])
def test_other_gpus_are_refused(monkeypatch, name, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    with pytest.raises(RuntimeError, match=f"q is on cuda:99.*{name}.*Hopper"):
        check_device("q", torch.device("cuda:99"))
