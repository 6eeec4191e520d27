"""Sampling for CPU tensors. It follows the kernels' rules, but sorts."""

import torch

_LIMITS = torch.finfo(torch.float32)


def _weights(probs: torch.Tensor) -> torch.Tensor:
    values = probs.float()
    return values.clamp(max=_LIMITS.max).where(values >= _LIMITS.tiny, 0).double()


def _draw(weights: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    through = weights.cumsum(1)
    before, tokens = torch.nn.functional.pad(through[:, :-1], (1, 0)), torch.arange(weights.shape[1], device="cpu")
    return tokens.where((weights > 0) & (before <= uniforms[:, None] * through[:, -1:]), -1).amax(1).int()


def filter_on_cpu(
    probs: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor, uniforms: torch.Tensor | None
) -> torch.Tensor:
    weights, (batch, vocabulary) = _weights(probs), probs.shape
    counts, shares = top_k.expand(batch)[:, None], top_p.expand(batch)[:, None]
    falling = weights.sort(descending=True).values
    least = falling.gather(1, counts.clamp(max=vocabulary).where(counts > 0, vocabulary) - 1)
    through = falling.where(falling >= least, 0).cumsum(1)
    last = (through < shares * through[:, -1:]).sum(1, keepdim=True)
    kept = weights.where(weights >= falling.gather(1, last).where(shares < 1, least), 0)
    if uniforms is not None:
        return _draw(kept, uniforms)
    return (kept / kept.sum(1, keepdim=True).clamp(min=_LIMITS.tiny)).to(probs.dtype).contiguous()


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
