"""The forward pass over dense batches."""

import functools
from typing import Any

import torch

from ._checks import check_flag, check_scale
from ._cpu import attend_on_cpu
from ._cpu_quantize import round_through_fp8
from ._kernels.common import FP8, is_addressable, output_dtype, untraced
from ._kernels.forward import Scales, run_forward
from ._kernels.forward_variant import ForwardVariant, choose_variant
from ._kernels.quantize import run_quantize
from ._kernels.tiles import has_short_rows
from ._transposed_v import TransposedV, restore_v, transpose_checked
from ._validate import check_inputs, check_modes, check_out, split_descale

Descale = float | torch.Tensor | None


def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    fp8: bool = False,
    fast_softmax: bool = False,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Any:
    """Computes `softmax(q @ k.T * softmax_scale) @ v` for every head.

    Args:
        q: `(batch, seq_q, heads, dim)` in BF16, FP16 or FP8 e4m3, with any strides. `dim` is 64, 128 or 256.
        k, v: `(batch, seq_k, kv_heads, dim)` in q's dtype; `kv_heads` divides `heads`. An FP8 `v` may come from
            `transpose_v`.
        causal: query i sees the keys up to `i + seq_k - seq_q`.
        softmax_scale: `dim ** -0.5` by default.
        q_descale, k_descale, v_descale: what FP8 inputs are multiplied by: a float, or a float32 tensor that is a
            scalar or `(batch, kv_heads)`.
        fp8: quantise 16-bit inputs to FP8, with a rotation and centring that keep the error low.
        fast_softmax: in FP8, trade a little accuracy for speed with a cheaper exponential.
        return_lse: also return the natural log of each row's softmax denominator, float32 `(batch, heads, seq_q)`.
        out: where to write the output.

    Returns:
        The output, of q's shape and dtype (BF16 for FP8 inputs), or `(output, lse)`. A row that sees no key has
        output 0 and LSE -inf.
    """
    return untraced(_forward)(
        q, k, v, causal, softmax_scale, (q_descale, k_descale, v_descale), fp8, fast_softmax, return_lse, out
    )


def _forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    causal: bool,
    softmax_scale: float | None,
    descales: tuple[Descale, Descale, Descale],
    fp8: bool,
    fast_softmax: bool,
    return_lse: bool,
    out: torch.Tensor | None,
) -> Any:
    check_inputs(q, k, v)
    check_modes(q.dtype, causal, fp8, fast_softmax)
    check_flag("return_lse", return_lse)
    batch, queries, heads, head_dim = q.shape
    scale = head_dim**-0.5 if softmax_scale is None else check_scale("softmax_scale", softmax_scale)
    scales = _gather_scales(scale, *descales, k)
    out_dtype = output_dtype(q.dtype)
    if out is None:
        out = target = _new_output(q, out_dtype)
    else:
        check_out(out, q, out_dtype)
        torch.autograd.graph.increment_version(out)
        target = out if _can_write_in_place(out, q, k, v) else _new_output(q, out_dtype)
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if return_lse else None

    if q.numel() == 0 or k.numel() == 0:
        target.zero_()
        if lse is not None:
            lse.fill_(-torch.inf)
    elif q.is_cuda:
        variant = choose_variant(q.dtype, head_dim, causal, fp8, fast_softmax, has_short_rows(k.shape[1], causal))
        _run_on_gpu(variant, q, k, v, target, lse, scales)
    else:
        _run_on_cpu(q, k, v, causal, fp8, target, lse, scales)
    if target is not out:
        out.copy_(target)
    return (out, lse) if return_lse else out


def _new_output(q: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_like(q, dtype=dtype, memory_format=torch.contiguous_format)


def _gather_scales(scale: float, q_descale: Descale, k_descale: Descale, v_descale: Descale, k: torch.Tensor) -> Scales:
    if q_descale is None and k_descale is None and v_descale is None:
        return Scales(scale)
    q_factor, q_tensor = split_descale("q_descale", q_descale, k)
    k_factor, k_tensor = split_descale("k_descale", k_descale, k)
    v_factor, v_tensor = split_descale("v_descale", v_descale, k)
    score = check_scale("softmax_scale * q_descale * k_descale", scale * q_factor * k_factor)
    return Scales(score, v_factor, q_tensor, k_tensor, v_tensor)


@functools.lru_cache(maxsize=2048)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _address_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + _span(tensor.shape, tensor.stride()) * tensor.itemsize


def _can_write_in_place(out: torch.Tensor, *inputs: torch.Tensor | TransposedV) -> bool:
    """False if TMA cannot address `out`, or if writing it might change an input that is still to be read."""
    start, end = _address_range(out)
    for tensor in inputs:
        if not isinstance(tensor, TransposedV):
            other_start, other_end = _address_range(tensor)
            if start < other_end and other_start < end:
                return False
    return is_addressable(out)


def _run_on_gpu(
    variant: ForwardVariant,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    scales: Scales,
) -> None:
    if isinstance(v, TransposedV):
        values = v._data
    elif variant.quantized:
        values = TransposedV(v.shape, v.device)._data
        q, k, q_descales, kv_descales, means = run_quantize(q, k, v, values, lse, scales.score)
        scales = Scales(scales.score, 1.0, q_descales, kv_descales[..., 0], kv_descales[..., 1], means[:, :, 1])
    else:
        values = transpose_checked(v)._data if variant.dtype == FP8 else v
    run_forward(variant, q, k, values, out, lse, scales)


def _run_on_cpu(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    causal: bool,
    fp8: bool,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    scales: Scales,
) -> None:
    values = restore_v(v) if isinstance(v, TransposedV) else v
    shifts: torch.Tensor | float = 0.0
    if fp8 and q.dtype != FP8:
        q, k, values, shifts = round_through_fp8(q, k, values)
    q_factor, k_factor, v_factor = (1.0 if tensor is None else tensor for tensor in (scales.q, scales.k, scales.v))
    result, log_sums = attend_on_cpu(q, k, values, causal, scales.score * q_factor * k_factor, scales.out * v_factor)
    out.copy_(result)
    if lse is not None:
        lse.copy_(log_sums + shifts * scales.score)
