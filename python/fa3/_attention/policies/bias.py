"""A tensor that is added to the scores. See hopper/bias.cuh."""

import ctypes
from typing import Any, NamedTuple

import torch

from ..._base.checks import check_same_device, check_tensor
from ..._base.dtypes import FLOATS
from ..._base.plan import PlanBuilder
from ..._base.rows import Rows
from ..._base.spec import Spec
from ..inputs import Inputs
from .sequences import Sequences


class BiasRows(ctypes.Structure):
    """Rows are queries and columns are pairs of keys, unless the bias lies in squares."""

    _fields_ = (("rows", Rows), ("last_row", ctypes.c_int32), ("last_column", ctypes.c_uint32))

    @classmethod
    def of(cls, spec: Spec, column_elements: int) -> "BiasRows":
        strides = [stride if size > 1 else 0 for size, stride in zip(spec.shape, spec.strides, strict=True)]
        rows = Rows.of(spec.viewed(spec.shape, strides).transpose(1, 2))
        return cls(rows, spec.shape[2] - 1, spec.shape[3] // column_elements - 1)


FIELDS = (("bias", BiasRows),)
SQUARE = 16  # queries, and keys


class Bias(NamedTuple):
    shape: tuple[int, ...]  # as it was given, with four axes
    values: Spec  # with `expand` undone
    in_squares: bool = False

    @property
    def dtype(self) -> torch.dtype:
        """What kernels read."""
        return self.values.dtype if self.values.dtype in FLOATS else torch.float32

    def prepared(self, builder: PlanBuilder) -> "Bias":
        values = self.values
        if values.shape[3] == 1:  # kernels read pairs of keys
            values = values.viewed((*values.shape[:3], 2), (*values.strides[:3], 0))
            return self._replace(values=builder.contiguous(values, self.dtype))
        return self._replace(values=builder.readable(values, self.dtype))

    def rows(self) -> BiasRows:
        return BiasRows.of(self.values, SQUARE**2 if self.in_squares else 2)


def check_bias(call: Any, inputs: Inputs, sequences: Sequences) -> Bias | None:
    if (bias := call.bias) is None:
        return None
    check_tensor("bias", bias)
    if not bias.dtype.is_floating_point:
        raise TypeError(f"bias has dtype {bias.dtype}, but must have a floating-point one; a boolean tensor is a mask")
    check_same_device("bias", bias.device, inputs.q.device)
    return Bias(sequences.check_covered("bias", bias.shape, inputs.heads), bias.without_repeats().with_axes(4))
