"""Measures what a call costs besides its kernel: host time, first-call time, memory and the passes before 8 bits."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

import torch

import fa3
from fa3._attention.call import Call
from fa3._attention.choice import choose_forward
from fa3._attention.kernels.quantize import plan_quantize
from fa3._attention.problem import check_call
from fa3._base.plan import PlanBuilder
from fa3._base.spec import Operand, Spec

from .host_time import host_lines
from .launching import planned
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


def _quantize(mode: dict[str, Any], builder: PlanBuilder, q: Operand, k: Operand, v: Operand) -> Spec:
    problem = check_call(Call(q, k, v, **mode))
    plan_quantize(problem, choose_forward(problem, 0, builder.gpu.multiprocessors).variant.tiling.block_keys, builder)
    return builder.new((1,), torch.uint8)  # a Burst wants a result


def bandwidth_lines(head_dim: int) -> list[list[str]]:
    q, k, v = Shape(2, 8448, 2048 // head_dim, 2048 // head_dim, head_dim, False).random_inputs(torch.bfloat16)
    narrow, both = v.to(FP8), torch.stack((k, v))
    passes = {  # with the bytes that each moves for an element of V
        "transpose_v": (lambda: fa3.transpose_v(narrow)._data, 2),
        "a copy of the same V": (narrow.clone, 2),
        "the int8=True pre-pass": (planned(partial(_quantize, {"int8": True}), q, k, v), 3),
        "the fp8=True pre-pass": (planned(partial(_quantize, {"fp8": True}), q, k, v), 6),
        "a plain cast of K and V": (lambda: both.to(FP8), 6),
    }
    timed = race({name: Burst(call) for name, (call, _) in passes.items()})
    return [
        [f"{name}, head dim {head_dim}", f"{ms * 1000:.1f} us, {passes[name][1] * v.numel() / ms / 1e9:.2f} TB/s"]
        for name, ms in timed.items()
    ]


def main() -> None:
    if not has_hopper():
        sys.exit("These measurements need a Hopper GPU.")
    print(table([f"Host time on {torch.cuda.get_device_name()}", "A call", "Against SDPA"], host_lines()), end="\n\n")
    compiling, cached = first_call_seconds()
    lines = [["first call, compiling", f"{compiling:.2f} s"], ["first call, from the disk cache", f"{cached:.3f} s"]]
    lines += [["memory beyond the outputs", f"{extra_bytes()} bytes"]]
    lines += [line for head_dim in (64, 128, 256) for line in bandwidth_lines(head_dim)]
    print(table([torch.cuda.get_device_name(), ""], lines))


if __name__ == "__main__":
    main()
