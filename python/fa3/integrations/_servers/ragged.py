"""Attention over keys that are in no cache: an encoder's, or those that MLA's prefill has just expanded."""

from typing import Any

import torch

from ..._attention.api import forward_paged, forward_varlen


def attend_ragged(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    batch_invariant: bool,
    **options: Any,
) -> Any:
    if not batch_invariant:
        bounds: dict[str, Any] = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
        return forward_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **bounds, **options)
    # Only paged calls have that option, so each key becomes a page.
    table = cu_seqlens_k[:-1, None] + torch.arange(max_seqlen_k, dtype=torch.int32, device=q.device)
    cache = k[:, None], v[:, None], table, cu_seqlens_k.diff()
    return forward_paged(q, *cache, cu_seqlens_q=cu_seqlens_q, batch_invariant=True, **options)
