"""Upstream's second query term, `qv @ v.T`. With V in front of K it is a part of one longer dot product."""

from typing import Any

import torch

from .._base.checks import check_tensor
from .._base.dtypes import SIXTEEN_BITS
from .._base.sizes import MAX_KEY_DIM
from .._base.torch_private import is_intercepted, share_storage
from ._arguments import check_like


def check_qv(q: Any, k: Any, v: Any, qv: Any) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, differentiable=True)
    if q.dtype not in SIXTEEN_BITS or not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"qv needs BF16 or FP16 in q, k and v, but they have {q.dtype}, {k.dtype} and {v.dtype}")
    if not (q.ndim and k.ndim and v.ndim) or k.shape != (*v.shape[:-1], q.shape[-1]) or k.device != v.device:
        raise ValueError(f"k has shape {tuple(k.shape)}, but must have v's, {tuple(v.shape)}, with q's head dim")
    check_like("qv", qv, (*q.shape[:-1], v.shape[-1]), q.dtype, q.device, differentiable=True)
    if q.shape[-1] + v.shape[-1] > MAX_KEY_DIM:
        raise ValueError(f"q and qv have {q.shape[-1] + v.shape[-1]} channels; at most {MAX_KEY_DIM} are supported")


def with_qv(q: Any, k: Any, v: Any, qv: Any) -> tuple[Any, Any, Any]:
    """The Q, K and V of plain attention. K and V are copied, unless each row of K lies right after that of V."""
    if qv is None:
        return q, k, v
    check_qv(q, k, v, qv)
    if _follows(k, v):
        joined = v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    else:
        joined = torch.cat([v, k], dim=-1)
    return torch.cat([qv, q], dim=-1), joined, joined[..., : v.shape[-1]]


def _follows(k: torch.Tensor, v: torch.Tensor) -> bool:
    if is_intercepted() or (torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)):
        return False
    is_alike = k.stride() == v.stride() and v.stride(-1) == 1 and share_storage(k, v)
    return is_alike and k.storage_offset() == v.storage_offset() + v.shape[-1]
