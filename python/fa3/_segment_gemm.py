"""Multiplies each segment of a batch of rows by weights of its own."""

import itertools
from typing import Any

import torch

from ._checks import MAX_LENGTH, check_device, check_same_device, check_tensor, reads_values
from ._kernels.segment_gemm import most_tiles, run_segment_gemm
from ._ragged import check_offset_values

_MOST_TILES = 2**31


def segment_gemm(
    x: torch.Tensor, weights: torch.Tensor, seg_indptr: torch.Tensor, *, weight_indices: torch.Tensor | None = None
) -> torch.Tensor:
    """Rows `seg_indptr[i]:seg_indptr[i + 1]` of `x` times `weights[weight_indices[i]]`, or `weights[i]`.

    Args:
        x: `(rows, d_in)` in BF16 or FP16.
        weights: `(n, d_in, d_out)` in x's dtype, row- or column-major.
        seg_indptr: int32 or int64 `(segments + 1,)`. It is read on the device.
        weight_indices: int32 or int64 `(segments,)`. A negative one stands for weights of zero.

    Returns:
        `(rows, d_out)`, summed in float32. Rows of no segment are zero.
    """
    _check_matrices(x, weights)
    _check_segments(x, weights, seg_indptr, weight_indices)
    return (_operator if torch.compiler.is_compiling() else _run)(x, weights, seg_indptr, weight_indices)


def _check_matrices(x: Any, weights: Any) -> None:
    check_tensor("x", x)
    check_tensor("weights", weights)
    if x.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"x has dtype {x.dtype}, but must be torch.bfloat16 or torch.float16")
    if weights.dtype != x.dtype:
        raise TypeError(f"weights has dtype {weights.dtype}, but must have x's, {x.dtype}")
    if x.ndim != 2 or max(x.shape) > MAX_LENGTH:
        raise ValueError(f"x has shape {tuple(x.shape)}, but must be (rows, d_in), each at most {MAX_LENGTH}")
    if weights.ndim != 3 or weights.shape[1] != x.shape[1] or max(weights.shape) > MAX_LENGTH:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but must be (n, d_in, d_out) with x's d_in {x.shape[1]}"
        )
    check_same_device("weights", weights.device, x.device, "x")
    check_device("x", x.device)


def _check_segments(x: torch.Tensor, weights: torch.Tensor, offsets: Any, indices: Any) -> None:
    for name, tensor in (("seg_indptr", offsets), ("weight_indices", offsets if indices is None else indices)):
        check_tensor(name, tensor)
        check_same_device(name, tensor.device, x.device, "x")
        if tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} has dtype {tensor.dtype}, but must be torch.int32 or torch.int64")
    if offsets.ndim != 1 or not 1 <= offsets.shape[0] <= MAX_LENGTH:
        raise ValueError(f"seg_indptr has shape {tuple(offsets.shape)}, but must be (segments + 1,)")
    segments = offsets.shape[0] - 1
    if indices is not None and indices.shape != (segments,):
        raise ValueError(f"weight_indices has shape {tuple(indices.shape)}, but must be (segments,) = ({segments},)")
    if indices is None and weights.shape[0] < segments:
        raise ValueError(f"weights has {weights.shape[0]} matrices, but without weight_indices must have {segments}")
    row_tiles, column_tiles = most_tiles(x.shape[0], segments, weights.shape[2])
    if row_tiles * column_tiles > _MOST_TILES:
        raise ValueError(
            f"seg_indptr makes up to {row_tiles * column_tiles} tiles; at most {_MOST_TILES} are supported"
        )


def _run(x: torch.Tensor, weights: torch.Tensor, offsets: torch.Tensor, indices: torch.Tensor | None) -> torch.Tensor:
    if reads_values(x):
        check_offset_values("seg_indptr", offsets.tolist(), "x", len(x))
        for segment, index in enumerate([] if indices is None else indices.tolist()):
            if index >= len(weights):
                raise ValueError(f"weight_indices[{segment}] is {index}, but weights has {len(weights)} matrices")
    width = weights.shape[2]
    if x.numel() == 0 or weights.numel() == 0:
        return x.new_zeros(len(x), width)
    if not x.is_cuda:
        return _run_on_cpu(x, weights, offsets.tolist(), range(len(weights)) if indices is None else indices.tolist())
    out = run_segment_gemm(x, weights, offsets.contiguous(), None if indices is None else indices.contiguous())
    return out if out.shape[1] == width else out[:, :width].clone(memory_format=torch.contiguous_format)


def _run_on_cpu(x: torch.Tensor, weights: torch.Tensor, offsets: list[int], indices: Any) -> torch.Tensor:
    out = x.new_zeros(len(x), weights.shape[2])
    with torch.autocast("cpu", enabled=False):
        for (start, end), index in zip(itertools.pairwise(offsets), indices, strict=False):
            if index >= 0 and end > start:
                out[start:end] = x[start:end].float() @ weights[index].float()
    return out


_operator = torch.library.custom_op("fa3::segment_gemm", _run, mutates_args=())
_operator.register_fake(lambda x, weights, *_: x.new_empty(x.shape[0], weights.shape[2]))
