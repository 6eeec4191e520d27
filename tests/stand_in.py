"""A stand-in for the CUDA driver. Under it CPU tensors pass for CUDA ones, and launches are recorded instead of run."""

import ctypes
import re
from types import SimpleNamespace
from typing import NamedTuple

import torch
from cuda.bindings import driver

from fa3._jit.program import Program
from fa3._jit.tensor_map import TensorMap

MULTIPROCESSORS = 132
_RESIDENT_CLUSTERS = {2: 66, 4: 32, 8: 16}  # an H100's


class Address(int):
    """A parameter that points to memory."""


class Launched(NamedTuple):
    program: Program
    blocks: int
    cluster_size: int
    stream: int
    params: dict  # those that are not zero, by their path in the struct

    @property
    def config(self):
        return dict(re.findall(r"(\w+) = (\w+);", self.program.source.partition("struct Config")[2]))


class StandIn:
    def __init__(self):
        self.launches, self.stream = [], 0
        self.storages = []  # of every tensor whose address was taken; kept, so that no address is used twice
        self._programs, self._encodings = [], []

    def install(self, monkeypatch):
        address_of = torch.Tensor.data_ptr

        def data_ptr(tensor):
            self.storages.append(tensor.untyped_storage())
            return address_of(tensor)

        changes = {"is_cuda": property(lambda _: True), "is_cpu": property(lambda _: False), "data_ptr": data_ptr}
        for name, value in changes.items():
            monkeypatch.setattr(torch.Tensor, name, value, raising=False)
        properties = SimpleNamespace(multi_processor_count=MULTIPROCESSORS)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False)
        monkeypatch.setattr("fa3._jit.launch._load", self._load)
        monkeypatch.setattr("fa3._jit.launch._primary_context", lambda _: 1)
        for name in ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuCtxGetCurrent"):
            monkeypatch.setattr(driver, name, lambda *_: (0, 1))
        for name in dir(self):
            if name.startswith("cu"):
                monkeypatch.setattr(driver, name, getattr(self, name))

    def _load(self, program, _device):
        self._programs.append(program)
        return len(self._programs) - 1

    def cuOccupancyMaxActiveClusters(self, _function, config):
        return 0, _RESIDENT_CLUSTERS[config.gridDimX]

    def cuTensorMapEncodeTiled(self, dtype, _rank, address, shape, strides, box, _steps, _interleave, swizzle, *_):
        self._encodings.append((int(dtype), *(tuple(map(int, each)) for each in (shape, strides, box)), int(swizzle)))
        words = (ctypes.c_uint64 * 16)(address, len(self._encodings))
        return 0, SimpleNamespace(getPtr=lambda: ctypes.addressof(words))

    def cuTensorMapReplaceAddress(self, handle, address):
        ctypes.c_uint64.from_address(handle.getPtr()).value = address
        return (0,)

    def cuLaunchKernelEx(self, config, function, arguments, _extra):
        program = self._programs[function]
        params = program.params.from_address(ctypes.c_void_p.from_address(arguments).value)
        cluster_size = config.attrs[1].value.clusterDim.x if config.numAttrs > 1 else 1
        fields = {path[1:]: value for path, value in self._fields("", type(params), params) if value}
        if not program.shared_bytes:  # it cannot use a tensor map
            fields = {path: value for path, value in fields.items() if not path.endswith((".address", ".encoding"))}
        self.launches.append(Launched(program, config.gridDimX, cluster_size, int(config.hStream), fields))
        return (0,)

    def _fields(self, path, kind, value):
        if kind is TensorMap:
            address, number = (ctypes.c_uint64 * 2).from_buffer(value)
            yield f"{path}.address", Address(address)
            yield f"{path}.encoding", number and self._encodings[number - 1]
        elif issubclass(kind, ctypes.Structure):
            for name, member in kind._fields_:
                yield from self._fields(f"{path}.{name}", member, getattr(value, name))
        elif issubclass(kind, ctypes.Array):
            for index, element in enumerate(value):
                yield from self._fields(f"{path}[{index}]", kind._type_, element)
        else:
            yield path, Address(value or 0) if kind is ctypes.c_void_p else value
