"""From a dot product to a score: the descales and the scale, the soft cap, the bias and the hook.

See hopper/score.cuh.
"""

import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._base.checks import check_scale
from ..._base.descales import Factors, check_descale, known_factor
from ..._base.dtypes import FP8, FP8_STORAGE
from ..._base.plan import PlanBuilder
from ..._base.rows import PerHead
from ..._base.spec import Spec, Tensors
from ..._hooks.bound import BoundHook, bind
from ..._hooks.cpp import Hook, write_hook
from ..._hooks.slope import slope_steps
from ..cpu.blocks import Block
from ..inputs import Inputs
from .bias import Bias, check_bias
from .sequences import Sequences

# The floats lie apart: as neighbours ptxas loads them as a pair, and the backward pass with a cap then spills more.
FIELDS = (
    ("score_scale", ctypes.c_float),
    *((name, PerHead) for name in ("q_descale", "k_descale", "k_means")),
    ("softcap", ctypes.c_float),
)
_SOFTCAP_RANGE = (1e-12, 1e12)  # beyond these float32 cannot tell one cap from another, and its products would overflow


@dataclass(frozen=True)
class ScoreSwitches:
    softcap: bool = False
    score_mod: Hook | None = None
    bias: torch.dtype | None = None
    bias_in_squares: bool = False

    @property
    def has_slope(self) -> bool:
        return self.softcap or self.score_mod is not None

    @property
    def transforms(self) -> bool:
        return self.has_slope or self.bias is not None


class Scores(NamedTuple):
    scale: float  # with the descales that the host knows
    q_descale: Spec | None
    k_descale: Spec | None
    softcap: float
    hook: BoundHook | None
    bias: Bias | None
    k_means: Spec | None = None  # which the quantiser took out of K, and the LSE gets back

    @property
    def has_slope(self) -> bool:
        """If so, shifting all of a row's scores changes its weights."""
        return self.softcap > 0 or bool(self.hook)

    def switches(self) -> dict[str, Any]:
        return {
            "softcap": self.softcap > 0,
            "score_mod": write_hook(self.hook.steps) if self.hook else None,
            "bias": self.bias.dtype if self.bias else None,
        }

    def slope_hook(self) -> Hook | None:
        return write_hook(slope_steps(self.hook.steps), "UserScoreSlope") if self.hook else None

    def prepared(self, builder: PlanBuilder) -> "Scores":
        hook, bias = self.hook.prepared() if self.hook else None, self.bias.prepared(builder) if self.bias else None
        return Scores(*self[:4], hook, bias)

    def fill(self, params: Any) -> None:
        params.score_scale, params.softcap = self.scale, self.softcap
        params.q_descale, params.k_descale = PerHead.of(self.q_descale), PerHead.of(self.k_descale)
        if self.k_means:
            params.k_means = PerHead.of(self.k_means)
        if self.hook:
            self.hook.fill(params)
        if self.bias:
            params.bias = self.bias.rows()

    def scale_by_head(self, tensors: Tensors, sequences: int, kv_heads: int) -> torch.Tensor:
        """For the CPU, as are the methods below."""
        scale = Factors(self.scale, self.q_descale).by_head(tensors, sequences, kv_heads)
        return scale if self.k_descale is None else scale * self.k_descale.bind(tensors)

    def capped_and_biased(self, scores: torch.Tensor, tensors: Tensors, block: Block) -> torch.Tensor:
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        return scores + block.of(self.bias.values.bind(tensors)).float() if self.bias else scores

    def transform(self, scores: torch.Tensor, tensors: Tensors, block: Block) -> torch.Tensor:
        scores = self.capped_and_biased(scores, tensors, block)
        if not self.hook:
            return scores
        return self.hook.evaluate(tensors, scores, *block.indices(scores.shape[1])).expand(scores.shape)

    def slopes(self, scores: torch.Tensor, tensors: Tensors, block: Block) -> torch.Tensor | float:
        """Of `transform`."""
        slopes = 1 - (scores / self.softcap).tanh() ** 2 if self.softcap else 1.0
        if not self.hook:
            return slopes
        inputs = self.capped_and_biased(scores, tensors, block), *block.indices(scores.shape[1])
        return slopes * self.hook.slopes(tensors, inputs)


def known_scale(call: Any, head_dim: int) -> float:
    scale = head_dim**-0.5 if call.softmax_scale is None else check_scale("softmax_scale", call.softmax_scale)
    q, k = known_factor("q_descale", call.q_descale), known_factor("k_descale", call.k_descale)
    return check_scale("softmax_scale * q_descale * k_descale", scale * q * k)


def check_scores(call: Any, inputs: Inputs, sequences: Sequences) -> Scores:
    if call.q_descale is not None and inputs.dtype not in FP8_STORAGE:
        raise ValueError(f"q_descale is only for {FP8} inputs, but q is {inputs.dtype}")
    q = check_descale("q_descale", call.q_descale, inputs.k, sequences.count)
    k = check_descale("k_descale", call.k_descale, inputs.k, sequences.count)
    scale, cap = known_scale(call, inputs.head_dim), _check_cap(call.softcap)
    hook = None if call.score_mod is None else bind(call.score_mod, call.listed, inputs.q.device)
    return Scores(scale, q.tensor, k.tensor, cap, hook, check_bias(call, inputs, sequences))


def _check_cap(softcap: Any) -> float:
    cap = check_scale("softcap", softcap)
    if cap < 0:
        raise ValueError(f"softcap must be positive, or 0 for none, got {softcap}")
    return cap and min(max(cap, _SOFTCAP_RANGE[0]), _SOFTCAP_RANGE[1])
