"""SDPA's arguments, in which diffusers describes all attention, as a call of fa3's."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._attention.call import Call
from ..._attention.policies.dropout import with_dropout
from ..._attention.run import attend, autocast_inputs
from ..._base.dtypes import SIXTEEN_BITS
from ..._base.signature import changed
from ..._base.sizes import MAX_VALUE_DIM
from .._aten import top_left_call


def sdpa_call(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Call | None:
    """Heads come first. It is None for what stays with PyTorch, such as float32."""
    q, k, v = autocast_inputs(query, key, value)
    if not q.ndim == k.ndim == v.ndim == 4 or len(q) != len(k) or (is_causal and attn_mask is not None):
        return _declined(f"query and key of shapes {tuple(q.shape)} and {tuple(k.shape)}")
    if q.dtype not in SIXTEEN_BITS or max(q.shape[3], v.shape[3]) > MAX_VALUE_DIM:
        return _declined(f"{q.dtype} at head dim {q.shape[3]}")
    call = changed(top_left_call(q, k, v, is_causal, scale), return_lse=False)
    if attn_mask is not None and attn_mask.is_floating_point():
        call = changed(call, bias=attn_mask)
    elif attn_mask is not None:
        call = changed(call, mask=attn_mask)
    return with_dropout(call, dropout_p) if dropout_p else call


def _declined(what: str) -> Call | None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"fa3 leaves attention with {what} to PyTorch", stacklevel=1)
    return None


class TakingSdpa(TorchFunctionMode):
    """For the layers that call PyTorch themselves, and so have no back end to choose."""

    def __init__(self, fp8: bool) -> None:
        super().__init__()
        self.fp8 = fp8

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            call = sdpa_call(*args, **kwargs)
            if call is not None:
                return attend(changed(call, fp8=self.fp8))
        return function(*args, **kwargs)
