"""Multiplies each segment of a batch of rows by weights of its own."""

import itertools
from typing import Any, NamedTuple

import torch

from .._base.checks import check_device, check_same_device, check_tensor, reads_values
from .._base.offsets import check_offset_values
from .._base.operation import Operation, Planned
from .._base.plan import PlanBuilder, Results
from .._base.sizes import MAX_LENGTH
from .._base.spec import Spec, Tensors
from .segment_gemm_kernel import most_tiles, plan_segment_gemm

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

    Example:
        >>> x = torch.randn(100, 64, device="cuda", dtype=torch.bfloat16)
        >>> weights = torch.randn(2, 64, 32, device="cuda", dtype=torch.bfloat16)
        >>> out = fa3.segment_gemm(x, weights, torch.tensor([0, 30, 100], device="cuda"))
    """
    return SEGMENT_GEMM.execute(GemmCall(x, weights, seg_indptr, weight_indices))[0]


class GemmCall(NamedTuple):
    x: torch.Tensor
    weights: torch.Tensor
    seg_indptr: torch.Tensor
    weight_indices: torch.Tensor | None = None


class SegmentGemm(Operation[GemmCall]):
    name, call_type = "segment_gemm", GemmCall

    def check(self, call: Any) -> Any:
        _check_matrices(call.x, call.weights)
        _check_segments(*call)
        return call

    def plan(self, problem: Any, builder: PlanBuilder) -> tuple[Spec] | None:
        x, weights, offsets, indices = problem
        return (plan_segment_gemm(x, weights, offsets, indices, builder),) if x.numel() and weights.numel() else None

    def run(self, planned: Planned, call: GemmCall, tensors: Tensors) -> Results:
        if reads_values(call.x):
            _check_values(call)
        return super().run(planned, call, tensors)

    def in_pytorch(self, problem: Any, call: GemmCall, tensors: Tensors) -> Results:
        x, weights, offsets, indices = call
        out = x.new_zeros(len(x), weights.shape[2])
        if x.numel() and weights.numel():
            chosen = range(len(weights)) if indices is None else indices.tolist()
            for (start, end), index in zip(itertools.pairwise(offsets.tolist()), chosen, strict=False):
                if index >= 0 and end > start:
                    with torch.autocast("cpu", enabled=False):
                        out[start:end] = x[start:end].float() @ weights[index].float()
        return (out,)

    def fake(self, call: GemmCall) -> Results:
        return (call.x.new_empty(call.x.shape[0], call.weights.shape[2]),)


SEGMENT_GEMM = SegmentGemm()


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


def _check_segments(x: Spec, weights: Spec, offsets: Any, indices: Any) -> None:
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


def _check_values(call: GemmCall) -> None:
    check_offset_values("seg_indptr", call.seg_indptr.tolist(), "x", len(call.x))
    for segment, index in enumerate([] if call.weight_indices is None else call.weight_indices.tolist()):
        if index >= len(call.weights):
            raise ValueError(f"weight_indices[{segment}] is {index}, but weights has {len(call.weights)} matrices")
