"""Checks of single arguments. Each error names the argument, what came and what is accepted."""

import functools
import numbers
import os
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from .dtypes import DTYPE_NAMES
from .memory import may_overlap_itself
from .sizes import MAX_KEY_DIM, MAX_LENGTH
from .spec import Spec
from .torch_private import has_tangent

_LARGEST_SCALE = 1e30  # leaves room in float32 for the change of base


def type_name(value: Any) -> str:
    return "Tensor" if isinstance(value, Spec) else type(value).__name__


def check_tensor(name: str, tensor: Any, differentiable: bool = False) -> None:
    """A Spec passes, because its tensor has."""
    if isinstance(tensor, Spec):
        return
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if tensor.is_nested else tensor.layout} one")
    if tensor.requires_grad and not differentiable and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{name} requires a gradient, but fa3 differentiates only merge_states, and in 16-bit calls of forward and "
            "forward_varlen q, k, v, sinks, bias and what score_mod reads. "
            f"Call it under torch.no_grad(), or detach {name}"
        )
    if has_tangent(tensor):
        raise NotImplementedError(f"{name} requires a gradient in forward mode, but fa3 has only a backward pass")


def check_rank(name: str, shape: tuple[int, ...], ragged: bool = False) -> None:
    if len(shape) != (3 if ragged else 4):
        raise ValueError(
            f"{name} must have shape ({'tokens' if ragged else 'batch, seq'}, heads, dim), got {tuple(shape)}"
        )


def check_shape(name: str, shape: tuple[int, ...], ragged: bool = False, most_dim: int = MAX_KEY_DIM) -> None:
    check_rank(name, shape, ragged)
    if not 1 <= shape[-1] <= most_dim:
        raise ValueError(f"{name} has head dim {shape[-1]}; the supported head dims are 1 to {most_dim}")
    if shape[-3] > MAX_LENGTH:
        raise ValueError(f"{name} has {shape[-3]} tokens; at most {MAX_LENGTH} are supported")


def check_dtype(name: str, dtype: torch.dtype, supported: Collection[torch.dtype] = DTYPE_NAMES) -> None:
    if dtype not in supported:
        raise TypeError(f"{name} has dtype {dtype}; the supported dtypes are {', '.join(map(str, supported))}")


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0) and not torch.version.hip


def check_device(name: str, device: torch.device) -> None:
    if device.type == "cpu" or is_hopper(device):
        return
    if device.type != "cuda":
        raise ValueError(f"{name} is on {device}; fa3 accepts CUDA and CPU tensors")
    major, minor = torch.cuda.get_device_capability(device)
    raise RuntimeError(
        f"{name} is on {device}, which is an {torch.cuda.get_device_name(device)} of compute capability "
        f"{major}.{minor}; fa3's kernels need a Hopper GPU (9.0), such as an H100 or H200"
    )


def check_same_device(name: str, device: torch.device, wanted: torch.device, owner: str = "q") -> None:
    if device != wanted:
        raise ValueError(f"{name} is on {device}, but must be on {owner}'s device, {wanted}")


def check_writable(name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if may_overlap_itself(shape, strides):
        raise ValueError(f"{name} has strides {strides}, which overlap; each element needs memory of its own")


def reads_values(tensor: torch.Tensor) -> bool:
    """Whether the host checks offsets and page numbers on this tensor's device. On a GPU it has to wait for them."""
    if not tensor.is_cuda:
        return True
    return os.environ.get("FA3_CHECK", "") not in ("", "0") and not torch.cuda.is_current_stream_capturing()


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, (numbers.Integral, torch.SymInt)) and not isinstance(value, bool))


def is_flag(value: Any) -> bool:
    return isinstance(value, (bool, np.bool_))


def check_flag(name: str, value: Any) -> bool:
    if not is_flag(value):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_scale(name: str, value: Any) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a float, got {type_name(value)}")
    if not abs(float(value)) <= _LARGEST_SCALE:
        raise ValueError(f"{name} must be finite and at most {_LARGEST_SCALE:g} in size, got {value}")
    return float(value)
