"""Loads programs on a GPU and launches them on PyTorch's current stream."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from . import cache
from .program import ENTRY_POINT, Program
from .status import checked

_PARAMS_ALIGNMENT = 64  # a tensor map's


@functools.cache
def _primary_context(device: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Driver calls need the device's context, which a new thread, or one working on another GPU, does not have."""
    checked(driver.cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@functools.cache
def _load(program: Program, device: int) -> Any:
    cubin = cache.cubin(program)
    with on_device(device):
        function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), ENTRY_POINT.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, program.shared_bytes))
    return function


@functools.cache
def _attributes(cluster_size: int) -> list[Any]:
    # Every kernel waits for its predecessor itself, so its launch and its prologue can overlap that one's end.
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = cluster_size
    cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
    return [overlap, cluster] if cluster_size > 1 else [overlap]


def _configure(program: Program, blocks: int, cluster_size: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, program.threads, program.shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.attrs = _attributes(cluster_size)
    config.numAttrs = len(_attributes(cluster_size))
    return config


@functools.cache
def multiprocessors(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@functools.cache
def resident_clusters(program: Program, device: int, cluster_size: int) -> int:
    """How many clusters run at once, for a program that fills a multiprocessor with one block."""
    if cluster_size == 1:
        return multiprocessors(device)
    function, config = _load(program, device), _configure(program, cluster_size, cluster_size)
    with on_device(device):
        return int(checked(driver.cuOccupancyMaxActiveClusters(function, config)))


class Launch:
    """A kernel with its grid and its parameters. Set `params`, then call it; one thread at a time."""

    def __init__(self, program: Program, device: int, blocks: int, cluster_size: int = 1) -> None:
        self._function = _load(program, device)
        self._config = _configure(program, blocks, cluster_size)
        self._device, self._context, self._stream = device, int(_primary_context(device)), 0
        # Room to align the start, and for the padding that C++ adds at the end.
        storage = ctypes.create_string_buffer(ctypes.sizeof(program.params) + 2 * _PARAMS_ALIGNMENT)
        self.params: Any = program.params.from_buffer(storage, -ctypes.addressof(storage) % _PARAMS_ALIGNMENT)
        self._arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self.params))
        self._arguments_address = ctypes.addressof(self._arguments)
        self.tensor_maps: list[tuple[int, Any]] = []

    def companion(self, program: Program, blocks: int) -> "Launch":
        """A launch that reads this one's parameters, or the start of them."""
        other = Launch(program, self._device, blocks)
        other.params, other._arguments[0] = self.params, ctypes.addressof(self.params)
        return other

    def __call__(self, *addresses: int) -> None:
        """Takes the addresses that `tensor_maps` index."""
        if int(driver.cuCtxGetCurrent()[1]) != self._context:
            with on_device(self._device):
                return self(*addresses)
        for index, handle in self.tensor_maps:
            if (result := driver.cuTensorMapReplaceAddress(handle, addresses[index]))[0]:
                checked(result)
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        checked(driver.cuLaunchKernelEx(self._config, self._function, self._arguments_address, 0))
