"""Checks gradients against float64. As a program it runs random and bad backward calls for compute-sanitizer."""

import functools
import math

import torch

import fa3
from combinations import random_call
from support import FEATURES, FP8, error, for_fa3, make_inputs, make_ragged, ragged_reference, reference

SEEDS = [seed for seed in range(100, 140) if random_call(seed, "cpu")[0][0].dtype != FP8]


def gradients_of(attend, inputs, sinks, dout, dlse, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    sinks = None if sinks is None else sinks.detach().requires_grad_()
    out, lse = attend(*leaves, sinks=sinks)
    results, weights = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse])
    leaves += [] if sinks is None else [sinks]
    if out.is_cuda:  # the allocator hands this memory out again, so gradients start as NaN
        [torch.full_like(x, math.nan) for x in inputs * 4]
    weights = [weight.to(result.dtype) for weight, result in zip(weights, results, strict=True)]
    return torch.autograd.grad(results, leaves, weights, materialize_grads=True)


def call_of(offsets, options):
    def attend(q, k, v, sinks):
        function = fa3.forward_varlen if offsets else fa3.forward
        return function(q, k, v, *offsets, **options | {"sinks": sinks, "return_lse": True})

    return attend


def check_gradients(q, k, v, *offsets, through_lse=False, tolerance=None, packed=False, **options):
    """The error may be twice that of plain PyTorch in the same dtype."""
    features = {name: value for name, value in options.items() if name in FEATURES}
    options = for_fa3(options)
    if packed:
        options["mask"] = fa3.pack_mask(options["mask"])
    dout = torch.randn(*q.shape[:-1], v.shape[-1]).to(q)
    dlse = torch.randn(*q.shape[:-3], q.shape[-2], q.shape[-3]).to(q).float() if through_lse else None
    run = functools.partial(gradients_of, inputs=[q, k, v], sinks=options.get("sinks"), dout=dout, dlse=dlse)

    def plain(*inputs, sinks):
        function = ragged_reference if offsets else reference
        return function(*inputs, *offsets, dtype=inputs[0].dtype, **features | {"sinks": sinks})

    found, rounded, exact = run(call_of(offsets, options)), run(plain), run(plain, dtype=torch.float64)
    for name, ours, theirs, want in zip(("dq", "dk", "dv", "dsinks"), found, rounded, exact, strict=False):
        # Plain PyTorch can be exact by luck, and a few sinks make a noisy statistic.
        floor = torch.finfo(q.dtype).eps * (2 if name == "dsinks" else 0.25)
        bound = tolerance or 2 * max(error(theirs, want), floor)
        if want.norm() < 1e-9:
            assert (ours.abs() < 1e-4).all(), name
            continue
        assert error(ours, want) <= bound, name
        sizes = want.norm(dim=-1)
        assert ((ours - want).norm(dim=-1) <= 10 * bound * (sizes + sizes.square().mean().sqrt())).all(), name
    return found


def run_backward(arguments, options):
    leaves = [x.requires_grad_() for x in arguments[:3]]
    learned = [options["bias"].requires_grad_()] if "bias" in options else []
    out, lse = call_of(arguments[3:], options)(*leaves, options.get("sinks"))
    return torch.autograd.grad([out, lse], leaves + learned, [out.detach(), torch.ones_like(lse)])


def run_bad_offsets(device):
    """Nothing is promised of the results."""
    values = ([0, 300, 100, 400, 0], [-5, 2**31 - 1, -(2**31), 7, 401], [400, 0, 400, 0, 400], [0, 0, 1, 2, 400])
    offsets = [torch.tensor(each, dtype=torch.int32).to(device) for each in values]
    inputs = [x.to(device) for x in make_ragged("cpu", torch.bfloat16, [400], heads=4, kv_heads=2)[:3]]
    for q_offsets in offsets:
        for k_offsets in offsets:
            run_backward([*inputs, q_offsets, k_offsets], {"deterministic": True})
            run_backward([*inputs, q_offsets, k_offsets], {"bias": torch.zeros(70, 33).to(device)})


if __name__ == "__main__":
    for seed in SEEDS:
        arguments, options = random_call(seed, "cuda")
        run_backward(
            arguments, options | {"fp8": False, "deterministic": seed % 4 == 0, "precise_gradients": seed % 3 == 0}
        )
    for seed in range(200, 206):
        arguments, options = random_call(seed, "cuda")
        if arguments[0].dtype != FP8:
            run_backward(arguments, options | {"fp8": False, "dropout_p": 0.25})
    for dim in (64, 128, 256):
        inputs, document = make_inputs("cuda", queries=333, keys=700, dim=dim), torch.arange(333).cuda() // 150
        wild = fa3.pack_blocks(
            torch.tensor([-9, 2**31 - 1, 2]).expand(1, 1, 6, 3).cuda(), (333, 700), block_size=(64, 64)
        )
        for mask in (lambda b, h, q, k, document=document: document[q] == document[k], wild):
            run_backward(inputs, {"mask": mask})
    table = torch.zeros(2, 9).cuda().requires_grad_()
    for deterministic in (False, True):
        inputs = make_inputs("cuda", queries=333, keys=700)
        out = fa3.forward(*inputs, score_mod=lambda s, b, h, q, k: s + table[h, k - q], deterministic=deterministic)
        out.sum().backward()
    run_bad_offsets("cuda")
    torch.cuda.synchronize()
