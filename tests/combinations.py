"""Seeded calls with random sets of features. As a program it runs them, and bad offsets, for compute-sanitizer."""

import itertools
import random

import torch

import fa3
from support import BF16, FP8, FP16, make_inputs, make_ragged

SEEDS = range(48)


def random_call(seed, device):
    """The positional arguments and the options. They are made on the CPU, so that a sanitizer has less to watch."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    dtype, fp8 = pick.choice([(BF16, False), (FP16, False), (FP8, False), (BF16, True)])
    dim, value_dim = pick.choice([(64, 64), (128, 128), (256, 256), (72, 72), (192, 128)])
    batch, kv_heads = pick.randint(1, 4), pick.randint(1, 3)
    heads = kv_heads * pick.choice([1, 2, 5, 8])
    sizes = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "value_dim": value_dim}
    queries, keys = pick.choice([5, 70, 333]), pick.choice([90, 700, 2300])
    if pick.random() < 0.5:
        lengths = ([most, *pick.choices(range(most), k=batch - 1)] for most in (queries, keys))
        arguments = make_ragged("cpu", dtype, *lengths, **sizes)
    else:
        arguments = make_inputs("cpu", dtype, batch=batch, queries=queries, keys=keys, **sizes)
    mask_shape = [pick.choice([1, size]) for size in (batch, heads, queries)]
    bias = (torch.randn(heads, keys) / 2).to(device)
    features = {
        "causal": True,
        "window_size": (pick.choice([-1, 40, 500]), pick.choice([-1, 0, 100])),
        "softcap": pick.choice([1.0, 30.0]),
        "sinks": torch.randn(heads).to(device),
        "mask": (torch.rand(*mask_shape, keys) < (torch.arange(keys) // 200 + 1) % 3 / 2).to(device),
        "score_mod": lambda score, batch, head, q_index, kv_index: score + bias[head, kv_index] + (q_index + batch) % 3,
    }
    options = {name: value for name, value in features.items() if pick.random() < 0.45}
    if pick.random() < 0.3:
        shape = [pick.choice([1, size]) for size in (batch, heads)] + [pick.choice([1, queries, queries]), keys]
        options["bias"] = (torch.randn(shape) / 2).to(device, pick.choice([BF16, torch.float32]))
    return [tensor.to(device) for tensor in arguments], options | {"fp8": fp8}


def run_bad_offsets(device):
    """Nothing is promised of the results."""
    mask = torch.ones(5, 13, dtype=torch.bool).to(device)
    values = ([0, 300, 100, 400, 0], [-5, 2**31 - 1, -(2**31), 7, 401], [400, 0, 400, 0, 400], [900] * 5)
    offsets = [torch.tensor(each, dtype=torch.int32).to(device) for each in values]
    for dtype, fp8 in ((BF16, False), (FP8, False), (BF16, True)):
        q, k, v = (tensor.to(device) for tensor in make_ragged("cpu", dtype, [400], heads=6, kv_heads=2)[:3])
        for q_offsets, k_offsets in zip(offsets * 2, offsets + offsets[::-1], strict=True):
            for heads, options in itertools.product((4, 6), ({}, {"mask": mask})):
                fa3.forward_varlen(
                    q[:, :heads], k, v, q_offsets, k_offsets, causal=True, fp8=fp8, return_lse=True, **options
                )


if __name__ == "__main__":
    for seed in SEEDS:
        arguments, options = random_call(seed, "cuda")
        (fa3.forward if len(arguments) == 3 else fa3.forward_varlen)(*arguments, return_lse=True, **options)
        if options["fp8"]:
            options |= {"fp8": False, "int8": True}
            (fa3.forward if len(arguments) == 3 else fa3.forward_varlen)(*arguments, return_lse=True, **options)
    for queries, keys in ((3, 13), (5, 1001)):
        inputs = (tensor.cuda() for tensor in make_inputs("cpu", queries=queries, keys=keys))
        fa3.forward(*inputs, mask=(torch.rand(queries, keys) < 0.5).cuda())
    run_bad_offsets("cuda")
    torch.cuda.synchronize()
