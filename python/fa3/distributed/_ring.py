"""Ring attention: K and V go from rank to rank, each on its way while the one before is used."""

from collections.abc import Iterator
from typing import Any

import torch

from .._attention.call import NO_WINDOW, Call
from .._attention.gradients import BACKWARD
from .._attention.run import FORWARD, autocast_inputs, taken_apart
from .._base.checks import check_flag, check_tensor, is_integer
from .._base.dtypes import FP8
from .._base.signature import changed
from .._operations.merge import merge_states
from ._group import check_documents, check_group, check_ranks_agree, pass_on
from ._reach import Reach, zigzag_positions

_ALL = slice(None)


def zigzag_indices(length: int, group: Any = None, *, rank: int | None = None) -> torch.Tensor:
    """The positions that a rank holds for causal `ring_attention`.

    Of 2 * size equal chunks, rank r has the r-th from the start and then the r-th from the end, so all have equal work.

    Args:
        length: of the whole sequence; a multiple of twice the group's size.
        group: by default the world.
        rank: by default this one.

    Returns:
        int64 `(length / size,)`, on the CPU.

    Example:
        >>> own = fa3.distributed.zigzag_indices(1024)
    """
    group = check_group(group)
    size, rank = group.size(), group.rank() if rank is None else rank
    if not is_integer(length) or length < 0 or length % (2 * size):
        raise ValueError(f"length must be a multiple of twice the group's size, {2 * size}, got {length!r}")
    if not is_integer(rank) or not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to {size - 1}, got {rank!r}")
    return zigzag_positions(int(length), size, int(rank))


def ring_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    group: Any = None,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    cu_seqlens: torch.Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """`forward` on a sequence whose tokens are sharded over a process group, with gradients.

    Args:
        q, k, v: this rank's `(batch, seq, heads, dim)` shards, in BF16 or FP16, of the same shapes on every rank.
        group: by default the world.
        cu_seqlens: int32 `(documents + 1,)` offsets in the whole sequence, the same on every rank and for every row of
            the batch. A token sees only its own document.

    With `causal`, `window_size` or `cu_seqlens`, the shards must be those of `zigzag_indices`.
    The other arguments are `fa3.forward`'s.

    Returns:
        The output, and with `return_lse` the LSE, of this rank's queries.

    Example:
        >>> q, k, v = torch.randn(3, 2, 256, 4, 64, device="cuda", dtype=torch.bfloat16)
        >>> own = fa3.distributed.zigzag_indices(256)
        >>> out = fa3.distributed.ring_attention(q[:, own], k[:, own], v[:, own], causal=True)
    """
    q, k, v = autocast_inputs(q, k, v)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, differentiable=True)
    check_flag("return_lse", return_lse)
    options = {"causal": causal, "softmax_scale": softmax_scale, "softcap": softcap, "deterministic": deterministic}
    whole = taken_apart(changed(_call(q.detach(), [k.detach(), v.detach()], options), window_size=window_size))
    FORWARD.check_ahead(whole)
    is_local = whole.window_size != NO_WINDOW or cu_seqlens is not None
    if q.dtype == FP8:
        raise TypeError(f"q has dtype {q.dtype}, but ring_attention takes torch.bfloat16 or torch.float16")
    if (causal or is_local) and (q.shape[1] != k.shape[1] or q.shape[1] % 2):
        raise ValueError(f"q has {q.shape[1]} tokens and k {k.shape[1]}, but zigzag shards must have one even length")
    group = check_group(group)
    check_ranks_agree(
        group, q, k=(tuple(k.shape), k.dtype), v=tuple(v.shape), causal=causal, window_size=whole.window_size
    )
    if cu_seqlens is not None:
        check_documents(cu_seqlens, q, q.shape[1] * group.size())
    reach = Reach(q, group.size(), group.rank(), whole.window_size, cu_seqlens) if is_local and q.numel() else None
    out, lse = _RingAttention.apply(q, k, v, group, options, reach)
    return (out, lse) if return_lse else out


def _call(q: torch.Tensor, kv: list[torch.Tensor], options: dict[str, Any]) -> Call:
    return Call(q, kv[0], kv[1], return_lse=True, **options)


def _steps(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, group: Any, options: dict[str, Any], reach: Reach | None
) -> Iterator[tuple[slice, slice, Call | None]]:
    """For each rank's K and V in turn: the rows that see them, the keys that those see, and the call, if any."""
    shard, half, causal = [k, v], k.shape[1] // 2, options["causal"]
    for step in range(group.size()):
        arrival = pass_on(shard, group) if step + 1 < group.size() else None
        rows = keys = _ALL
        if causal and step > group.rank():  # a later rank's chunks lie between this one's
            rows = slice(half, None)
        elif causal and step > 0:
            keys = slice(half)
        call = _call(q[:, rows], [x[:, keys] for x in shard], options | {"causal": causal and step == 0})
        owner = (group.rank() - step) % group.size()
        if reach is None:
            yield rows, keys, call
        else:
            masked = changed(call, mask=reach.mask(owner, rows, keys))
            yield rows, keys, taken_apart(masked) if reach.touches(owner) else None
        shard = arrival() if arrival else shard


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *ring: Any) -> Any:
        for step, (rows, _, call) in enumerate(_steps(q, k, v, *ring)):
            if call is None:
                continue
            part, part_lse = FORWARD.execute(call)
            if step == 0:
                out, lse = part.float(), part_lse
            else:
                out[:, rows], lse[..., rows] = merge_states([out[:, rows], part.float()], [lse[..., rows], part_lse])
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.ring = ring
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: torch.Tensor, dlse: torch.Tensor) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        dq, arrival = torch.zeros_like(q, dtype=torch.float32), None
        for rows, keys, call in _steps(q, k, v, *ctx.ring):
            own = []
            if call is not None:
                upstream = {"out": out[:, rows], "dout": dout[:, rows], "lse": lse[..., rows], "dlse": dlse[..., rows]}
                own_dq, *own = BACKWARD.execute(changed(call, **upstream))[:3]
                dq[:, rows] += own_dq
            # The sums of dK and dV follow their shard, and one more step brings them home.
            sums = arrival() if arrival else [x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v)]
            for total, part in zip(sums, own, strict=False):
                total[:, keys] += part
            arrival = pass_on(sums, ctx.ring[0])
        assert arrival is not None
        return *(gradient.to(q.dtype) for gradient in (dq, *arrival())), None, None, None
