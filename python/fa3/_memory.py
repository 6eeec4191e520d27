"""Whether tensors may share memory, judged by their strides and address ranges."""

import functools

import torch


@functools.lru_cache(maxsize=512)
def may_overlap_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach and 0 not in shape:
            return True
        reach += stride * (size - 1)
    return False


@functools.lru_cache(maxsize=2048)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _address_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + _span(tensor.shape, tensor.stride()) * tensor.itemsize


def may_overlap(tensor: torch.Tensor, *others: torch.Tensor) -> bool:
    start, end = _address_range(tensor)
    return any(start < other_end and other_start < end for other_start, other_end in map(_address_range, others))
