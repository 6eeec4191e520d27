"""PyTorch's attention operators in fa3's terms. Each returns None for a call that it declines.

Results have the strides that the operators' meta functions promise, which compiled graphs rely on.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from .._attention.call import NO_WINDOW, Call
from .._attention.gradients import BACKWARD
from .._attention.policies.dropout import with_dropout
from .._attention.run import FORWARD
from .._base.checks import is_hopper
from .._base.dtypes import SIXTEEN_BITS
from .._base.operation import remember
from .._base.plan import LoadedPlan
from .._base.signature import PLAIN_TYPES, Signature, changed, signature_of
from .._base.sizes import MAX_SMALL_DIM, MAX_VALUE_DIM
from .._base.spec import Tensors
from .._base.torch_private import is_intercepted

_SDPA_PLANS: OrderedDict[Signature, LoadedPlan | None] = OrderedDict()


def _accepts(q: torch.Tensor, v: torch.Tensor, dropout: float, *unsupported: Any) -> bool:
    plain = dropout == 0 and all(each is None or each is False for each in unsupported)
    return plain and q.dtype in SIXTEEN_BITS and max(q.shape[-1], v.shape[-1]) <= MAX_VALUE_DIM and is_hopper(q.device)


def whole_sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor | None:
    """Takes eager calls that need no gradient before PyTorch chooses a back end.

    The others go on to the operators below, so that autograd and compiled graphs are as they are without fa3. The
    dispatcher's call into Python uses up what fa3 saves on the host, so a known call goes straight to its plan.

    Calls with dropout are taken here with their gradients, or not at all. Below, one pass might run on fa3 and the
    other on PyTorch, which draws other bits. Calls with a mask are taken with their gradients too, since below a
    boolean one has become additive, and a learned one goes to another back end; as large heads do.
    """
    has_mask = bool(rest) and rest[0] is not None
    if not type(q) is type(k) is type(v) is torch.Tensor or (has_mask and type(rest[0]) not in PLAIN_TYPES):
        return None
    if is_intercepted():
        return None
    tensors = (q, k, v, rest[0]) if has_mask else (q, k, v)
    try:
        signature = signature_of(None, torch.is_grad_enabled(), (rest[1:], *options.items()), tensors)
    except RuntimeError:  # a tensor has no strides or no memory
        return None
    if plan := _SDPA_PLANS.get(signature):
        return plan.run(tensors)[0]
    if (call := _sdpa_call(q, k, v, *rest, **options)) is None:
        return None
    try:
        if call.dropout_p or _needs_gradient(*tensors):
            return FORWARD.execute(with_dropout(call, call.dropout_p))[0]
        out = FORWARD.execute(call, True)[0]
    except (
        TypeError,
        ValueError,
        NotImplementedError,
    ):  # PyTorch broadcasts more, and has its own words for what is wrong
        return None
    if planned := FORWARD.known_plan(*FORWARD.take_apart(call), False):
        remember(_SDPA_PLANS, signature, planned.plan)
    return out


def _needs_gradient(*tensors: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _sdpa_call(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Call | None:
    if not q.ndim == k.ndim == v.ndim == 4:
        return None
    if mask is None and not dropout and max(q.shape[3], v.shape[3]) <= MAX_SMALL_DIM and _needs_gradient(q, k, v):
        return None
    if not _accepts(q, v, 0) or (q.shape[1] != k.shape[1] and not enable_gqa) or (causal and q.shape[2] != k.shape[2]):
        return None
    if mask is not None and (causal or mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        return None
    mask, bias = (None, mask) if mask is not None and mask.is_floating_point() else (mask, None)
    return Call(q, k, v, causal, scale, mask=mask, bias=bias, dropout_p=dropout, heads_first=True, keeps_strides=True)


def _gradients(call: Call, dout: torch.Tensor, out: torch.Tensor, lse: torch.Tensor) -> Tensors:
    return BACKWARD.execute(changed(call, dout=dout, out=out, lse=lse), True)[:3]


def _flash_call(inputs: Tensors, sizes: list[Any], causal: bool, options: dict[str, Any]) -> Call:
    """Takes what it knows out of `options`. Here a causal mask aligns to the bottom right, as fa3's does."""
    left, right = (options.pop(f"window_size_{side}", None) for side in ("left", "right"))
    window = (-1 if left is None else max(left, -1), -1 if right is None else max(right, -1))
    (q, k, v), scale = inputs, options.pop("scale", None)
    call = Call(q, k, v, causal, scale, window, return_lse=True, keeps_strides=True)
    if sizes[0] is None:
        return call
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return changed(call, kind="ragged", **dict(zip(names, sizes, strict=True)))


def _flash_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **options: Any) -> Tensors | None:
    *sizes, dropout, causal, debug = rest
    call = _flash_call((q, k, v), sizes, causal, options)
    if not _accepts(q, v, dropout, debug, *options.values()) or q.shape[-1] != v.shape[-1]:
        return None
    return (
        *FORWARD.execute(call, True),
        q.new_empty(2, dtype=torch.uint64),
        q.new_empty((), dtype=torch.uint64),
        q.new_empty(0),
    )


def _flash_backward(dout: torch.Tensor, *rest: Any, **options: Any) -> Tensors | None:
    q, k, v, out, lse, *sizes, dropout, causal, _, _ = rest
    call = _flash_call((q, k, v), sizes, causal, options)
    return _gradients(call, dout, out, lse) if _accepts(q, v, dropout, *options.values()) else None


def top_left_call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float | None) -> Call:
    """From `(batch, heads, seq, dim)` and a causal mask that aligns to the top left."""
    surplus = q.shape[2] - k.shape[2] if causal else 0
    if surplus < 0:  # no query sees the last keys
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    causal, window = (False, (-1, surplus)) if surplus > 0 else (causal, NO_WINDOW)
    return Call(q, k, v, causal, scale, window, return_lse=True, heads_first=True, keeps_strides=True)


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
    if not _accepts(q, v, dropout, bias if causal else None, debug, *options.values()):
        return None
    out, lse = FORWARD.execute(changed(top_left_call(q, k, v, causal, scale), bias=bias), True)
    seeds = (q.new_empty((), dtype=torch.long) for _ in range(2))
    return out, lse.unsqueeze(3), None, None, q.shape[2], k.shape[2], *seeds, None


def _for_all_tokens(gradient: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if gradient.shape == tensor.shape:
        return gradient
    result = torch.zeros_like(tensor)
    result[:, :, : gradient.shape[2]] = gradient
    return result


def _cudnn_backward(dout: torch.Tensor, *rest: Any, scale: float | None = None, **options: Any) -> Tensors | None:
    q, k, v, out, lse, _, _, bias, *_, dropout, causal = rest
    if not _accepts(q, v, dropout, bias if causal else None, *options.values()):
        return None
    found = _gradients(changed(top_left_call(q, k, v, causal, scale), bias=bias), dout, out, lse.reshape(q.shape[:3]))
    return tuple(map(_for_all_tokens, found, (q, k, v)))


def _cudnn_ragged_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: Any, **options: Any) -> Any:
    bias, *sizes, _ = rest[:6]
    dropout, *flags = rest[6:] or (0.0,)
    call = _flash_call((q, k, v), sizes, False, options)
    if call.kind is None or not _accepts(q, v, dropout, bias, *flags, *options.values()):
        return None
    return *FORWARD.execute(call, True), *sizes, *(q.new_empty((), dtype=torch.long) for _ in range(2)), None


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
