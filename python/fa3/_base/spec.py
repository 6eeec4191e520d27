"""All that checks and planners know of a tensor."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from .._jit import tensor_map
from .._jit.launch import read_placeholder
from .._jit.tensor_map import ALIGNMENT

# In a call: a tensor, or its Spec while the call is checked and planned.
Operand: TypeAlias = Any
Tensors = tuple[torch.Tensor, ...]


class Spec(NamedTuple):
    """A tensor's description, or that of a view that starts where it does. It has no values, and a placeholder for its
    address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    address: int
    misalignment: int = 0  # the real address modulo 16
    requires_grad: bool = False  # and gradients are enabled

    def __repr__(self) -> str:
        return f"a tensor of shape {tuple(self.shape)}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def number(self) -> int:
        """Its place among the tensors of a call, which are followed by those that the plan makes."""
        return read_placeholder(self.address)[0]

    def numel(self) -> int:
        return math.prod(self.shape)

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> "Spec":
        return Spec(tuple(shape), tuple(strides), *self[2:])

    def transpose(self, first: int, second: int) -> "Spec":
        shape, strides = list(self.shape), list(self.strides)
        shape[first], shape[second] = shape[second], shape[first]
        strides[first], strides[second] = strides[second], strides[first]
        return self.viewed(shape, strides)

    def select(self, axis: int, index: int) -> "Spec":
        """Only for what a kernel reads, since `bind` knows no offsets."""
        kept = self.viewed(*(sizes[:axis] + sizes[axis + 1 :] for sizes in (self.shape, self.strides)))
        return kept._replace(address=self.address + index * self.strides[axis] * self.itemsize)

    def with_axes(self, count: int) -> "Spec":
        """With axes of size 1 in front, up to this number."""
        missing = count - len(self.shape)
        return self.viewed((1,) * missing + tuple(self.shape), (0,) * missing + self.strides) if missing else self

    def without_repeats(self) -> "Spec":
        """With `expand` undone."""
        axes = zip(self.shape, self.strides, strict=True)
        return self.viewed([min(size, 1) if stride == 0 else size for size, stride in axes], self.strides)

    def bind(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """This view of the real tensor."""
        return tensors[self.number].detach().as_strided(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size <= 1 or stride == wanted for size, stride, wanted in axes)

    @property
    def is_addressable(self) -> bool:
        """Whether TMA and 16-byte accesses can reach its rows."""
        shape, strides = self.shape, self.strides
        elements = shape[-1]
        for axis in range(len(shape) - 1):
            elements |= strides[axis] if shape[axis] > 1 else 0
        return strides[-1] == 1 and (elements * self.dtype.itemsize | self.misalignment) % ALIGNMENT == 0

    def tensor_map(self, box: tensor_map.Box, ragged_axis: int | None = None) -> tuple[tensor_map.Encoding, int]:
        """As a Stage takes it, for a (batch, head, row, column) view."""
        return tensor_map.describe(self.shape, self.strides, self.dtype.itemsize, box, ragged_axis), self.address


def address_of(spec: Spec | None) -> int | None:
    return None if spec is None else spec.address


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)
