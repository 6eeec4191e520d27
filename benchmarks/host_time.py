"""The time that eager calls take on the host, beside SDPA's."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import fa3

from .feature_cases import GROUPS
from .shapes import FP8, Shape

_ROUNDS, _CALLS = 41, 100
SDPA = "torch SDPA"
Calls = dict[str, Callable[[int], object]]  # each takes which of two sets of inputs to use
_sdpa: Any = torch.nn.functional.scaled_dot_product_attention


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _integers(values: Any) -> torch.Tensor:
    return torch.tensor(values, device="cuda", dtype=torch.int32)


def _prefill() -> Calls:
    sets: Any = [Shape(1, 128, 4, 4, 128, True).random_inputs(torch.bfloat16) for _ in range(2)]
    heads_first, narrow, flat = (
        [[change(tensor) for tensor in inputs] for inputs in sets]
        for change in (lambda x: x.transpose(1, 2), lambda x: x.to(FP8), lambda x: x[0])
    )
    transposed: Any = [(q, k, fa3.transpose_v(v)) for q, k, v in narrow]
    ragged: Any = [(*inputs, _integers([0, 50, 128]), _integers([0, 50, 128])) for inputs in flat]
    alibi, out = GROUPS["hooks"]("cuda")[0].options["score_mod"], torch.empty_like(sets[0][0])
    defaults: dict[str, Any] = {"softmax_scale": 128**-0.5, "window_size": (-1, -1), "softcap": 0, "sinks": None}
    return {
        SDPA: lambda i: _sdpa(*heads_first[i], is_causal=True),
        "plain": lambda i: fa3.forward(*sets[i], causal=True),
        "plain, with the defaults spelt out": lambda i: fa3.forward(*sets[i], causal=True, **defaults),
        "into out": lambda i: fa3.forward(*sets[i], causal=True, out=out),
        "window": lambda i: fa3.forward(*sets[i], window_size=(32, 0)),
        "ragged": lambda i: fa3.forward_varlen(*ragged[i], causal=True),
        "ALiBi hook": lambda i: fa3.forward(*sets[i], causal=True, score_mod=alibi),
        "FP8, V transposed": lambda i: fa3.forward(*transposed[i], causal=True),
        "FP8, plain V": lambda i: fa3.forward(*narrow[i], causal=True),
        "int8=True": lambda i: fa3.forward(*sets[i], causal=True, int8=True),
        "fp8=True": lambda i: fa3.forward(*sets[i], causal=True, fp8=True),
    }


def _decode() -> Calls:
    """Each has enough keys to be split. The paged call and the longest growing ones then have a second launch."""
    q, (k_cache, v_cache) = [_random(1, 1, 8, 128) for _ in range(2)], _random(2, 32, 16, 2, 128)
    table, lengths = _integers([list(range(32))]), _integers([500])
    # No length comes twice. The views are made beforehand, as a model would have made them for SDPA too.
    k, v = _random(2, 1, 512 + (_ROUNDS + 1) * _CALLS, 2, 128)
    growing = iter([(k[:, :keys], v[:, :keys]) for keys in range(512, k.shape[1])])
    numbers = itertools.count(1000)
    fixed: Any = (k[:, :512], v[:, :512])
    return {
        "paged decode": lambda i: fa3.forward_paged(q[i], k_cache, v_cache, table, lengths),
        "decode with a growing key length": lambda i: fa3.forward(q[i], *next(growing)),
        "decode with a new scale": lambda i: fa3.forward(q[i], *fixed, softmax_scale=1 / next(numbers)),
        "decode, checked and planned anew": lambda i: fa3.forward(q[i], *fixed, window_size=(next(numbers), 0)),
    }


def _steps(tokens: int) -> Calls:
    ours: Any = [[_random(1, tokens, 4, 128).requires_grad_() for _ in "qkv"] for _ in range(2)]
    theirs = [[x.detach().transpose(1, 2).requires_grad_() for x in inputs] for inputs in ours]
    dout = _random(1, tokens, 4, 128)
    their_dout, step = dout.transpose(1, 2), f"forward and backward, {tokens} tokens"
    return {
        f"{SDPA}, {step}": lambda i: torch.autograd.grad(_sdpa(*theirs[i], is_causal=True), theirs[i], their_dout),
        step: lambda i: torch.autograd.grad(fa3.forward(*ours[i], causal=True), ours[i], dout),
    }


def host_microseconds() -> dict[str, float]:
    """The tensors are tiny, so that the GPU keeps up; and they alternate, so that no address stays the same."""
    calls = _prefill() | _decode() | _steps(128) | _steps(256)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + _ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for count in range(_CALLS):
                call(count % 2)
            samples[name].append((time.perf_counter() - start) / _CALLS * 1e6)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def host_lines() -> list[list[str]]:
    timed = host_microseconds()
    lines, baseline = [], timed[SDPA]
    for name, us in timed.items():
        baseline = us if name.startswith(SDPA) else baseline  # each is compared with the SDPA before it
        lines.append([name, f"{us:.1f} us", f"{us / baseline:.2f}x"])
    return lines
