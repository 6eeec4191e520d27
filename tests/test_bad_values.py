"""Values that the host never reads must not take sampling, segment_gemm or fa3.compat out of bounds.

As a program this file makes such calls, for compute-sanitizer. Nothing is promised of their results.
"""

import itertools
import math

import pytest
import torch

import fa3
from fa3 import compat, sampling
from support import make_inputs, run_under_memcheck

OFFSETS = ([0, 300, 100, 400], [-5, 2**31 - 1, -(2**31), 401], [400, 0, 400, 0], [0, 0, 1, 400])


def sample(device):
    for vocabulary in (1, 4097, 70001):
        bits = torch.randint(-(2**31), 2**31, (3, 3, vocabulary)).int().view(torch.float32).to(device)
        top_k, top_p = torch.tensor([-9, 2**40, 2]).to(device), torch.tensor([math.nan, -1, 0.5]).to(device)
        sampling.top_k_top_p_sampling_from_probs(bits[0], top_k, top_p)
        sampling.top_k_top_p_sampling_from_logits(bits[0], top_k, top_p, temperature=top_p, min_p=top_p, seed=top_k)
        sampling.top_p_renorm_probs(bits[1], top_p)
        tokens = torch.tensor([[0, vocabulary], [-(2**62), 0], [vocabulary - 1, 2**32]]).to(device)
        sampling.chain_speculative_sampling(bits[:, :2], tokens, bits)


def multiply(device):
    x, indices = torch.ones(400, 72).bfloat16().to(device), torch.tensor([1, 2**31, 0]).to(device)
    for offsets, width in itertools.product(OFFSETS, (8, 128, 8200)):
        weights = torch.ones(2, 72, width).bfloat16().to(device)
        fa3.segment_gemm(x, weights, torch.tensor(offsets).to(device), weight_indices=indices)


def attend(device):
    q, k, v = (x.to(device) for x in make_inputs("cpu", batch=3, queries=2, keys=400))
    table = torch.ones(8, 16).bfloat16().to(device)
    for values, chunk in itertools.product(OFFSETS, (0, 64)):
        bad = torch.tensor(values).int().to(device)
        compat.flash_attn_varlen_func(k[0], k[0], v[0], bad, bad, 1, 1, bad[1:], bad[:3], attention_chunk=chunk)
        positions = (bad[1:], bad[:3], bad[:3])
        compat.flash_attn_with_kvcache(q, k, v, q, q, None, table, table, *positions, attention_chunk=chunk)


@pytest.mark.gpu
@pytest.mark.slow
def test_memcheck():
    run_under_memcheck(__file__)


if __name__ == "__main__":
    for calls in (sample, multiply, attend):
        calls("cuda")
    torch.cuda.synchronize()
