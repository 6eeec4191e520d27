"""From scores to the output: the sinks, dropout, the precision of the weights, and V's descale.

See hopper/softmax.cuh.
"""

import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._base.checks import check_flag, check_same_device, check_tensor
from ..._base.descales import Factors, check_descale
from ..._base.dtypes import FP8, SIXTEEN_BITS
from ..._base.plan import PlanBuilder
from ..._base.rows import PerHead
from ..._base.spec import Spec, Tensors, address_of
from ..inputs import Inputs
from . import dropout
from .dropout import Dropout, check_dropout
from .sequences import Sequences

FIELDS = (
    ("sinks", ctypes.c_void_p),
    ("v_descale", PerHead),
    ("v_means", PerHead),
    ("out_scale", ctypes.c_float),
    ("sink_bytes", ctypes.c_int32),
    ("row_maxima", ctypes.c_void_p),
    *dropout.FIELDS,
)
RUN_TIME = ("sinks", "tracks_maxima")  # the decode kernel and the backward pass look at the pointer, if at all


@dataclass(frozen=True)
class WeightSwitches:
    sinks: bool = False
    dropout: bool = False
    tracks_maxima: bool = False


class Weights(NamedTuple):
    sinks: Spec | None
    v_descale: Factors
    quantizes: bool  # Q and K, from 16 bits to INT8
    rounds_v: bool  # and V and the weights, to FP8
    fast_softmax: bool
    keeps_fp8: bool  # a paged cache may be multiplied as it is, and need not be widened
    dropout: Dropout | None
    v_means: Spec | None = None  # which the quantiser took out of V, and the output gets back
    tracks_maxima: bool = False  # each row's largest score
    maxima: Spec | None = None  # where those go

    @property
    def needs_forward_kernel(self) -> bool:
        """The decode kernel and that for short sequences lack these."""
        return self.quantizes or self.tracks_maxima or self.dropout is not None

    def switches(self) -> dict[str, Any]:
        return {
            "sinks": self.sinks is not None,
            "dropout": self.dropout is not None,
            "tracks_maxima": self.tracks_maxima,
        }

    def prepared(self, builder: PlanBuilder) -> "Weights":
        if self.sinks is None:
            return self
        dtype = torch.bfloat16 if self.sinks.dtype == torch.bfloat16 else torch.float32
        return self._replace(sinks=builder.contiguous(self.sinks, dtype))

    def fill(self, params: Any) -> None:
        params.sinks, params.out_scale = address_of(self.sinks), self.v_descale.known
        params.v_descale, params.v_means = PerHead.of(self.v_descale.tensor), PerHead.of(self.v_means)
        params.row_maxima, params.sink_bytes = address_of(self.maxima), self.sinks.itemsize if self.sinks else 0
        if self.dropout:
            self.dropout.fill(params)
            params.out_scale *= self.dropout.scale

    def with_sinks(self, out: torch.Tensor, lse: torch.Tensor, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """For the CPU. Heads come before rows in both."""
        if self.sinks is None:
            return out, lse
        sinks = self.sinks.bind(tensors).float()[:, None]
        return out * torch.where(lse == -torch.inf, 0, (lse - sinks).sigmoid())[..., None], torch.logaddexp(lse, sinks)


def sinks_gradient(sinks: torch.Tensor, lse: torch.Tensor, delta: torch.Tensor) -> torch.Tensor:
    """On either device."""
    by_row = (-(sinks.detach().float()[:, None] - lse).exp() * delta).where(lse != -torch.inf, 0)
    return by_row.sum((0, 2)).to(sinks.dtype)


def check_weights(call: Any, inputs: Inputs, sequences: Sequences) -> Weights:
    fp8, fast_softmax = check_flag("fp8", call.fp8), check_flag("fast_softmax", call.fast_softmax)
    int8 = check_flag("int8", call.int8)
    if int8 and fp8:
        raise ValueError("int8=True keeps V in 16 bits and fp8=True rounds it, so give only one of them")
    if int8 and inputs.dtype not in SIXTEEN_BITS:
        raise ValueError(f"int8=True needs 16-bit inputs, but they are {inputs.dtype}")
    if fast_softmax and not fp8 and inputs.dtype != FP8:
        raise ValueError(f"fast_softmax=True needs {FP8} inputs or fp8=True, but the inputs are {inputs.dtype}")
    if fp8 and sequences.paged and not inputs.dtype == inputs.k.dtype == FP8:
        raise ValueError(f"fp8=True needs {FP8} in q and the cache, but they have {inputs.dtype} and {inputs.k.dtype}")
    if (sinks := call.sinks) is not None:
        check_tensor("sinks", sinks)
        if not sinks.dtype.is_floating_point:
            raise TypeError(f"sinks has dtype {sinks.dtype}, but must have a floating-point one")
        if sinks.shape != (inputs.heads,):
            raise ValueError(f"sinks has shape {sinks.shape}, but must be (heads,) = ({inputs.heads},)")
        check_same_device("sinks", sinks.device, inputs.q.device)
    v_descale = check_descale("v_descale", call.v_descale, inputs.k, sequences.count)
    quantizes = (fp8 or int8) and inputs.dtype != FP8 and not inputs.has_large_heads
    return Weights(
        sinks,
        v_descale,
        quantizes,
        quantizes and fp8,
        fast_softmax,
        fp8 and sequences.paged,
        check_dropout(call),
    )
