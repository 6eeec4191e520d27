"""Loads programs into the driver, and describes their launches to it."""

import ctypes
import functools
from typing import NamedTuple

from . import cache
from .driver import check, cuda, multiprocessors, primary_context, query
from .program import ENTRY_POINT, Program

_MAX_DYNAMIC_SHARED_BYTES = 8
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6


class Launch(NamedTuple):
    program: Program
    blocks: int
    cluster_size: int = 1


class LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint32 * 16))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared_bytes", ctypes.c_uint32),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint32),
    )


# Every kernel waits for its predecessor itself, so its launch and its prologue can overlap that one's end.
_ATTRIBUTES = {
    size: (LaunchAttribute * 2)(
        LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)), LaunchAttribute(_CLUSTER_DIMENSION, (size, 1, 1))
    )
    for size in (1, 2, 4, 8)
}


def configure(launch: Launch) -> LaunchConfig:
    (program, blocks, cluster_size), attributes = launch, ctypes.addressof(_ATTRIBUTES[launch.cluster_size])
    count = 2 if cluster_size > 1 else 1
    return LaunchConfig((blocks, 1, 1), (program.threads, 1, 1), program.shared_bytes, None, attributes, count)


# Nothing is ever unloaded, because a captured CUDA graph may still launch it.
_loaded: dict[tuple[bytes, int], ctypes.c_void_p] = {}


def load(program: Program, device: int) -> ctypes.c_void_p:
    """A CUkernel. It belongs to no context, so it runs in whichever the caller's stream has."""
    key = (program.digest, device)
    if key not in _loaded:
        library = query(ctypes.c_void_p, cuda.cuLibraryLoadData, cache.cubin(program), None, None, 0, None, None, 0)
        name = ENTRY_POINT.encode()
        kernel = ctypes.c_void_p(query(ctypes.c_void_p, cuda.cuLibraryGetKernel, ctypes.c_void_p(library), name))
        check(cuda.cuKernelSetAttribute(_MAX_DYNAMIC_SHARED_BYTES, program.shared_bytes, kernel, device))
        _loaded[key] = kernel
    return _loaded[key]


@functools.lru_cache(maxsize=512)
def resident_clusters(device: int, program: Program, cluster_size: int) -> int:
    """How many clusters run at once, for a program that fills a multiprocessor with one block."""
    if cluster_size == 1:
        return multiprocessors(device)
    config = configure(Launch(program, cluster_size, cluster_size))
    with primary_context(device):
        return query(ctypes.c_int, cuda.cuOccupancyMaxActiveClusters, load(program, device), ctypes.byref(config))
