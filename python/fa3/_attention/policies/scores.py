"""From a dot product to a score: the descales and the scale, the soft cap, and the hook. See hopper/score.cuh."""

import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._base.checks import check_dtype, check_same_device, check_scale
from ..._base.descales import Factors, check_descale, known_factor
from ..._base.dtypes import FP8
from ..._base.rows import PerHead
from ..._base.spec import Spec, Tensors
from ..._hooks.cpp import Hook, write_hook
from ..._hooks.lower import lower
from ..._hooks.numbers import Number, with_parameters
from ..._hooks.slope import slope_steps
from ..._hooks.steps import MOST_AXES, MOST_TENSORS, STORED_TYPES, Step, evaluate
from ..cpu.blocks import Block
from ..inputs import Inputs
from .sequences import Sequences

# The floats lie apart: as neighbours ptxas loads them as a pair, and the backward pass with a cap then spills more.
FIELDS = (("score_scale", ctypes.c_float), ("q_descale", PerHead), ("k_descale", PerHead), ("softcap", ctypes.c_float))
CAPTURED_NAME = "a tensor in score_mod"
_SOFTCAP_RANGE = (1e-12, 1e12)  # beyond these float32 cannot tell one cap from another, and its products would overflow
_PARAMETER_TYPES = {torch.float32: ctypes.c_float, torch.int64: ctypes.c_int64}


@dataclass(frozen=True)
class ScoreSwitches:
    softcap: bool = False
    score_mod: Hook | None = None

    @property
    def transforms(self) -> bool:
        return self.softcap or self.score_mod is not None


class Captured(ctypes.Structure):
    """A tensor that a score_mod reads. Strides count bytes."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((f"stride{axis}", ctypes.c_int64) for axis in range(MOST_AXES)),
        *((f"size{axis}", ctypes.c_int32) for axis in range(MOST_AXES)),
    )

    @classmethod
    def of(cls, spec: Spec) -> "Captured":
        strides = [stride * spec.itemsize for stride in spec.strides] + [0] * (MOST_AXES - spec.ndim)
        return cls(spec.address, *strides, *spec.shape)


def hook_fields(hook: Hook | None) -> tuple[tuple[str, Any], ...]:
    """They come last in a kernel's parameters, so that the kernels around it need not know of the hook."""
    tensors, kinds = (hook.tensors, hook.parameters) if hook else (0, ())
    numbers = ((f"number{index}", _PARAMETER_TYPES.get(kind, ctypes.c_int32)) for index, kind in enumerate(kinds))
    return *((f"captured{index}", Captured) for index in range(tensors)), *numbers


