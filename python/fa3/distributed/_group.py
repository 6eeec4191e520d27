"""Moves tensors between the ranks of a process group."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._base.checks import reads_values
from .._base.offsets import check_offset_tensor, check_offset_values


def check_group(group: Any) -> Any:
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("fa3.distributed needs torch.distributed.init_process_group to have been called")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that has this rank, or None, got {group!r}")
    return dist.group.WORLD if group is None else group


def check_ranks_agree(group: Any, like: torch.Tensor, **facts: Any) -> None:
    """It costs a collective and a wait, so on a GPU it takes FA3_CHECK."""
    if not reads_values(like):
        return
    found: list[Any] = [None] * group.size()
    dist.all_gather_object(found, facts, group)
    for rank, theirs in enumerate(found):
        for name, value in theirs.items():
            if value != found[0][name]:
                raise ValueError(f"{name} is {value} on rank {rank}, but must be rank 0's {found[0][name]}")


def check_documents(offsets: Any, q: torch.Tensor, length: int) -> None:
    """`length` is the whole sequence's."""
    check_offset_tensor("cu_seqlens", offsets, q[0] if len(q) else q, "q")
    if reads_values(offsets):
        check_offset_values("cu_seqlens", offsets.tolist(), "the whole sequence", length)


def _sendable(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    """Gloo sends only from the host."""
    return tensor.contiguous() if "nccl" in dist.get_backend(group) else tensor.cpu().contiguous()


def pass_on(tensors: list[torch.Tensor], group: Any) -> Callable[[], list[torch.Tensor]]:
    """Starts sending to the next rank. The result waits for the previous rank's tensors."""
    if group.size() == 1:
        return lambda: tensors
    after, before = (dist.get_global_rank(group, (group.rank() + step) % group.size()) for step in (1, -1))
    sent = [_sendable(tensor, group) for tensor in tensors]
    received = [torch.empty_like(tensor) for tensor in sent]
    operations = [dist.P2POp(dist.isend, tensor, after, group) for tensor in sent]
    requests = dist.batch_isend_irecv(
        operations + [dist.P2POp(dist.irecv, tensor, before, group) for tensor in received]
    )

    def wait() -> list[torch.Tensor]:
        for request in requests:
            request.wait()
        sent.clear()
        return [arrived.to(tensor.device) for arrived, tensor in zip(received, tensors, strict=True)]

    return wait


def exchange(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    """Sends `tensor[r]` to rank r, and returns what each rank sent to this one."""
    sent = _sendable(tensor, group)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.to(tensor.device)


def gather(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    """Every rank's flat tensor, stacked."""
    sent = _sendable(tensor, group)
    received = sent.new_empty(group.size() * len(sent))
    dist.all_gather_into_tensor(received, sent, group)
    return received.to(tensor.device).view(group.size(), len(sent))
