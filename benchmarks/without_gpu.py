"""What the benchmark does on a machine with no Hopper GPU."""

import time

import torch

import fa3

from .check import exact_attention, relative_error


def demonstrate() -> None:
    found = (
        f"this machine has an {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "PyTorch sees no GPU"
    )
    print(f"The benchmark needs a Hopper GPU (H100 or H200), and {found}. Here is what works without one.", flush=True)

    start = time.perf_counter()
    compiled = fa3.precompile(dtypes=[torch.bfloat16], head_dims=[128], causal=True, progress=False)
    outcome = f"compiled in {time.perf_counter() - start:.1f} s" if compiled else "were compiled before, and are cached"
    print(f"The BF16 causal kernels for head dim 128 {outcome}.")

    q, k, v = torch.randn(3, 1, 512, 4, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    error = relative_error(fa3.forward(q, k, v, causal=True), exact_attention((q, k, v), causal=True))
    print(f"fa3.forward on the CPU, shape {tuple(q.shape)}: error {error:.4f} against float64.")
