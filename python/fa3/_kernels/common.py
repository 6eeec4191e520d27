"""What the launchers share."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._jit import tensor_map

FP8 = torch.float8_e4m3fn
FP8_STORAGE = (FP8, torch.float8_e5m2)
CPP_TYPES = {
    torch.bfloat16: "bfloat16_t",
    torch.float16: "half_t",
    torch.float32: "float",
    FP8: "float_e4m3_t",
    torch.float8_e5m2: "float_e5m2_t",
}
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", FP8: "fp8"}
STORAGE_NAMES = DTYPE_NAMES | {torch.float8_e5m2: "e5m2"}

Function = TypeVar("Function", bound=Callable[..., Any])


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def output_dtype(input_dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if input_dtype == FP8 else input_dtype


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


def has_whole_units(channels: int, element_bytes: int) -> bool:
    return channels * element_bytes % tensor_map.ALIGNMENT == 0


@functools.lru_cache(maxsize=2048)
def _has_addressable_strides(shape: tuple[int, ...], strides: tuple[int, ...], element_bytes: int) -> bool:
    return tensor_map.View(shape, strides, element_bytes).addressable and has_whole_units(shape[-1], element_bytes)


def is_addressable(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % tensor_map.ALIGNMENT == 0 and _has_addressable_strides(
        tensor.shape, tensor.stride(), tensor.itemsize
    )


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch cannot pad or index FP8 on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def addressable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or a copy if TMA and 16-byte loads cannot read it. Zeros pad its rows to 16 bytes."""
    if is_addressable(tensor):
        return tensor
    padding = -tensor.shape[-1] % (tensor_map.ALIGNMENT // tensor.itemsize)
    if padding == 0:
        return tensor.clone(memory_format=torch.contiguous_format)
    return torch.nn.functional.pad(as_bits(tensor), (0, padding)).contiguous().view(tensor.dtype)
