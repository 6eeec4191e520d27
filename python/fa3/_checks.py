"""Checks of single arguments. Each error names the argument, what came and what is accepted."""

import functools
import numbers
import os
from collections.abc import Collection
from typing import Any

import torch
from torch.autograd import forward_ad

from ._kernels.common import DTYPE_NAMES
from ._kernels.tiles import MAX_HEAD_DIM
from ._memory import may_overlap_itself

MAX_LENGTH = 2**30
_LARGEST_SCALE = 1e30  # leaves room in float32 for the change of base


def check_tensor(name: str, tensor: Any, differentiable: bool = False) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if tensor.is_nested else tensor.layout} one")
    if tensor.requires_grad and not differentiable and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{name} requires a gradient, but fa3 differentiates only the 16-bit q, k and v of forward and "
            f"forward_varlen, their sinks, and merge_states. Call it under torch.no_grad(), or detach {name}"
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{name} requires a gradient in forward mode, but fa3 has only a backward pass")


def check_shape(name: str, shape: tuple[int, ...], ragged: bool = False) -> None:
    if len(shape) != (3 if ragged else 4):
        raise ValueError(
            f"{name} must have shape ({'tokens' if ragged else 'batch, seq'}, heads, dim), got {tuple(shape)}"
        )
    if not 1 <= shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"{name} has head dim {shape[-1]}; the supported head dims are 1 to {MAX_HEAD_DIM}")
    if shape[-3] > MAX_LENGTH:
        raise ValueError(f"{name} has {shape[-3]} tokens; at most {MAX_LENGTH} are supported")


def check_dtype(name: str, dtype: torch.dtype, supported: Collection[torch.dtype] = DTYPE_NAMES) -> None:
    if dtype not in supported:
        raise TypeError(f"{name} has dtype {dtype}; the supported dtypes are {', '.join(map(str, supported))}")


def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0) and not torch.version.hip


def check_device(name: str, device: torch.device) -> None:
    if not torch.compiler.is_compiling():  # an operator checks it when it runs
        _check_device(name, device)


@functools.cache
def _check_device(name: str, device: torch.device) -> None:
    if device.type == "cpu":
        return
    if device.type != "cuda":
        raise ValueError(f"{name} is on {device}; fa3 accepts CUDA and CPU tensors")
    if not is_hopper(device):
        major, minor = torch.cuda.get_device_capability(device)
        raise RuntimeError(
            f"{name} is on {device}, which is an {torch.cuda.get_device_name(device)} of compute capability "
            f"{major}.{minor}; fa3's kernels need a Hopper GPU (9.0), such as an H100 or H200"
        )


def check_same_device(name: str, device: torch.device, wanted: torch.device, owner: str = "q") -> None:
    if device != wanted:
        raise ValueError(f"{name} is on {device}, but must be on {owner}'s device, {wanted}")


def check_writable(name: str, tensor: torch.Tensor) -> None:
    if may_overlap_itself(tensor.shape, tensor.stride()):
        raise ValueError(f"{name} has strides {tensor.stride()}, which overlap; each element needs memory of its own")


def reads_values(tensor: torch.Tensor) -> bool:
    """Whether the host checks offsets and page numbers on this tensor's device. On a GPU it has to wait for them."""
    if not tensor.is_cuda:
        return True
    return os.environ.get("FA3_CHECK", "") not in ("", "0") and not torch.cuda.is_current_stream_capturing()


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def check_flag(name: str, value: Any) -> None:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_scale(name: str, value: Any) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a float, got {type(value).__name__}")
    if not abs(float(value)) <= _LARGEST_SCALE:
        raise ValueError(f"{name} must be finite and at most {_LARGEST_SCALE:g} in size, got {value}")
    return float(value)
