"""A stand-in for the CUDA driver. Under it CPU tensors pass for CUDA ones, and launches are recorded instead of run.

Its functions have the driver's C prototypes, so they see their arguments as the driver would.
"""

import ctypes
import re
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

import torch

from fa3._base.operation import OPERATIONS
from fa3._jit import driver, kernel, tensor_map
from fa3._jit.program import Program
from fa3._jit.tensor_map import TensorMap
from fa3.integrations._aten import _SDPA_PLANS

MULTIPROCESSORS = 132
DEVICE = -1  # what a CPU tensor gives as its index
PRIMARY_CONTEXT = 0x7F00_0000_0001
_RESIDENT_CLUSTERS = {2: 66, 4: 32, 8: 16}  # an H100's
_INVALID_VALUE, _INVALID_CONTEXT = 1, 201


class Address(int):
    """A parameter that points to memory."""


class Launched(NamedTuple):
    program: Program
    blocks: int
    cluster_size: int
    stream: int
    context: int
    params: dict  # those that are not zero, by their path in the struct

    @property
    def config(self):
        return dict(re.findall(r"(\w+) = (\w+);", self.program.source.partition("struct Config")[2]))


def forget_plans():
    for operation in OPERATIONS:
        operation.forget_plans()
    _SDPA_PLANS.clear()


def _prototype(*kinds):
    def mark(method):
        method.prototype = ctypes.CFUNCTYPE(c_int, *kinds)
        return method

    return mark


class StandIn:
    def __init__(self):
        self.launches, self.stream = [], 0
        self.contexts = [(PRIMARY_CONTEXT, DEVICE)]  # the stack, which all threads share here
        self.storages = []  # of every tensor whose address was taken; kept, so that no address is used twice
        self.programs, self._encodings = [], []

    def install(self, monkeypatch):
        """Call `forget` before and after, so that no plan or handle crosses over to the real driver."""
        address_of = torch.Tensor.data_ptr

        def data_ptr(tensor):
            self.storages.append(tensor.untyped_storage())
            return address_of(tensor)

        def empty(shape, strides, dtype):
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

        changes = {"is_cuda": property(lambda _: True), "is_cpu": property(lambda _: False), "data_ptr": data_ptr}
        for name, value in changes.items():
            monkeypatch.setattr(torch.Tensor, name, value, raising=False)
        monkeypatch.setattr("fa3._base.torch_private.empty_on_gpu", empty)
        monkeypatch.setattr("fa3._base.torch_private.current_stream", lambda _: self.stream)
        monkeypatch.setattr(kernel, "_loaded", {})
        monkeypatch.setattr(kernel.cache, "cubin", self._cubin)
        for name in dir(self):
            if name.startswith("cu"):
                method = getattr(self, name)
                untyped = ctypes.cast(method.prototype(method), ctypes.CFUNCTYPE(c_int))  # as a library's functions are
                monkeypatch.setitem(vars(driver.cuda), name, untyped)

    @staticmethod
    def forget():
        forget_plans()
        for function in (driver.multiprocessors, driver._primary_context, kernel.resident_clusters, tensor_map.encode):
            function.cache_clear()

    def _cubin(self, program):
        self.programs.append(program)
        return str(len(self.programs)).encode()

    @_prototype(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, result, _attribute, _device):
        result[0] = MULTIPROCESSORS
        return 0

    @_prototype(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(self, result, _device):
        result[0] = PRIMARY_CONTEXT
        return 0

    @_prototype(c_void_p)
    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append((context, DEVICE))
        return 0

    @_prototype(POINTER(c_void_p))
    def cuCtxPopCurrent_v2(self, _result):
        self.contexts.pop()
        return 0

    @_prototype(POINTER(c_int))
    def cuCtxGetDevice(self, result):
        if not self.contexts:
            return _INVALID_CONTEXT
        result[0] = self.contexts[-1][1]
        return 0

    @_prototype(POINTER(c_void_p), c_char_p, c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int)
    def cuLibraryLoadData(self, result, cubin, *_):
        result[0] = int(cubin)
        return 0

    @_prototype(POINTER(c_void_p), c_void_p, c_char_p)
    def cuLibraryGetKernel(self, result, library, _name):
        result[0] = library
        return 0

    @_prototype(c_int, c_int, c_void_p, c_int)
    def cuKernelSetAttribute(self, _attribute, shared_bytes, *_):
        return 0 if shared_bytes <= 227 * 1024 else _INVALID_VALUE

    @_prototype(POINTER(c_int), c_void_p, POINTER(kernel.LaunchConfig))
    def cuOccupancyMaxActiveClusters(self, result, _function, config):
        result[0] = _RESIDENT_CLUSTERS[config[0].grid[0]]
        return 0

    @_prototype(c_void_p, c_int, c_int, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, result, dtype, rank, address, shape, strides, box, _steps, _order, swizzle, *_):
        shape, strides, box = shape[:rank], strides[: rank - 1], box[:rank]
        fits = all(0 < size <= 2**32 for size in shape) and all(0 < size <= 256 for size in box)
        if result % 64 or not fits or any(stride % 16 or stride >= 2**40 for stride in strides):
            return _INVALID_VALUE
        self._encodings.append((dtype, shape, strides, box, swizzle))
        (c_uint64 * 2).from_address(result)[:] = address, len(self._encodings)
        return 0

    @_prototype(POINTER(kernel.LaunchConfig), c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernelEx(self, configs, function, arguments, _extra):
        program, config = self.programs[function - 1], configs[0]
        if not self.contexts or self.contexts[-1][1] != DEVICE:
            return _INVALID_CONTEXT
        if not 0 < config.grid[0] < 2**31 or config.block[0] != program.threads:
            return _INVALID_VALUE
        attributes = (kernel.LaunchAttribute * config.attribute_count).from_address(config.attributes)
        cluster_size = attributes[1].value[0] if len(attributes) > 1 else 1
        params = program.params.from_address(arguments[0])
        fields = {path[1:]: value for path, value in self._fields("", type(params), params) if value}
        if any(value % 16 for path, value in fields.items() if path.endswith(".address")):
            return _INVALID_VALUE
        if not program.shared_bytes:  # it cannot use a tensor map
            fields = {path: value for path, value in fields.items() if not path.endswith((".address", ".encoding"))}
        place = (config.stream or 0, self.contexts[-1][0])
        self.launches.append(Launched(program, config.grid[0], cluster_size, *place, fields))
        return 0

    def _fields(self, path, kind, value):
        if kind is TensorMap:
            address, number = (c_uint64 * 2).from_buffer(value)
            yield f"{path}.address", Address(address)
            yield f"{path}.encoding", number and self._encodings[number - 1]
        elif issubclass(kind, ctypes.Structure):
            for name, member in kind._fields_:
                yield from self._fields(f"{path}.{name}", member, getattr(value, name))
        elif issubclass(kind, ctypes.Array):
            for index, element in enumerate(value):
                yield from self._fields(f"{path}[{index}]", kind._type_, element)
        else:
            yield path, Address(value or 0) if kind is c_void_p else value
