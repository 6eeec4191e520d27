"""The float64 reference, and what the tests share."""

import itertools
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fa3
from fa3._hooks.lower import lower
from fa3._hooks.record import record

ROOT = Path(__file__).parents[1]
BF16, FP16, FP8, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2
TOLERANCE = {BF16: 0.005, FP16: 0.001, FP8: 0.03}
INT8_TOLERANCE = 0.02
QUANTIZED_TOLERANCE = 0.05  # rounding V and the weights costs 2.7% each, and Q and K 1.3% together
_LSE_SLACK = (1e-4, 1e-5)  # absolute and relative
# An FP8 row may be summed from rounded weights, each up to 1/16 off; its scores are summed in 14 bits.
FP8_LSE_SLACK = (0.1, 1e-3)
FEATURES = ("causal", "softmax_scale", "window_size", "softcap", "sinks", "mask", "bias", "score_mod", "weight_factors")

all_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16, FP8], ids=["bf16", "fp16", "fp8"])
both_widths = pytest.mark.parametrize("dtype", [BF16, FP8], ids=["bf16", "fp8"])
all_paths = pytest.mark.parametrize(
    ("dtype", "fp8"), [(BF16, False), (FP8, False), (BF16, True)], ids=["bf16", "fp8", "quantized"]
)
all_head_dims = pytest.mark.parametrize("dim", [64, 128, 256])
both_masks = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def scores_of(q, k, causal=False, softmax_scale=None, *, first_batch=0, dtype=torch.float64, **features):
    """As (batch, head, query, key). Hidden ones are minus infinity."""
    q, k = (tensor.to(dtype).transpose(1, 2) for tensor in (q, k))
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    scores = q @ k.mT * (q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale)
    batch, head, query, key = (
        torch.arange(size, device=q.device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(scores.shape)
    )
    if cap := features.get("softcap"):
        scores = cap * (scores / cap).tanh()
    if (bias := features.get("bias")) is not None:
        scores = scores + bias.to(dtype)
    if score_mod := features.get("score_mod"):
        scores = (score_mod(scores, batch + first_batch, head, query, key) + torch.zeros_like(scores)).to(dtype)
    ahead, (left, right) = key - query - (k.shape[2] - q.shape[2]), features.get("window_size", (-1, -1))
    hidden = (causal & (ahead > 0)) | ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
    scores = scores.masked_fill(hidden, -math.inf)
    if (mask := features.get("mask")) is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    return scores


def reference(q, k, v, causal=False, softmax_scale=None, *, first_batch=0, dtype=torch.float64, **features):
    """The output and the LSE, by the definition."""
    scores = scores_of(q, k, causal, softmax_scale, first_batch=first_batch, dtype=dtype, **features)
    v = v.to(dtype).transpose(1, 2).repeat_interleave(q.shape[2] // v.shape[2], dim=1)
    if (sinks := features.get("sinks")) is not None:
        scores = torch.cat([scores, sinks.to(dtype)[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)  # which keeps NaN out of the gradients
    weights, lse = scores.softmax(-1).masked_fill(empty, 0), scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)
    weights = weights[..., : k.shape[1]]
    if (factors := features.get("weight_factors")) is not None:  # dropout's, for the whole batch
        weights = weights * factors[first_batch:][: len(q), :, : q.shape[1], : k.shape[1]].to(dtype)
    return (weights @ v).transpose(1, 2), lse


def ragged_reference(q, k, v, cu_seqlens_q, cu_seqlens_k, mask=None, bias=None, **features):
    out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=torch.float64)
    lse = out.new_full((q.shape[1], len(q)), -math.inf)
    spans = ([slice(*pair) for pair in itertools.pairwise(each.tolist())] for each in (cu_seqlens_q, cu_seqlens_k))
    requests = features["causal"] if torch.is_tensor(features.get("causal")) else None
    for index, (rows, keys) in enumerate(zip(*spans, strict=True)):
        for name, tensor in (("mask", mask), ("bias", bias)):
            if tensor is not None:
                planes = tensor[(None,) * (4 - tensor.ndim)]
                features[name] = planes[index % len(planes), :, : rows.stop - rows.start, : keys.stop - keys.start]
        if requests is not None:
            features["causal"] = bool(requests[index])
        part, part_lse = reference(q[None, rows], k[None, keys], v[None, keys], first_batch=index, **features)
        out[rows], lse[:, rows] = part[0], part_lse[0]
    return out, lse


def chunk_mask(queries, keys, chunk, device):
    """Of upstream's attention_chunk."""
    positions = torch.arange(keys - queries, keys, device=device)
    return positions[:, None] // chunk == torch.arange(keys, device=device) // chunk if chunk else None


def draw(shape, device, data="noise"):
    values = torch.randn(shape, device=device)
    if data == "biased":
        values += 1
    if data == "spiky":
        values += 10 * torch.randn_like(values) * (torch.rand_like(values) < 0.001)
    return values


def make_inputs(
    device,
    dtype=BF16,
    *,
    batch=1,
    queries=200,
    keys=None,
    heads=2,
    kv_heads=None,
    dim=128,
    value_dim=None,
    data="noise",
):
    kv_shape = (batch, queries if keys is None else keys, kv_heads or heads)
    shapes = ((batch, queries, heads, dim), (*kv_shape, dim), (*kv_shape, value_dim or dim))
    return [draw(shape, device, data).to(dtype) for shape in shapes]


def offsets_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def make_ragged(device, dtype, q_lengths, k_lengths=None, **sizes):
    """The five arguments of forward_varlen."""
    k_lengths = k_lengths or q_lengths
    inputs = make_inputs(device, dtype, queries=sum(q_lengths), keys=sum(k_lengths), **sizes)
    return [*(tensor[0] for tensor in inputs), offsets_of(q_lengths, device), offsets_of(k_lengths, device)]


def full(value, length, device, dtype=BF16, dim=128):
    return torch.full((1, length, 1, dim), float(value), device=device).to(dtype)


def poisoned_like(q, value_dim=None, dtype=None):
    shape = (*q.shape[:-1], value_dim or q.shape[-1])
    return torch.full(shape, math.nan, dtype=dtype or (BF16 if q.itemsize == 1 else q.dtype), device=q.device)


def error(got, want):
    return float(((got.double() - want).norm() / want.norm().clamp(min=1e-300)).detach())


def compare(got, wanted, tolerance, lse_slack=_LSE_SLACK, softcap=None):
    (out, lse), (want, want_lse) = got, wanted
    assert error(out, want) < tolerance
    # The norm over everything could hide one wrong row, or one wrong head.
    row_errors = (out.double() - want).norm(dim=-1)
    assert (row_errors <= 6 * tolerance * (want.norm(dim=-1) + want.norm(dim=-1).mean())).all()
    assert torch.equal(lse.isinf(), want_lse.isinf())
    if lse_slack:
        tanh_error = 2**-11 if softcap else 0
        torch.testing.assert_close(lse.double(), want_lse, atol=lse_slack[0], rtol=lse_slack[1] + tanh_error)


def for_fa3(options):
    """The reference alone takes `weight_factors`. `given_mask` is the `mask` in another form."""
    own = {name: value for name, value in options.items() if name not in ("weight_factors", "given_mask")}
    return own | {"mask": options["given_mask"]} if "given_mask" in options else own


def check(q, k, v, *offsets, tolerance=None, **options):
    """Runs forward or forward_varlen into a poisoned output, and compares it and the LSE with the reference."""
    options.setdefault("out", poisoned_like(q, v.shape[-1]))
    features = {name: value for name, value in options.items() if name in FEATURES}
    options = for_fa3(options)
    want, want_lse = (ragged_reference if offsets else reference)(q, k, v, *offsets, **features)
    out, lse = (fa3.forward_varlen if offsets else fa3.forward)(q, k, v, *offsets, return_lse=True, **options)
    quantized = options.get("int8") or (options.get("fp8") and q.dtype != FP8)
    tolerance = tolerance or (
        INT8_TOLERANCE if options.get("int8") else QUANTIZED_TOLERANCE if quantized else TOLERANCE[q.dtype]
    )
    lse_slack = None if quantized else FP8_LSE_SLACK if q.dtype == FP8 else _LSE_SLACK
    compare((out, lse), (want, want_lse), tolerance, lse_slack, options.get("softcap"))
    return out, lse


class OperatorCalls(TorchDispatchMode):
    """Keeps the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fa3":
            self.seen.append((operator, args))
        return operator(*args, **kwargs or {})


def opcheck(work):
    """Runs PyTorch's checks on each call of an operator that `work` makes."""
    with OperatorCalls() as calls:
        work()
    assert calls.seen
    for operator, args in calls.seen:
        torch.library.opcheck(operator, args)


def hook_steps(score_mod):
    text, tensors = record(score_mod, torch.empty(0))
    return lower(text, tuple((tuple(x.shape), x.dtype) for x in tensors)).steps


def start_python(*arguments, cwd=ROOT, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == status, stdout + stderr
    return stdout, stderr


def run_python(*arguments, status=0, **options):
    return finish(start_python(*arguments, **options), status)


def run_under_memcheck(*arguments):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    # The CUDA bindings probe the driver for functions that it may lack, which would count as errors.
    command = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", sys.executable, *arguments]
    # With PyTorch's caching, a stray access would land in the allocator's own blocks.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout + result.stderr
