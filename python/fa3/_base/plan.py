"""A plan is what a call does on the GPU: the tensors to make, and the launches to fill them. It is pure data."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._jit import driver, kernel
from .._jit.kernel import Launch
from .._jit.launch import LoadedStage, Stage, has_context, launch, load_stage, placeholder
from .._jit.program import Program
from .._jit.tensor_map import ALIGNMENT, Encoding
from . import torch_private
from .dtypes import as_bits
from .memory import span
from .signature import picker
from .sizes import round_up
from .spec import Spec, contiguous_strides

_SCRATCH_ALIGNMENT = 512  # as PyTorch's allocator has it
Results = tuple[Any, ...]  # tensors, and None for those that a call does not ask for


class Gpu(NamedTuple):
    """What planners need to know of a GPU."""

    multiprocessors: int
    resident_clusters: Callable[[Program, int], int]  # of a size, for a program that fills a multiprocessor

    @classmethod
    def at(cls, index: int) -> "Gpu":
        return cls(driver.multiprocessors(index), functools.partial(kernel.resident_clusters, index))


USUAL_GPU = Gpu(132, lambda _, size: 132 // size)  # an H100 SXM or an H200, for planning without one


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    source: Spec | None = None  # which it starts as a copy of


class Plan(NamedTuple):
    buffers: tuple[Buffer, ...]  # numbered after the call's own tensors
    stages: tuple[Stage, ...]
    copies_back: tuple[tuple[Spec, Spec], ...]  # to the first from the second, after the launches
    results: tuple[int | None, ...]
    spans: tuple[int, ...]  # of the call's tensors in memory

    @property
    def programs(self) -> list[Program]:
        return [each.program for stage in self.stages for each in stage.launches]

    def load(self, device: int) -> "LoadedPlan":
        with driver.primary_context(device):
            stages = tuple(load_stage(stage, device, len(self.spans) + len(self.buffers)) for stage in self.stages)
        results = picker([-1 if number is None else number for number in self.results])
        return LoadedPlan(self.buffers, stages, self.copies_back, results, self.spans, device)


class PlanBuilder:
    """What a planner writes its plan with. Nothing is allocated or launched here."""

    def __init__(self, gpu: Gpu, inputs: Sequence[Spec]) -> None:
        self.gpu, self._device, self._inputs = gpu, inputs[0].device, len(inputs)
        self._spans = tuple(span(spec.shape, spec.strides, spec.itemsize) for spec in inputs)
        self._buffers: list[Buffer] = []
        self._stages: list[Stage] = []
        self._copies_back: list[tuple[Spec, Spec]] = []
        self._scratch: Spec | None = None
        self._scratch_bytes = 0

    def new(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = (), source: Spec | None = None
    ) -> Spec:
        """A tensor of its own, by default contiguous."""
        buffer = Buffer(tuple(shape), tuple(strides) or contiguous_strides(shape), dtype, source)
        self._buffers.append(buffer)
        return Spec(
            buffer.shape, buffer.strides, dtype, self._device, placeholder(self._inputs + len(self._buffers) - 1)
        )

    def zeros(self, size: int, dtype: torch.dtype) -> Spec:
        """A copy of no elements, which is padded."""
        return self.new((size,), dtype, source=Spec((0,), (1,), dtype, self._device, placeholder(0)))

    def scratch(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> Spec:
        """Memory that only kernels use. All of it is one allocation."""
        self._scratch = self._scratch or self.new((0,), torch.uint8)
        start = round_up(self._scratch_bytes, _SCRATCH_ALIGNMENT)
        self._scratch_bytes = start + math.prod(shape) * dtype.itemsize
        return Spec(tuple(shape), contiguous_strides(shape), dtype, self._device, self._scratch.address + start)

    def contiguous(self, spec: Spec, dtype: torch.dtype | None = None) -> Spec:
        """The tensor itself, or a copy if it is not contiguous or has another dtype."""
        dtype = dtype or spec.dtype
        return spec if spec.is_contiguous and dtype == spec.dtype else self.new(spec.shape, dtype, source=spec)

    def with_contiguous_rows(self, spec: Spec) -> Spec:
        return spec if spec.strides[-1] == 1 else self.contiguous(spec)

    def readable(self, spec: Spec, dtype: torch.dtype | None = None) -> Spec:
        """The tensor itself, or a copy that TMA and 16-byte loads can read. Zeros pad its rows to 16 bytes."""
        dtype = dtype or spec.dtype
        if dtype == spec.dtype and spec.is_addressable:
            return spec
        return self.new(_padded(spec.shape, dtype), dtype, source=spec)

    def writable(self, spec: Spec) -> Spec:
        """The tensor itself, or a padded one that TMA and 16-byte stores can write, and that is then copied to it."""
        if spec.is_addressable:
            return spec
        padded = self.new(_padded(spec.shape, spec.dtype), spec.dtype)
        self._copies_back.append((spec, padded.viewed(spec.shape, padded.strides)))
        return padded

    def launch(
        self, params: Any, *launches: Launch, variables: tuple[str, ...] = (), **tensor_maps: tuple[Encoding, int]
    ) -> None:
        """Adds a Stage. `tensor_maps` go by the name of their field."""
        self._stages.append(Stage(params, launches, tensor_maps, variables))

    def finish(self, results: Sequence[Spec | None]) -> Plan:
        if self._scratch:
            self._buffers[self._scratch.number - self._inputs] = Buffer((self._scratch_bytes,), (1,), torch.uint8)
        numbers = tuple(None if result is None else result.number for result in results)
        return Plan(tuple(self._buffers), tuple(self._stages), tuple(self._copies_back), numbers, self._spans)


def _padded(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    return *shape[:-1], round_up(shape[-1], ALIGNMENT // dtype.itemsize)


class LoadedPlan(NamedTuple):
    """A plan whose kernels are compiled and loaded on a GPU."""

    buffers: tuple[Buffer, ...]
    stages: tuple[LoadedStage, ...]
    copies_back: tuple[tuple[Spec, Spec], ...]
    results: Callable[[tuple[Any, ...]], Results]  # picks them from all tensors, which None follows
    spans: tuple[int, ...]
    device: int

    def run(self, tensors: tuple[torch.Tensor, ...]) -> Results:
        buffers, stages, copies_back, results, _, device = self
        if not has_context(device):
            with driver.primary_context(device):
                return self.run(tensors)
        for shape, strides, dtype, source in buffers:
            tensors += (torch_private.empty_on_gpu(shape, strides, dtype),)
            if source:
                _copy_padded(tensors[-1], source.bind(tensors))
        launch(stages, [*map(torch.Tensor.data_ptr, tensors), torch_private.current_stream(device)])
        for target, source in copies_back:
            target.bind(tensors).copy_(source.bind(tensors))
        return results((*tensors, None))


def _copy_padded(target: torch.Tensor, source: torch.Tensor) -> None:
    if target.shape != source.shape:
        as_bits(target).zero_()
        target = target[..., : source.shape[-1]]
    target.copy_(source)
