"""Launches kernels whose parameters were filled in beforehand, with placeholders for the addresses.

A loaded stage is never changed, so threads share it. Each launch copies it into memory of the thread's own, and patches
the addresses there.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from . import kernel
from .driver import check, cuda
from .kernel import Launch, LaunchConfig
from .tensor_map import Encoding, TensorMap, encode

_OFFSET_BITS = 48
# A stage's image has the configs of its launches, and then their parameters.
_MOST_LAUNCHES, _CONFIG_BYTES, _MOST_PARAMS_BYTES = 4, 64, 4096
_PARAMS_START, _MAP_BYTES = _MOST_LAUNCHES * _CONFIG_BYTES, ctypes.sizeof(TensorMap)
_STREAM = -1  # its place among the addresses


def placeholder(number: int) -> int:
    """Stands for the address that a launch is given in this place. Offsets can be added to it."""
    return (number + 1) << _OFFSET_BITS


def read_placeholder(address: int) -> tuple[int, int]:
    """Its number and its offset."""
    return (address >> _OFFSET_BITS) - 1, address & ((1 << _OFFSET_BITS) - 1)


class Stage(NamedTuple):
    """Launches that read the same parameters, or the start of them. Making one needs no driver."""

    params: Any  # a ctypes structure, whose pointers are null or placeholders
    launches: tuple[Launch, ...]
    tensor_maps: dict[str, tuple[Encoding, int]]  # by field: what it describes, and that tensor's placeholder


class LoadedStage(NamedTuple):
    image: bytes
    pointers: tuple[tuple[int, int, int], ...]  # a 64-bit word of the image, an address's number, and an offset
    tensor_maps: tuple[tuple[int, int, int], ...]  # likewise, for 128 bytes of the image
    kernels: tuple[ctypes.c_void_p, ...]
    params_type: Any

    def refilled(self, fill: Callable[..., None], *arguments: Any) -> "LoadedStage":
        """A copy whose parameters `fill(params, *arguments)` has changed. Its pointers and maps stay as they are."""
        image = bytearray(self.image)
        fill(self.params_type.from_buffer(image, _PARAMS_START), *arguments)
        return LoadedStage(bytes(image), *self[1:])


def _pointer_offsets(kind: Any, start: int) -> Iterator[int]:
    if kind is ctypes.c_void_p:
        yield start
    elif issubclass(kind, ctypes.Structure):
        for name, member, *_ in kind._fields_:
            yield from _pointer_offsets(member, start + getattr(kind, name).offset)
    elif issubclass(kind, ctypes.Array) and kind is not TensorMap:
        for index in range(kind._length_):
            yield from _pointer_offsets(kind._type_, start + index * ctypes.sizeof(kind._type_))


@functools.lru_cache(maxsize=256)
def _pointer_words(params_type: Any) -> tuple[int, ...]:
    return tuple(offset // 8 for offset in _pointer_offsets(params_type, _PARAMS_START))


def load_stage(stage: Stage, device: int) -> LoadedStage:
    """Compiles what the cache lacks. The thread must have a context."""
    params, launches, params_type = stage.params, stage.launches, stage.params.__class__
    assert len(launches) <= _MOST_LAUNCHES
    maps = []
    for name, (encoding, address) in stage.tensor_maps.items():
        setattr(params, name, encode(encoding))
        maps.append(((_PARAMS_START + getattr(params_type, name).offset) // _MAP_BYTES, *read_placeholder(address)))
    configs = b"".join(bytes(kernel.configure(each)).ljust(_CONFIG_BYTES, b"\0") for each in launches)
    image = configs.ljust(_PARAMS_START, b"\0") + bytes(params)
    words = memoryview(image).cast("Q")
    pointers = [(word, *read_placeholder(words[word])) for word in _pointer_words(params_type) if words[word]]
    pointers += [((nth * _CONFIG_BYTES + LaunchConfig.stream.offset) // 8, _STREAM, 0) for nth in range(len(launches))]
    kernels = tuple(kernel.load(each.program, device) for each in launches)
    return LoadedStage(image, tuple(pointers), tuple(maps), kernels, params_type)


class _ThreadMemory(threading.local):
    """Where a thread patches a stage's image, with ready-made pointers into it."""

    def __init__(self) -> None:
        size = _PARAMS_START + _MOST_PARAMS_BYTES
        storage = ctypes.create_string_buffer(size + _MAP_BYTES)
        skipped = -ctypes.addressof(storage) % _MAP_BYTES  # which aligns the tensor maps
        start, image = ctypes.addressof(storage) + skipped, memoryview(storage).cast("B")[skipped : skipped + size]
        configs, maps = (
            [ctypes.c_void_p(start + offset) for offset in range(0, end, step)]
            for end, step in ((_PARAMS_START, _CONFIG_BYTES), (size, _MAP_BYTES))
        )
        self.views = image, image.cast("Q"), configs, maps, (ctypes.c_void_p * 1)(start + _PARAMS_START)
        self.device = (ctypes.c_int * 1)()


_memory = _ThreadMemory()


def has_context(device: int) -> bool:
    """Whether the thread has any context of this GPU. A green one must be kept, or its streams lose their order."""
    found = _memory.device
    return not cuda.cuCtxGetDevice(found) and found[0] == device


def launch(stages: Sequence[LoadedStage], addresses: Sequence[int]) -> None:
    """`addresses` are those that the placeholders number, and last the stream."""
    own_image, words, configs, maps, arguments = _memory.views
    for image, pointers, tensor_maps, kernels, _ in stages:
        own_image[: len(image)] = image
        for word, number, offset in pointers:
            words[word] = addresses[number] + offset
        for index, number, offset in tensor_maps:
            if status := cuda.cuTensorMapReplaceAddress(maps[index], ctypes.c_void_p(addresses[number] + offset)):
                check(status)
        for index, function in enumerate(kernels):
            if status := cuda.cuLaunchKernelEx(configs[index], function, arguments, None):
                check(status)
