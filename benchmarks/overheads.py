"""Measures what a call costs besides its kernel: host time, first-call time, memory and the passes before FP8."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import fa3
from fa3._kernels.quantize import run_quantize

from .feature_cases import GROUPS
from .measure import has_hopper
from .report import table
from .shapes import FP8, Shape
from .timing import Burst, race

_FIRST_CALL = """
import os, time, torch, fa3
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
x = torch.zeros(1, 128, 1, 128, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
start = time.perf_counter()
fa3.forward(x, x, x, causal=True)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def host_microseconds() -> dict[str, float]:
    """The tensors are tiny, so that the GPU keeps up; and they alternate, so that no address stays the same."""
    sets = [Shape(1, 128, 4, 4, 128, True).random_inputs(torch.bfloat16) for _ in range(2)]
    heads_first = [[tensor.transpose(1, 2) for tensor in inputs] for inputs in sets]
    narrow = [[tensor.to(FP8) for tensor in inputs] for inputs in sets]
    transposed = [fa3.transpose_v(inputs[2]) for inputs in narrow]
    flat, offsets = [[tensor[0] for tensor in inputs] for inputs in sets], torch.tensor([0, 50, 128]).int().cuda()
    alibi = {"score_mod": GROUPS["hooks"]("cuda")[0].options["score_mod"]}
    calls: dict[str, Callable[[int], object]] = {
        "fa3, BF16": lambda i: fa3.forward(*sets[i], causal=True),
        "torch SDPA, BF16": lambda i: torch.nn.functional.scaled_dot_product_attention(
            heads_first[i][0], heads_first[i][1], heads_first[i][2], is_causal=True
        ),
        "fa3, FP8 with V transposed": lambda i: fa3.forward(narrow[i][0], narrow[i][1], transposed[i], causal=True),
        "fa3, FP8 with a plain V": lambda i: fa3.forward(*narrow[i], causal=True),
        "fa3, fp8=True": lambda i: fa3.forward(*sets[i], causal=True, fp8=True),
        "fa3, ragged": lambda i: fa3.forward_varlen(flat[i][0], flat[i][1], flat[i][2], offsets, offsets, causal=True),
        "fa3, ALiBi": lambda i: fa3.forward(*sets[i], causal=True, **alibi),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(15):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for count in range(100):
                call(count % 2)
            samples[name].append((time.perf_counter() - start) / 100 * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def first_call_seconds() -> list[float]:
    """In a new process on one core: with an empty cache, then with the cache that this left."""
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, "-c", _FIRST_CALL], os.environ | {"FA3_CACHE_DIR": folder}
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def extra_bytes() -> int:
    inputs = Shape(2, 8448, 16, 16, 128, True).random_inputs(torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    _outputs = fa3.forward(*inputs, causal=True, return_lse=True)
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def bandwidth_lines(head_dim: int) -> list[list[str]]:
    q, k, v = Shape(2, 8448, 2048 // head_dim, 2048 // head_dim, head_dim, False).random_inputs(torch.bfloat16)
    narrow, all_three = v.to(FP8), torch.stack((q, k, v))
    passes = {  # with the bytes that each moves for an element of V
        "transpose_v": (lambda: fa3.transpose_v(narrow)._data, 2),
        "a copy of the same V": (narrow.clone, 2),
        "the fp8=True pre-pass": (lambda: run_quantize(q, k, v, None, 1.0).means, 9),
        "a plain cast of Q, K and V": (lambda: all_three.to(FP8), 9),
    }
    timed = race({name: Burst(call) for name, (call, _) in passes.items()})
    return [
        [f"{name}, head dim {head_dim}", f"{ms * 1000:.1f} us, {passes[name][1] * v.numel() / ms / 1e9:.2f} TB/s"]
        for name, ms in timed.items()
    ]


def main() -> None:
    if not has_hopper():
        sys.exit("These measurements need a Hopper GPU.")
    lines = [[f"host time of an eager call: {name}", f"{us:.1f} us"] for name, us in host_microseconds().items()]
    compiling, cached = first_call_seconds()
    lines += [["first call, compiling", f"{compiling:.2f} s"], ["first call, from the disk cache", f"{cached:.3f} s"]]
    lines += [["memory beyond the outputs", f"{extra_bytes()} bytes"]]
    lines += [line for head_dim in (64, 128, 256) for line in bandwidth_lines(head_dim)]
    print(table([torch.cuda.get_device_name(), ""], lines))


if __name__ == "__main__":
    main()
