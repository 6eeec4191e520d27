"""Whether tensors share memory."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch


def may_overlap_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach and 0 not in shape:
            return True
        reach += stride * (size - 1)
    return False


def span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return itemsize * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))


def overlaps_inputs(tensors: Sequence[torch.Tensor], written: Sequence[int], spans: Sequence[int]) -> bool:
    """Whether the address range of a tensor that is written meets that of one that is read, if only by interleaving."""
    addresses = [tensor.data_ptr() for tensor in tensors]
    for number in written:
        start, extent = addresses[number], spans[number]
        for other, address in enumerate(addresses):
            if -spans[other] < address - start < extent and other not in written:
                return True
    return False


Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


@functools.lru_cache(maxsize=1024)
def share_elements(first: Layout, second: Layout, itemsize: int, distance: int) -> bool:
    """The exact answer, for tensors whose addresses are `distance` bytes apart. No memory is touched."""

    def array(layout: Layout, address: int) -> np.ndarray:
        strides = tuple(stride * itemsize for stride in layout[1])
        interface = {"shape": tuple(layout[0]), "strides": strides, "data": (address, True)}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "typestr": f"<u{itemsize}", "version": 3}))

    return bool(np.shares_memory(array(first, 2**60), array(second, 2**60 + distance)))
