"""What the launchers share."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._jit import tensor_map

FP8 = torch.float8_e4m3fn
CPP_TYPES = {torch.bfloat16: "bfloat16_t", torch.float16: "half_t", FP8: "float_e4m3_t"}
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", FP8: "fp8"}

Function = TypeVar("Function", bound=Callable[..., Any])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def output_dtype(input_dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if input_dtype == FP8 else input_dtype


def untraced(function: Function) -> Function:
    """torch.compile cannot trace a launch, so there the function runs between the compiled graphs."""
    return cast(Function, torch.compiler.disable(function)) if torch.compiler.is_compiling() else function


def cache_per_thread(function: Function) -> Function:
    """Launches are patched in place before each use, so threads must not share them."""
    local = threading.local()

    def cached(*key: Any) -> Any:
        try:
            lookup = local.lookup
        except AttributeError:
            lookup = local.lookup = functools.lru_cache(maxsize=512)(function)
        return lookup(*key)

    return cast(Function, cached)


def heads_first(shape: tuple[int, ...], strides: tuple[int, ...], element_bytes: int) -> tensor_map.View:
    """A (batch, seq, head, dim) layout as TMA sees it."""
    (batch, tokens, heads, dim), (batch_stride, token_stride, head_stride, dim_stride) = shape, strides
    return tensor_map.View(
        (batch, heads, tokens, dim), (batch_stride, head_stride, token_stride, dim_stride), element_bytes
    )


@functools.lru_cache(maxsize=2048)
def _has_addressable_strides(shape: tuple[int, ...], strides: tuple[int, ...], element_bytes: int) -> bool:
    return tensor_map.View(shape, strides, element_bytes).addressable


def is_addressable(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % tensor_map.ALIGNMENT == 0 and _has_addressable_strides(
        tensor.shape, tensor.stride(), tensor.itemsize
    )


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or a copy if TMA and 16-byte loads cannot read it."""
    return tensor if is_addressable(tensor) else tensor.clone(memory_format=torch.contiguous_format)


class Rows(ctypes.Structure):
    """A (batch, seq, head, dim) tensor that is read without TMA. Strides count bytes."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("batch_stride", ctypes.c_int64),
        ("token_stride", ctypes.c_int64),
        ("head_stride", ctypes.c_int64),
    )

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Rows":
        size, (batch, token, head, _) = tensor.itemsize, tensor.stride()
        return cls(tensor.data_ptr(), batch * size, token * size, head * size)
