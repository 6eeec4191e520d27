"""A hook with the tensors and numbers that it reads, and how kernels are passed those."""

import ctypes
from typing import Any, NamedTuple

import torch

from .._base.checks import check_dtype, check_same_device
from .._base.spec import Spec, Tensors
from .cpp import Hook
from .lower import lower
from .numbers import Number, with_parameters
from .slope import slope_steps
from .steps import MOST_AXES, MOST_TENSORS, STORED_TYPES, Step, bounded, evaluate

CAPTURED_NAME = "a tensor in score_mod"
_PARAMETER_TYPES = {torch.float32: ctypes.c_float, torch.int64: ctypes.c_int64}


class Captured(ctypes.Structure):
    """A tensor that a hook reads. Strides count bytes."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((f"stride{axis}", ctypes.c_int64) for axis in range(MOST_AXES)),
        *((f"size{axis}", ctypes.c_int32) for axis in range(MOST_AXES)),
    )

    @classmethod
    def of(cls, spec: Spec) -> "Captured":
        strides = [stride * spec.itemsize for stride in spec.strides] + [0] * (MOST_AXES - spec.ndim)
        return cls(spec.address, *strides, *spec.shape)


def hook_fields(*hooks: Hook) -> tuple[tuple[str, Any], ...]:
    """They come last in a kernel's parameters, so that the kernels around it need not know of the hooks."""
    fields: list[tuple[str, Any]] = []
    for hook in hooks:
        fields += [(f"{hook.prefix}captured{index}", Captured) for index in range(hook.tensors)]
        types = (_PARAMETER_TYPES.get(kind, ctypes.c_int32) for kind in hook.parameters)
        fields += [(f"{hook.prefix}number{index}", each) for index, each in enumerate(types)]
    return tuple(fields)


class BoundHook(NamedTuple):
    steps: tuple[Step, ...]
    captured: tuple[Spec, ...]
    numbers: tuple[Number, ...] = ()  # its parameters, once it is prepared

    def prepared(self) -> "BoundHook":
        steps, numbers = with_parameters(self.steps)
        return BoundHook(steps, self.captured, numbers)

    def fill(self, params: Any, prefix: str = "") -> None:
        for index, spec in enumerate(self.captured):
            setattr(params, f"{prefix}captured{index}", Captured.of(spec))
        for index, number in enumerate(self.numbers):
            setattr(params, f"{prefix}number{index}", number)

    def loads_of(self, number: int) -> list[int]:
        """The steps that read one of the captured tensors."""
        return [place for place, step in enumerate(self.steps) if step.op == "load" and step.detail[0] == number]

    def evaluate(self, tensors: Tensors, *inputs: torch.Tensor) -> torch.Tensor:
        """On the CPU, as are the methods below."""
        return evaluate(self.steps, [spec.bind(tensors) for spec in self.captured], *inputs)

    def slopes(self, tensors: Tensors, inputs: Tensors, by: int = 0) -> torch.Tensor:
        return self._replace(steps=slope_steps(self.steps, by)).evaluate(tensors, *inputs)

    def elements(self, tensors: Tensors, inputs: Tensors, load: int) -> torch.Tensor:
        """Which ones a step reads, counted as in a contiguous tensor."""
        step, found = self.steps[load], torch.zeros((), dtype=torch.int64, device="cpu")
        for operand, size in zip(step.operands, self.captured[step.detail[0]].shape, strict=False):
            found = found * size + bounded(
                self._replace(steps=self.steps[: operand + 1]).evaluate(tensors, *inputs), size
            )
        return found


def bind(text: str, listed: tuple[Spec, ...], device: torch.device) -> BoundHook:
    """Checks a tape, and the tensors that it reads."""
    steps, loaded = lower(text, tuple((spec.shape, spec.dtype) for spec in listed))
    if len(loaded) > MOST_TENSORS:
        raise ValueError(f"score_mod reads more than {MOST_TENSORS} tensors, which is the most that it may")
    return BoundHook(steps, tuple(_check_captured(listed[number], device) for number in loaded))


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
