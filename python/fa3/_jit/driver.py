"""The CUDA driver, through ctypes: on the launch path, the conversions of cuda.bindings cost more than the calls."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings.driver import CUresult

# These never wait, so they keep the interpreter's lock: getting it back from a busy thread takes milliseconds.
_INSTANT = ("cuCtxGetDevice", "cuTensorMapEncodeTiled")
_MULTIPROCESSOR_COUNT = 16


class _Library:
    """Loads the driver when its first function is asked for. Pointers must be passed as ctypes objects."""

    def __getattr__(self, name: str) -> Any:
        function = getattr((ctypes.PyDLL if name in _INSTANT else ctypes.CDLL)("libcuda.so.1"), name)
        setattr(self, name, function)
        return function


cuda = _Library()


def check(status: int) -> None:
    if status:
        raise RuntimeError(f"a CUDA driver call in fa3 failed with {CUresult(status).name}")


def query(kind: Any, function: Any, *arguments: Any) -> Any:
    """The value that a driver function leaves in its first argument."""
    result = kind()
    check(function(ctypes.byref(result), *arguments))
    return result.value


@functools.cache
def multiprocessors(device: int) -> int:
    return query(ctypes.c_int, cuda.cuDeviceGetAttribute, _MULTIPROCESSOR_COUNT, device)


@functools.cache
def _primary_context(device: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(query(ctypes.c_void_p, cuda.cuDevicePrimaryCtxRetain, device))


@contextmanager
def primary_context(device: int) -> Iterator[None]:
    """For a thread that has no context yet, or one of another GPU."""
    check(cuda.cuCtxPushCurrent_v2(_primary_context(device)))
    try:
        yield
    finally:
        query(ctypes.c_void_p, cuda.cuCtxPopCurrent_v2)
