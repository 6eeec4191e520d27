"""Merges attention over the ranks' shards of a cache."""

from typing import Any

import torch

from .._base.checks import check_tensor
from .._operations.merge import check_fit, merge_states
from ._group import check_group, check_ranks_agree, gather


def all_reduce_states(out: torch.Tensor, lse: torch.Tensor, group: Any = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges each rank's output and LSE for the same queries and its own keys. All ranks get the same bits.

    It is one all-gather and `merge_states`, which suits decoding: few queries, and a cost that is all latency.

    Args:
        out, lse: what an attention function returned with `return_lse`.
        group: by default the world.

    Returns:
        The output and the LSE over all ranks' keys.

    Example:
        >>> q, k, v = torch.randn(3, 2, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> out, lse = fa3.distributed.all_reduce_states(*fa3.forward(q, k, v, return_lse=True))
    """
    check_tensor("out", out)
    check_tensor("lse", lse)
    check_fit([out[None]], [lse[None]])
    group = check_group(group)
    check_ranks_agree(group, out, out=(tuple(out.shape), out.dtype))
    outs, lses = gather(torch.cat([out.flatten().float(), lse.flatten()]), group).split([out.numel(), lse.numel()], 1)
    merged, log_sums = merge_states(outs.unflatten(1, out.shape), lses.unflatten(1, lse.shape))
    return merged.to(out.dtype), log_sums
