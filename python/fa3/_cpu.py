"""Attention for CPU tensors: blockwise in PyTorch, so that memory stays linear in the lengths."""

import einops
import torch

_BLOCK = 512


def _attend_rows(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, key_ends: torch.Tensor, scale: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`q` is (batch, kv_head, group, row, dim), and row i sees the keys before `key_ends[i]`."""
    top = q.new_full((*q.shape[:-1], 1), torch.finfo(q.dtype).min)
    total, out = torch.zeros_like(top), torch.zeros_like(q)
    for start in range(0, int(key_ends[-1]), _BLOCK):
        keys, values = (einops.rearrange(x[:, start : start + _BLOCK].float(), "b s h d -> b h 1 s d") for x in (k, v))
        scores = q @ keys.mT * scale
        hidden = torch.arange(start, start + keys.shape[3], device=q.device) >= key_ends[:, None]
        scores.masked_fill_(hidden, -torch.inf)
        previous, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - top).exp(), (previous - top).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        out = out * shrink + weights @ values
    return torch.where(total == 0, 0, out / total), (top + total.log()).squeeze(-1)


def attend_on_cpu(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool,
    score_scale: float | torch.Tensor,
    out_scale: float | torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 output and LSE. A scale is a float or `(batch, kv_heads)`."""
    queries, (batch, keys, kv_heads, _) = q.shape[1], k.shape
    score_scales, out_scales = (
        torch.as_tensor(scale, dtype=torch.float32, device=q.device).expand(batch, kv_heads)[..., None, None, None]
        for scale in (score_scale, out_scale)
    )
    rows = torch.arange(queries, device=q.device)
    key_ends = rows + (keys - queries + 1) if causal else torch.full_like(rows, keys)
    grouped = einops.rearrange(q, "b s (h g) d -> b h g s d", h=kv_heads)
    with torch.autocast("cpu", enabled=False):
        parts = [
            _attend_rows(block.float(), k, v, ends, score_scales)
            for block, ends in zip(grouped.split(_BLOCK, dim=3), key_ends.split(_BLOCK), strict=True)
        ]
    out, lse = (torch.cat(pieces, dim=3) for pieces in zip(*parts, strict=True))
    return einops.rearrange(out * out_scales, "b h g s d -> b s (h g) d"), lse.flatten(1, 2)
