"""FP8 V in the layout that the tensor cores read. The kernel is csrc/cutlass_kernels/transpose_v.cuh."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import einops
import torch

from .._base.checks import check_device, check_shape, check_tensor
from .._base.dtypes import FP8
from .._base.operation import Operation
from .._base.plan import PlanBuilder, Results
from .._base.rows import Lengths, Rows, count_tiles
from .._base.sharding import Axes
from .._base.sizes import MAX_SMALL_DIM, round_up
from .._base.spec import Spec, Tensors, address_of
from .._jit.kernel import Launch
from .._jit.program import Program, make_program

# Within each 16, keys are stored in the order 0 1 8 9 2 3 10 11 ...
_PLAIN = "batch (run half lane pair) head dim"
_STORED = "batch head dim (run lane half pair)"
_RUN = {"half": 2, "lane": 4, "pair": 2}


class TransposedV:
    """What `transpose_v` returns and `forward` takes as `v`. `shape`, `dtype` and `device` are those of the plain V."""

    __slots__ = ("_data", "device", "dtype", "shape")

    def __init__(self, data: torch.Tensor, shape: torch.Size) -> None:
        self._data, self.shape, self.dtype, self.device = data, shape, FP8, data.device

    def __repr__(self) -> str:
        return f"TransposedV(shape={tuple(self.shape)}, device='{self.device}')"


def transpose_v(v: torch.Tensor) -> TransposedV:
    """Copies an FP8 V into the layout that the kernels read.

    `forward` does this on every call that is given a plain FP8 V. Do it yourself when one V serves several calls.

    Args:
        v: `(batch, seq, kv_heads, dim)` in `torch.float8_e4m3fn`.

    Returns:
        A `TransposedV`, which `forward` takes as its `v`.

    Example:
        >>> q, k, v = torch.randn(3, 1, 256, 4, 64, device="cuda").to(torch.float8_e4m3fn)
        >>> out = fa3.forward(q, k, fa3.transpose_v(v))
    """
    return TransposedV(TRANSPOSE.execute(TransposeCall(v))[0], v.shape)


class Transposed(ctypes.Structure):
    """FP8 V as (batch, head, dim, column). Ragged sequences start at multiples of `alignment` columns."""

    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int32) for name in ("heads", "columns", "alignment")))

    @classmethod
    def of(cls, values: Spec, keys: int, ragged_sequences: int) -> "Transposed":
        alignment = column_alignment(keys, ragged_sequences or 1)
        return cls(values.address, values.shape[1], values.shape[3], alignment)


class TransposeParams(ctypes.Structure):
    _fields_ = (("v", Rows), ("out", Transposed), ("lengths", Lengths), ("tiles", ctypes.c_uint32))


def column_alignment(keys: int, sequences: int) -> Any:
    """Whole cache lines, unless that would waste much. It is arithmetic so that symbolic sizes need no guard."""
    return 16 + 112 * torch.sym_min(torch.sym_max(keys - 1024 * sequences, 0), 1)


def transposed_shape(shape: tuple[int, ...], ragged_sequences: int = 0) -> tuple[int, ...]:
    batch, keys, heads, value_dim = shape
    alignment = column_alignment(keys, ragged_sequences or 1)
    return batch, heads, round_up(value_dim, 16), round_up(keys, alignment) + alignment * ragged_sequences


@functools.cache
def transpose_program(value_dim: int, ragged: bool = False) -> Program:
    value_dim = round_up(value_dim, 16)
    return make_program(
        f"the{' ragged' * ragged} V transpose for head dim {value_dim}",
        "csrc/cutlass_kernels/transpose_v.cuh",
        "transpose_v",
        TransposeParams,
        {"head_dim": value_dim, "ragged": ragged},
        threads=2 * value_dim,
    )


def plan_transpose(v: Spec, builder: PlanBuilder, allocate: Callable[..., Spec], offsets: Spec | None = None) -> Spec:
    """`v` is readable, and `offsets` are those of a ragged batch."""
    (batch, keys, heads, value_dim), sequences = v.shape, offsets.shape[0] - 1 if offsets else 0
    out, tiles = allocate(transposed_shape(v.shape, sequences), FP8), count_tiles(keys, sequences)
    lengths = Lengths(address_of(offsets), keys, sequences)
    params = TransposeParams(Rows.of(v), Transposed.of(out, keys, sequences), lengths, tiles)
    builder.launch(params, Launch(transpose_program(value_dim, offsets is not None), batch * heads * tiles))
    return out


class TransposeCall(NamedTuple):
    v: torch.Tensor


class Transpose(Operation[TransposeCall]):
    name, call_type = "transpose_v", TransposeCall

    def check(self, call: Any) -> Spec:
        v = call.v
        check_tensor("v", v)
        check_shape("v", v.shape, most_dim=MAX_SMALL_DIM)
        if v.dtype != FP8:
            raise TypeError(f"v has dtype {v.dtype}, but only {FP8} is transposed; pass a 16-bit V to forward as it is")
        check_device("v", v.device)
        return v

    def plan(self, problem: Spec, builder: PlanBuilder) -> tuple[Spec] | None:
        return (plan_transpose(builder.readable(problem), builder, builder.new),) if problem.numel() else None

    def in_pytorch(self, problem: Spec, call: TransposeCall, tensors: Tensors) -> Results:
        (v,), (data,) = call, self.fake(call)
        if v.numel():
            padding = (0, data.shape[2] - v.shape[3], 0, 0, 0, data.shape[3] - v.shape[1])
            padded = torch.nn.functional.pad(v.view(torch.uint8), padding)
            data.view(torch.uint8).copy_(einops.rearrange(padded, f"{_PLAIN} -> {_STORED}", **_RUN))
        return (data,)

    def fake(self, call: TransposeCall) -> Results:
        return (call.v.new_empty(transposed_shape(call.v.shape)),)

    def axes(self, call: TransposeCall) -> tuple[dict[str, Axes], tuple[Axes, ...]]:
        return {"v": Axes(-4, -2)}, (Axes(-4, -3),)


TRANSPOSE = Transpose()


def restore_v(data: torch.Tensor, keys: int, value_dim: int) -> torch.Tensor:
    padded = einops.rearrange(data.view(torch.uint8), f"{_STORED} -> {_PLAIN}", **_RUN)
    return padded[:, :keys, :, :value_dim].view(FP8)
