"""PyTorch's fused attention operators in fa3's terms. Each returns None for a call that it declines.

Results have the strides that the operators' meta functions promise, which compiled graphs rely on.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._calls import Call, differentiate_call, run_call
from .._checks import is_hopper
from .._kernels.tiles import MAX_HEAD_DIM
from .._options import NO_WINDOW

Tensors = tuple[torch.Tensor, ...]

_runs_on = functools.cache(is_hopper)


def _accepts(q: torch.Tensor, v: torch.Tensor, dropout: float, *unsupported: Any) -> bool:
    plain = dropout == 0 and all(each is None or each is False for each in unsupported)
    fits = q.dtype in (torch.bfloat16, torch.float16) and max(q.shape[-1], v.shape[-1]) <= MAX_HEAD_DIM
    return plain and fits and _runs_on(q.device)


def _call(causal: bool, window: tuple[int, int], scale: float | None, *ragged: Any) -> Call:
    options = (causal, NO_WINDOW if window == NO_WINDOW else window, 0.0, None, None, None)
    return Call(options, scale, (None, None, None), (False, False, False, True), *ragged)


def _gradients(tensors: Tensors, lse: torch.Tensor, call: Call) -> Tensors:
    return tuple(differentiate_call(tensors, lse, None, call, torch.preserve_format)[:3])


def _laid_out_like(gradient: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The gradient may cover only the first tokens of `(batch, heads, seq, dim)`."""
    if gradient.shape != tensor.shape:
        result = torch.zeros_like(tensor)
        result[:, :, : gradient.shape[2]] = gradient
        return result
    matches = gradient.stride() == torch.empty_like(tensor, device="meta").stride()
    return gradient if matches else torch.empty_like(tensor).copy_(gradient)


def _flash_call(sizes: tuple[Any, ...], causal: bool, options: dict[str, Any]) -> Call:
    """Takes what it knows out of `options`. Here a causal mask aligns to the bottom right, as fa3's does."""
    left, right = (options.pop(f"window_size_{side}", None) for side in ("left", "right"))
    window = (-1 if left is None else max(left, -1), -1 if right is None else max(right, -1))
    ragged = () if sizes[0] is None else (sizes[:2], sizes[2:])
    return _call(causal, window, options.pop("scale", None), *ragged)


def _flash_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **options: Any) -> Tensors | None:
    *sizes, dropout, causal, debug = rest
    call = _flash_call(tuple(sizes), causal, options)
    if not _accepts(q, v, dropout, debug, *options.values()) or q.shape[-1] != v.shape[-1]:
        return None
    out, lse = run_call(q, k, v, torch.empty_like(q), call)
    return out, lse, q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64), q.new_empty(0)


def _flash_backward(dout: torch.Tensor, *rest: Any, **options: Any) -> Tensors | None:
    q, k, v, out, lse, *sizes, dropout, causal, _, _ = rest
    call = _flash_call(tuple(sizes), causal, options)
    if not _accepts(q, v, dropout, *options.values()):
        return None
    return tuple(map(_laid_out_like, _gradients((q, k, v, dout, out), lse, call), (q, k, v)))


def _from_top_left(inputs: Tensors, causal: bool, scale: float | None) -> tuple[Tensors, Call]:
    """From `(batch, heads, seq, dim)` and a causal mask that aligns to the top left."""
    q, k, v = (x.transpose(1, 2) for x in inputs)
    surplus = q.shape[1] - k.shape[1] if causal else 0
    if surplus < 0:
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    return (q, k, v), _call(False, (-1, surplus), scale) if surplus > 0 else _call(causal, NO_WINDOW, scale)


def _new_output(q: torch.Tensor, value_dim: int) -> torch.Tensor:
    if value_dim == q.shape[-1]:
        return torch.empty_like(q)
    order = sorted(range(q.ndim), key=q.stride, reverse=True)
    return torch.empty_permuted((*q.shape[:-1], value_dim), order, dtype=q.dtype, device=q.device)


def _cudnn_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    _needs_lse: bool,
    dropout: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    scale: float | None = None,
    **options: Any,
) -> tuple[Any, ...] | None:
    if not _accepts(q, v, dropout, bias, debug, *options.values()):
        return None
    inputs, call = _from_top_left((q, k, v), causal, scale)
    out, seeds = _new_output(q, v.shape[3]), (q.new_empty((), dtype=torch.long) for _ in range(2))
    _, lse = run_call(inputs[0], inputs[1], inputs[2], out.transpose(1, 2), call)
    return out, lse.unsqueeze(3), None, None, q.shape[2], k.shape[2], *seeds, None


def _cudnn_backward(dout: torch.Tensor, *rest: Any, scale: float | None = None, **options: Any) -> Tensors | None:
    q, k, v, out, lse, _, _, bias, *_, dropout, causal = rest
    if not _accepts(q, v, dropout, bias, *options.values()):
        return None
    inputs, call = _from_top_left((q, k, v), causal, scale)
    found = _gradients((*inputs, dout.transpose(1, 2), out.transpose(1, 2)), lse.reshape(q.shape[:3]), call)
    return tuple(_laid_out_like(gradient.transpose(1, 2), x) for gradient, x in zip(found, (q, k, v), strict=True))


def _cudnn_ragged_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **options: Any) -> Any:
    bias, *sizes, _ = rest[:6]
    dropout, *flags = rest[6:] or (0.0,)
    call = _flash_call(tuple(sizes), False, options)
    if call.offsets is None or not _accepts(q, v, dropout, bias, *flags, *options.values()):
        return None
    out, lse = run_call(q, k, v, _new_output(q, v.shape[-1]), call)
    return out, lse, *sizes, *(q.new_empty((), dtype=torch.long) for _ in range(2)), None


def _cudnn_ragged_backward(dout: torch.Tensor, *rest: Any, **options: Any) -> Tensors | None:
    q, k, v, out, lse, _, _, bias, *sizes, dropout, causal = rest
    if sizes[0] is None or bias is not None or causal or lse.shape != (q.shape[1], q.shape[0]):
        return None
    return _flash_backward(dout, q, k, v, out, lse, *sizes, dropout, False, None, None, **options)


# SDPA's flash back end and `varlen_attn` call the first two. Newer releases give the last two some ragged calls.
KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_cudnn_attention_forward": _cudnn_ragged_forward,
    "_cudnn_attention_backward": _cudnn_ragged_backward,
}