class Scores(NamedTuple):
    scale: float  # with the descales that the host knows
    q_descale: Spec | None
    k_descale: Spec | None
    softcap: float
    hook: tuple[Step, ...] = ()
    captured: tuple[Spec, ...] = ()
    numbers: tuple[Number, ...] = ()  # the hook's parameters, once it is prepared

    @property
    def transforms(self) -> bool:
        """If so, shifting all of a row's scores changes its weights."""
        return self.softcap > 0 or bool(self.hook)

    def switches(self) -> dict[str, Any]:
        return {"softcap": self.softcap > 0, "score_mod": write_hook(self.hook) if self.hook else None}

    def slope_hook(self) -> Hook | None:
        return write_hook(slope_steps(self.hook), "UserScoreSlope") if self.hook else None

    def prepared(self) -> "Scores":
        if not self.hook:
            return self
        steps, numbers = with_parameters(self.hook)
        return self._replace(hook=steps, numbers=numbers)

    def fill(self, params: Any) -> None:
        params.score_scale, params.softcap = self.scale, self.softcap
        params.q_descale, params.k_descale = PerHead.of(self.q_descale), PerHead.of(self.k_descale)
        for index, spec in enumerate(self.captured):
            setattr(params, f"captured{index}", Captured.of(spec))
        for index, number in enumerate(self.numbers):
            setattr(params, f"number{index}", number)

    def scale_by_head(self, tensors: Tensors, sequences: int, kv_heads: int) -> torch.Tensor:
        """For the CPU, as are the methods below."""
        scale = Factors(self.scale, self.q_descale).by_head(tensors, sequences, kv_heads)
        return scale if self.k_descale is None else scale * self.k_descale.bind(tensors)

    def transform(self, scores: torch.Tensor, tensors: Tensors, block: Block) -> torch.Tensor:
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        return self._evaluate(self.hook, scores, tensors, block).expand(scores.shape) if self.hook else scores

    def slopes(self, scores: torch.Tensor, tensors: Tensors, block: Block) -> torch.Tensor | float:
        """Of `transform`."""
        slopes: torch.Tensor | float = 1.0
        if self.softcap:
            capped = (scores / self.softcap).tanh()
            scores, slopes = capped * self.softcap, 1 - capped**2
        return slopes * self._evaluate(slope_steps(self.hook), scores, tensors, block) if self.hook else slopes

    def _evaluate(self, steps: tuple[Step, ...], scores: torch.Tensor, tensors: Tensors, block: Block) -> torch.Tensor:
        captured = [spec.bind(tensors) for spec in self.captured]
        return evaluate(steps, captured, scores, *block.indices(scores.shape[1]))


def known_scale(call: Any, head_dim: int) -> float:
    scale = head_dim**-0.5 if call.softmax_scale is None else check_scale("softmax_scale", call.softmax_scale)
    q, k = known_factor("q_descale", call.q_descale), known_factor("k_descale", call.k_descale)
    return check_scale("softmax_scale * q_descale * k_descale", scale * q * k)


def check_scores(call: Any, inputs: Inputs, sequences: Sequences) -> Scores:
    if call.q_descale is not None and inputs.dtype != FP8:
        raise ValueError(f"q_descale is only for {FP8} inputs, but q is {inputs.dtype}")
    q = check_descale("q_descale", call.q_descale, inputs.k, sequences.count)
    k = check_descale("k_descale", call.k_descale, inputs.k, sequences.count)
    scale, cap = known_scale(call, inputs.head_dim), _check_cap(call.softcap)
    if call.score_mod is None:
        return Scores(scale, q.tensor, k.tensor, cap)
    steps, loaded = lower(call.score_mod, tuple((spec.shape, spec.dtype) for spec in call.listed))
    if len(loaded) > MOST_TENSORS:
        raise ValueError(f"score_mod reads more than {MOST_TENSORS} tensors, which is the most that it may")
    captured = tuple(_check_captured(call.listed[number], inputs.q.device) for number in loaded)
    return Scores(scale, q.tensor, k.tensor, cap, steps, captured)


def _check_cap(softcap: Any) -> float:
    cap = check_scale("softcap", softcap)
    if cap < 0:
        raise ValueError(f"softcap must be positive, or 0 for none, got {softcap}")
    return cap and min(max(cap, _SOFTCAP_RANGE[0]), _SOFTCAP_RANGE[1])


def _check_captured(spec: Spec, device: torch.device) -> Spec:
    check_same_device(CAPTURED_NAME, spec.device, device)
    check_dtype(CAPTURED_NAME, spec.dtype, STORED_TYPES)
    if spec.ndim > MOST_AXES or not all(0 < size < 2**31 for size in spec.shape):
        raise ValueError(
            f"{CAPTURED_NAME} has shape {spec.shape}, but may have at most {MOST_AXES} dimensions, "
            "each of 1 to 2^31 - 1 elements"
        )
    if spec.ndim and spec.shape[-1] > 1 and spec.strides[-1] * spec.itemsize >= 2**32:
        raise ValueError(f"{CAPTURED_NAME} has strides {spec.strides}, but the last must be under 4 GiB")
    return spec
