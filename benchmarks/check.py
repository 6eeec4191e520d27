"""Compares an output with float64 attention on the same inputs."""

import math

import torch

from .shapes import Inputs

_SAMPLED_ROWS = 256


def _exact_rows(inputs: Inputs, causal: bool, batch: int, head: int, rows: torch.Tensor) -> torch.Tensor:
    q, k, v = (tensor[batch, :, head * tensor.shape[2] // inputs[0].shape[2]].double() for tensor in inputs)
    scores = q[rows] @ k.T / math.sqrt(q.shape[1])
    if causal:
        scores.masked_fill_(torch.arange(len(k), device=q.device) > rows[:, None] + len(k) - len(q), -math.inf)
    return scores.softmax(-1) @ v


def exact_attention(inputs: Inputs, causal: bool) -> torch.Tensor:
    batch, queries, heads, _ = inputs[0].shape
    out = torch.empty_like(inputs[0], dtype=torch.float64)
    rows = torch.arange(queries, device=out.device)
    for index in range(batch * heads):
        out[index // heads, :, index % heads] = _exact_rows(inputs, causal, index // heads, index % heads, rows)
    return out


def relative_error(output: torch.Tensor, exact: torch.Tensor) -> float:
    return float((output - exact).norm() / exact.norm())


class Reference:
    """The exact output of a sample of rows, spread over the whole length, in the first and the last head."""

    def __init__(self, inputs: Inputs, causal: bool) -> None:
        batch, queries, heads, _ = inputs[0].shape
        self._rows = torch.linspace(0, queries - 1, min(queries, _SAMPLED_ROWS), device=inputs[0].device).long()
        self._places = ((0, 0), (batch - 1, heads - 1))
        self._exact = torch.stack([_exact_rows(inputs, causal, *place, self._rows) for place in self._places])

    def error(self, output: torch.Tensor) -> float:
        """Infinite if any element at all, sampled or not, is not finite."""
        if not output.isfinite().all():
            return math.inf
        return relative_error(
            torch.stack([output[batch, self._rows, head] for batch, head in self._places]), self._exact
        )
