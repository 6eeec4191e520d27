"""The float64 reference, and what the tests share."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fa3

ROOT = Path(__file__).parents[1]
BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
TOLERANCE = {BF16: 0.005, FP16: 0.001, FP8: 0.03}

all_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16, FP8], ids=["bf16", "fp16", "fp8"])
both_widths = pytest.mark.parametrize("dtype", [BF16, FP8], ids=["bf16", "fp8"])
all_head_dims = pytest.mark.parametrize("dim", [64, 128, 256])
both_masks = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def reference(q, k, v, causal=False, softmax_scale=None):
    """The output and the LSE, by the definition."""
    q, k, v = (tensor.double().transpose(1, 2) for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], dim=1) for tensor in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale)
    if causal:
        queries, keys = scores.shape[2:]
        visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        scores.masked_fill_(~visible, -math.inf)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2), scores.logsumexp(-1)


def draw(shape, device, data="noise"):
    values = torch.randn(shape, device=device)
    if data == "biased":
        values += 1
    if data == "spiky":
        values += 10 * torch.randn_like(values) * (torch.rand_like(values) < 0.001)
    return values


def make_inputs(device, dtype=BF16, *, batch=1, queries=200, keys=None, heads=2, kv_heads=None, dim=128, data="noise"):
    kv_shape = (batch, queries if keys is None else keys, kv_heads or heads, dim)
    return [draw(shape, device, data).to(dtype) for shape in ((batch, queries, heads, dim), kv_shape, kv_shape)]


def full(value, length, device, dtype=BF16, dim=128):
    return torch.full((1, length, 1, dim), float(value), device=device).to(dtype)


def poisoned_like(q):
    return torch.full(q.shape, math.nan, dtype=BF16 if q.dtype == FP8 else q.dtype, device=q.device)


def error(got, want):
    return float((got.double() - want).norm() / want.norm().clamp(min=1e-300))


def check(q, k, v, *, causal=False, softmax_scale=None, tolerance=None, **options):
    """Runs forward into a poisoned output and compares it, and the LSE, with the reference."""
    options.setdefault("out", poisoned_like(q))
    want, want_lse = reference(q, k, v, causal, softmax_scale)
    out, lse = fa3.forward(q, k, v, causal=causal, softmax_scale=softmax_scale, return_lse=True, **options)
    tolerance = tolerance or TOLERANCE[q.dtype]
    assert error(out, want) < tolerance
    # The norm over everything could hide one wrong row, or one wrong head.
    row_errors = (out.double() - want).norm(dim=3)
    assert (row_errors <= 6 * tolerance * (want.norm(dim=3) + want.norm(dim=3).mean())).all()
    assert torch.equal(lse.isinf(), want_lse.isinf())
    if not options.get("fp8"):
        # An FP8 row may be summed from rounded weights, each up to 1/16 off; its scores are summed in 14 bits.
        slack = {"atol": 0.1, "rtol": 1e-3} if q.dtype == FP8 else {"atol": 1e-4, "rtol": 1e-5}
        torch.testing.assert_close(lse.double(), want_lse, **slack)
    return out, lse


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
