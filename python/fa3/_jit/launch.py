"""Launches kernels whose parameters were filled in beforehand, with placeholders for the addresses.

A loaded stage never changes, so threads share it. To launch it, one call of `struct` writes its fixed bytes and the new
addresses into memory of the thread's own.
"""

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from . import kernel
from .driver import check, cuda
from .kernel import Launch, LaunchConfig
from .tensor_map import Encoding, TensorMap, encode

_OFFSET_BITS = 48
# A stage's image has the configs of its launches, and then their parameters.
_MOST_LAUNCHES, _CONFIG_BYTES, _MOST_PARAMS_BYTES, _ALIGNMENT = 4, 64, 4096, 64
_PARAMS_START = _MOST_LAUNCHES * _CONFIG_BYTES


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
    variables: tuple[str, ...] = ()  # fields, such as "rows.stride", that can be given new values later


class LoadedStage(NamedTuple):
    """Its image is written from these sources: the addresses, the stream, the `offsets` applied, and `constants`."""

    offsets: tuple[tuple[int, int], ...]  # for pointers into a tensor: its number, and how far in
    constants: tuple[Any, ...]  # the variables' values, and then the runs of bytes that lie between the other sources
    arrange: Callable[[Sequence[Any]], Sequence[Any]]  # puts the sources in the image's order
    write: Callable[..., None]
    kernels: tuple[tuple[int, ctypes.c_void_p], ...]  # numbered
    has_variables: bool

    def with_values(self, first: int, values: tuple[Any, ...]) -> "LoadedStage":
        """For its variables from the `first` on."""
        constants = self.constants[:first] + values + self.constants[first + len(values) :]
        return LoadedStage(self.offsets, constants, self.arrange, self.write, self.kernels, True)


def _pointer_offsets(kind: Any, start: int) -> Iterator[int]:
    if kind is ctypes.c_void_p or kind is TensorMap:  # which begins with its tensor's address
        yield start
    elif issubclass(kind, ctypes.Structure):
        for name, member, *_ in kind._fields_:
            yield from _pointer_offsets(member, start + getattr(kind, name).offset)
    elif issubclass(kind, ctypes.Array):
        for index in range(kind._length_):
            yield from _pointer_offsets(kind._type_, start + index * ctypes.sizeof(kind._type_))


@functools.lru_cache(maxsize=256)
def _pointer_words(params_type: Any) -> tuple[int, ...]:
    return tuple(offset // 8 for offset in _pointer_offsets(params_type, _PARAMS_START))


def _find_field(kind: Any, path: str) -> tuple[int, str]:
    """Its place in the image, and its code for `struct`."""
    offset = _PARAMS_START
    for name in path.split("."):
        offset, kind = offset + getattr(kind, name).offset, dict(kind._fields_)[name]
    return offset, {ctypes.c_int32: "i", ctypes.c_int64: "q", ctypes.c_float: "f"}[kind]


class _Recipe(NamedTuple):
    offsets: tuple[tuple[int, int], ...]
    read_constants: Callable[[bytearray], tuple[Any, ...]]
    arrange: Callable[[Sequence[Any]], Sequence[Any]]
    write: Callable[..., None]


@functools.lru_cache(maxsize=1024)
def _recipe(
    params_type: Any, variables: tuple[str, ...], pointers: tuple[int, ...], launches: int, count: int
) -> _Recipe:
    """How an image with these placeholders is taken apart and put together. `count` is the number of addresses."""
    offsets: list[tuple[int, int]] = []
    slots = {nth * _CONFIG_BYTES + LaunchConfig.stream.offset: ("Q", count) for nth in range(launches)}
    for word, pointer in zip(_pointer_words(params_type), pointers, strict=True):
        number, offset = read_placeholder(pointer)
        if offset:
            offsets.append((number, offset))
        if pointer:
            slots[8 * word] = "Q", count + len(offsets) if offset else number
    first_constant, fields = count + 1 + len(offsets), [_find_field(params_type, path) for path in variables]
    slots |= {place: (code, first_constant + index) for index, (place, code) in enumerate(fields)}

    codes, sources, constants, end = "<", [], len(fields), 0
    for place, (code, source) in sorted({**slots, _PARAMS_START + ctypes.sizeof(params_type): ("", 0)}.items()):
        if place > end:
            codes, constants = f"{codes}{place - end}s", constants + 1
            sources.append(first_constant + constants - 1)
        codes, end = codes + code, place + struct.calcsize(f"<{code}")
        sources += [source] if code else []
    layout = struct.Struct(codes)
    pick = operator.itemgetter(*(sources.index(first_constant + index) for index in range(constants)))
    return _Recipe(
        tuple(offsets), lambda image: pick(layout.unpack(image)), operator.itemgetter(*sources), layout.pack_into
    )


def load_stage(stage: Stage, device: int, address_count: int) -> LoadedStage:
    """Compiles what the cache lacks. The thread must have a context."""
    params, launches, params_type = stage.params, stage.launches, stage.params.__class__
    assert len(launches) <= _MOST_LAUNCHES
    configs = b"".join([bytes(kernel.configure(each)).ljust(_CONFIG_BYTES, b"\0") for each in launches])
    image = bytearray(configs.ljust(_PARAMS_START, b"\0") + bytes(params))
    for name, (encoding, address) in stage.tensor_maps.items():
        struct.pack_into(
            "<Q120s", image, _PARAMS_START + getattr(params_type, name).offset, address, encode(encoding)[8:]
        )
    words = memoryview(image).cast("Q")
    pointers = tuple([words[word] for word in _pointer_words(params_type)])
    offsets, read_constants, arrange, write = _recipe(
        params_type, stage.variables, pointers, len(launches), address_count
    )
    kernels = tuple(enumerate([kernel.load(each.program, device) for each in launches]))
    return LoadedStage(offsets, read_constants(image), arrange, write, kernels, bool(stage.variables))


class _ThreadMemory(threading.local):
    """Where a thread writes a stage's image, with ready-made pointers into it."""

    def __init__(self) -> None:
        storage = ctypes.create_string_buffer(_PARAMS_START + _MOST_PARAMS_BYTES + _ALIGNMENT)
        skipped = -ctypes.addressof(storage) % _ALIGNMENT
        start = ctypes.addressof(storage) + skipped
        configs = [ctypes.byref(storage, skipped + offset) for offset in range(0, _PARAMS_START, _CONFIG_BYTES)]
        self.views = memoryview(storage), skipped, configs, ctypes.byref(ctypes.c_void_p(start + _PARAMS_START))
        self.device = (ctypes.c_int * 1)()


_memory = _ThreadMemory()


def has_context(device: int) -> bool:
    """Whether the thread has any context of this GPU. A green one must be kept, or its streams lose their order."""
    found = _memory.device
    return not cuda.cuCtxGetDevice(found) and found[0] == device


def launch(stages: Sequence[LoadedStage], addresses: list[int]) -> None:
    """`addresses` are those that the placeholders number, and last the stream."""
    memory, start, configs, arguments = _memory.views
    for offsets, constants, arrange, write, kernels, _ in stages:
        inner = [addresses[number] + offset for number, offset in offsets] if offsets else ()
        write(memory, start, *arrange((*addresses, *inner, *constants)))
        for index, function in kernels:
            if status := cuda.cuLaunchKernelEx(configs[index], function, arguments, None):
                check(status)
