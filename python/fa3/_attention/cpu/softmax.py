"""The running softmax: an exact one, and one that rounds its weights to e4m3 as the forward kernel does."""

import math

import einops
import torch

from ..._base.dtypes import FP8
from ..._base.rows import WARP_ROWS
from ..._base.spec import Tensors
from ..kernels.forward import ForwardChoice

# Of hopper/softmax.cuh, in octaves.
_OFFSET, _LEAST_SLACK, _MOST_SLACK, _PEAK_MARGIN = 6.0, 0.05, 2.8, 4.0
_LOWEST = torch.finfo(torch.float32).min


class Softmax:
    """Scores are (batch, head, row, key). `top` is the score whose weight is 1, and `total` the sum of the weights."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.top = torch.full((*shape, 1), _LOWEST, dtype=torch.float32, device="cpu")
        self.total = torch.zeros_like(self.top)

    def weigh(self, scores: torch.Tensor) -> Tensors:
        """Their weights, and what the earlier ones shrink by."""
        shrink = self._move_top(self.top.maximum(scores.amax(-1, keepdim=True)))
        weights = (scores - self.top).exp()
        self.total = self.total + weights.sum(-1, keepdim=True)
        return weights, shrink

    def _move_top(self, top: torch.Tensor) -> torch.Tensor:
        shrink = (self.top - top).exp()
        self.top, self.total = top, self.total * shrink
        return shrink


class RoundingSoftmax(Softmax):
    """It takes the kernel's blocks of keys, from the last. Which weights round up depends on where the top stands."""

    def __init__(self, shape: tuple[int, ...], choice: ForwardChoice) -> None:
        super().__init__(shape)
        self._variant, self._packing, self._blocks = choice.variant, choice.packing, 0
        self._limits = torch.full_like(self.top, -torch.inf)  # for each of the four lanes that share a row

    def weigh(self, scores: torch.Tensor) -> Tensors:
        tiling, keys = self._variant.tiling, scores.shape[3]
        scores = torch.nn.functional.pad(scores, (0, tiling.block_keys - keys), value=-torch.inf)
        shrink = self._follow(einops.reduce(scores, "... (eight lane pair) -> ... lane", "max", lane=4, pair=2))
        exponents = (scores - self.top) / math.log(2) + _OFFSET
        exact = exponents.exp2()
        groups = torch.arange(tiling.block_keys, device="cpu") // 16
        is_emulated = groups * tiling.emulated_eighths % 8 + tiling.emulated_eighths >= 8
        codes = (8 * (exponents + 7) - 0.35).round().clamp(min=0)  # LinearExp2 in csrc/cutlass_kernels/fp8.cuh
        emulated = codes.to(torch.uint8).view(FP8).float()
        weights = torch.where(is_emulated & ~exact.isnan(), emulated, exact).to(FP8).float() / 2**_OFFSET
        self.total = self.total + (weights if tiling.mma_sum else exact / 2**_OFFSET).sum(-1, keepdim=True)
        return weights[..., :keys], shrink

    def _follow(self, peaks: torch.Tensor) -> torch.Tensor:
        """A warp's tops move only when one of them must, or when the output is parked and the scores have fallen."""
        parks, octave = self._blocks > 0 and self._blocks % self._variant.tiling.park_blocks == 0, math.log(2)
        self._blocks += 1
        lowers = self._in_any_lane((self.top - peaks > (_OFFSET + 2) * octave) & (peaks > -torch.inf) & parks)
        moves = lowers | self._in_any_lane(peaks >= self._limits)
        lowest = self.top - (18 - _OFFSET - self.total.log2()).clamp(0, 12) * octave * lowers
        top = peaks.amax(-1, keepdim=True).maximum(lowest).where(moves, self.top)
        slack = ((peaks - top) / octave + _PEAK_MARGIN).clamp(_LEAST_SLACK, _MOST_SLACK)
        self._limits = (top + slack * octave).where(moves, self._limits)
        return self._move_top(top)

    def _in_any_lane(self, condition: torch.Tensor) -> torch.Tensor:
        """For each row, whether it holds anywhere in the row's warp."""
        rows = einops.rearrange(condition.any(-1), "b (h packed) s -> b h (s packed)", packed=self._packing)
        warps = torch.nn.functional.pad(rows, (0, -rows.shape[2] % WARP_ROWS)).unflatten(2, (-1, WARP_ROWS))
        rows = warps.any(3).repeat_interleave(WARP_ROWS, 2)[..., : rows.shape[2]]
        return einops.rearrange(rows, "b h (s packed) -> b (h packed) s 1", packed=self._packing)
