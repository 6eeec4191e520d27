"""FP8 V in the layout that the tensor cores read."""

import einops
import torch

from ._checks import check_device, check_shape, check_tensor
from ._kernels.common import FP8
from ._kernels.transpose import new_transposed, run_transpose

# Within each 16, keys are stored in the order 0 1 8 9 2 3 10 11 ...; see csrc/cutlass_kernels/transpose_v.cuh.
_PLAIN = "batch (run half lane pair) head dim"
_STORED = "batch head dim (run lane half pair)"
_RUN = {"half": 2, "lane": 4, "pair": 2}


class TransposedV:
    """What `transpose_v` returns and `forward` takes as `v`. `shape`, `dtype` and `device` are those of the plain V."""

    __slots__ = ("_data", "device", "dtype", "shape")

    def __init__(self, data: torch.Tensor, shape: torch.Size) -> None:
        self._data, self.shape, self.dtype, self.device = data, shape, FP8, data.device

    def __repr__(self) -> str:
        return f"TransposedV(shape={tuple(self.shape)}, device='{self.device}')"


def transpose_v(v: torch.Tensor) -> TransposedV:
    """Copies a `(batch, seq, kv_heads, dim)` FP8 V into the layout that the kernels read.

    `forward` does this on every call that is given a plain FP8 V. Do it yourself when one V serves several calls.
    """
    check_tensor("v", v)
    check_shape("v", v.shape)
    if v.dtype != FP8:
        raise TypeError(f"v has dtype {v.dtype}, but only {FP8} is transposed; pass a 16-bit V to forward as it is")
    check_device("v", v.device)
    return TransposedV((_transpose_operator if torch.compiler.is_compiling() else _transpose)(v), v.shape)


def _transpose(v: torch.Tensor) -> torch.Tensor:
    data = new_transposed(v.shape, v.device)
    if v.numel() and v.is_cuda:
        run_transpose(v, data)
    elif v.numel():
        channels, keys = data.shape[2:]
        padded = torch.nn.functional.pad(v.view(torch.uint8), (0, channels - v.shape[3], 0, 0, 0, keys - v.shape[1]))
        data.view(torch.uint8).copy_(einops.rearrange(padded, f"{_PLAIN} -> {_STORED}", **_RUN))
    return data


_transpose_operator = torch.library.custom_op("fa3::transpose_v", _transpose, mutates_args=())
_transpose_operator.register_fake(lambda v: new_transposed(v.shape, v.device))


def restore_v(v: TransposedV) -> torch.Tensor:
    padded = einops.rearrange(v._data.view(torch.uint8), f"{_STORED} -> {_PLAIN}", **_RUN)
    return padded[:, : v.shape[1], :, : v.shape[3]].view(FP8)
