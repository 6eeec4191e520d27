"""Seeded shapes around those of real models. A fresh seed gives ones that no rule was tuned on."""

import random
from dataclasses import replace

import torch

from ..shapes import FP8
from .cases import Case, dense, mla


def random_training(count: int, seed: int) -> list[Case]:
    """Odd lengths and groups, small batches, and cross attention."""
    draw, cases = random.Random(seed), []
    for index in range(count):
        queries, keys = (round(2 ** draw.uniform(8, 13.5)) for _ in range(2))
        group = draw.choice((1, 2, 4, 7, 8, 12))
        kv_heads = draw.choice([heads for heads in (1, 2, 4, 8, 16, 32) if 4 <= heads * group <= 64])
        dim, value_dim = draw.choice(((64, 64), (80, 80), (96, 96), (128, 128), (128, 128), (192, 128), (256, 256)))
        batch, mask = draw.randint(1, 4), draw.choice(("causal", "causal", "full", "cross"))
        lengths = (queries,) * batch, (keys if mask == "cross" else queries,) * batch
        heads = kv_heads * group, kv_heads, dim, value_dim
        cases.append(Case(f"random {index + 1}", *lengths, *heads, causal=mask == "causal", train=True))
    return cases


def random_large(count: int, seed: int) -> list[Case]:
    """Of every five, three are MLA decodes, one is a chunk of MLA's prefill, and one is dense."""
    draw = random.Random(seed)
    kinds = (_mla_decode, _mla_decode, _mla_decode, _mla_chunk, _dense_large)
    return [kinds[index % len(kinds)](f"random {index + 1}", draw) for index in range(count)]


def _mla_decode(title: str, draw: random.Random) -> Case:
    batch = round(2 ** draw.uniform(0, 8))
    # A smaller cache would need too many copies to overflow L2, each with its own workspace in a peer.
    longest = round(2 ** draw.uniform(14, 19.5) / batch)
    queries, heads = draw.choice((1, 1, 1, 2, 4)), draw.choice((16, 16, 20, 32, 64, 128))
    page_size, storage = draw.choice((1, 16, 64, 64)), draw.choice((torch.bfloat16, torch.bfloat16, FP8))
    title += f", page {page_size}{', FP8 cache' * (storage == FP8)}"
    case = mla(title, batch, queries, longest, heads, page_size=page_size, storage=storage)
    return replace(case, keys=(longest, *(draw.randint(longest // 4, longest) for _ in range(batch - 1))))


def _mla_chunk(title: str, draw: random.Random) -> Case:
    queries, keys = round(2 ** draw.uniform(3, 9)), round(2 ** draw.uniform(13, 15))
    return mla(f"{title}, page 64", draw.randint(1, 4), queries, keys, draw.choice((16, 32, 64, 128)))


def _dense_large(title: str, draw: random.Random) -> Case:
    length, (heads, kv_heads) = round(2 ** draw.uniform(9, 13)), draw.choice(((1, 1), (8, 2), (16, 2), (32, 4)))
    causal, train = draw.random() < 0.5, draw.random() < 0.5
    dim = draw.choice((320, 384, 512, 512))
    return dense(
        title + ", training" * train, draw.randint(1, 2), length, heads, kv_heads, dim, causal=causal, train=train
    )


RANDOM_GROUPS = {"random": random_training, "random-large": random_large}
