"""Sampling for CPU tensors. It follows the kernels' rules, but sorts."""

from typing import Any

import torch

_LIMITS = torch.finfo(torch.float32)


def _weights(probs: torch.Tensor) -> torch.Tensor:
    values = probs.float()
    return values.clamp(max=_LIMITS.max).where(values >= _LIMITS.tiny, 0).double()


def _draw(weights: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    through = weights.cumsum(1)
    before, tokens = torch.nn.functional.pad(through[:, :-1], (1, 0)), torch.arange(weights.shape[1], device="cpu")
    return tokens.where((weights > 0) & (before <= uniforms[:, None] * through[:, -1:]), -1).amax(1).int()


def _kept(weights: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor, joint: bool = False) -> torch.Tensor:
    counts, shares, vocabulary = top_k[:, None], top_p[:, None], weights.shape[1]
    falling = weights.sort(descending=True).values
    least = falling.gather(1, counts.clamp(max=vocabulary).where(counts > 0, vocabulary) - 1)
    through = (falling if joint else falling.where(falling >= least, 0)).cumsum(1)
    last = (through < shares * through[:, -1:]).sum(1, keepdim=True)
    return weights.where(weights >= falling.gather(1, last).maximum(least).where(shares < 1, least), 0)


def filter_on_cpu(probs: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Here and below, a setting has a value for each row."""
    kept = _kept(_weights(probs), top_k, top_p)
    return (kept / kept.sum(1, keepdim=True).clamp(min=_LIMITS.tiny)).to(probs.dtype).contiguous()


def _weights_of_logits(logits: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    values = logits.float().nan_to_num(-torch.inf, _LIMITS.max, -torch.inf)
    top, first = values.max(1, keepdim=True)
    greedy = torch.zeros_like(values).scatter_(1, first, top.isfinite().float())
    return _weights(((values - top) / temperature[:, None]).exp().where(temperature[:, None] > 0, greedy))


def _seeded_uniform(seed: int, position: int) -> float:
    """SplitMix64, as in csrc/cutlass_kernels/sampling/draw.cuh."""

    def mixed(x: int) -> int:
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    step = 0x9E3779B97F4A7C15
    return (mixed(mixed(mixed(seed + step) + position) + step) >> 11) / 2**53


def draw_on_cpu(call: Any) -> torch.Tensor:
    weights = _weights(call.values) if call.temperature is None else _weights_of_logits(call.values, call.temperature)
    kept = _kept(weights, call.top_k, call.top_p, call.filter_apply_order == "joint")
    kept = kept.where(weights >= (call.min_p * weights.amax(1).float())[:, None], 0)
    if call.seed is None:
        return _draw(kept, call.uniforms)
    positions = [0] * len(kept) if call.position is None else call.position.tolist()
    return _draw(kept, kept.new_tensor(list(map(_seeded_uniform, call.seed.tolist(), positions))))


def chain_on_cpu(
    draft: torch.Tensor, tokens: torch.Tensor, target: torch.Tensor, uniforms: torch.Tensor
) -> torch.Tensor:
    batch, positions, vocabulary = target.shape
    draft, target = torch.nn.functional.pad(_weights(draft), (0, 0, 0, 1)), _weights(target)
    tokens = torch.nn.functional.pad(tokens.long(), (0, 1), value=-1)
    valid, columns = (tokens >= 0) & (tokens < vocabulary), tokens.clamp(0, vocabulary - 1)[..., None]
    passed = valid & (uniforms * draft.gather(2, columns)[..., 0] < target.gather(2, columns)[..., 0])
    accepted = passed.cumprod(1).sum(1)
    at = torch.arange(batch, device="cpu"), accepted
    surplus = _weights(target[at] - draft[at])
    weights = surplus.where((valid[at] & surplus.any(1))[:, None], target[at])
    out = tokens.where(torch.arange(positions, device="cpu") < accepted[:, None], -1).int().contiguous()
    out[at] = _draw(weights, uniforms[:, -1])
    return out
