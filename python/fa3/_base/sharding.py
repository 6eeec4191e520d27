"""Runs an operation on DTensors, each rank on its own shards.

Sharding by batch or by heads needs no communication. Any other placement is first made whole.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .plan import Results
from .signature import changed

if TYPE_CHECKING:
    from .operation import Operation


class Axes(NamedTuple):
    """A tensor's axes, counted from its last as -1. One of size 1 is broadcast, and so is one that it lacks."""

    batch: int | None = None
    heads: int | None = None


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, whose module is too slow to import for the question."""
    return hasattr(tensor, "device_mesh")


def _axis(tensor: torch.Tensor, axes: Axes, role: str | None) -> int | None:
    axis = None if role is None else getattr(axes, role)
    return None if axis is None or -axis > tensor.ndim or tensor.shape[axis] == 1 else tensor.ndim + axis


def _choose_roles(mesh: Any, tensors: list[tuple[Any, Axes]]) -> list[str | None]:
    """For each dimension of the mesh: "batch" or "heads" if it shards the first tensor so, and can shard all evenly."""
    roles: list[str | None] = []
    shards, (leader, leader_axes) = {"batch": 1, "heads": 1}, tensors[0]
    for dimension in range(mesh.ndim):
        roles.append(None)
        for role in Axes._fields if is_sharded(leader) else ():
            axis, count = _axis(leader, leader_axes, role), shards[role] * mesh.size(dimension)
            if axis is not None and leader.placements[dimension].is_shard(axis):
                found = [(x, _axis(x, axes, role)) for x, axes in tensors]
                if all(at is None or x.shape[at] % count == 0 for x, at in found):
                    roles[-1], shards[role] = role, count
    return roles


def run_sharded(operation: "Operation[Any]", call: Any) -> Results:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    (axes, result_axes), named = operation.axes(call), operation.named_tensors(call)
    mesh = next(tensor.device_mesh for _, tensor in named if is_sharded(tensor))  # type: ignore[attr-defined]
    ordered = [(tensor, axes[name]) for name in axes for field, tensor in named if field == name]
    roles = _choose_roles(mesh, ordered) if ordered else [None] * mesh.ndim

    def local(name: str, tensor: Any) -> torch.Tensor:
        found = [_axis(tensor, axes.get(name, Axes()), role) for role in roles]
        wanted = tuple([Replicate() if axis is None else Shard(axis) for axis in found])
        if name in operation.written and (not is_sharded(tensor) or tensor.placements != wanted):
            raise ValueError(f"{name} is written in place, so it must be a DTensor with the placements {wanted}")
        whole = tensor if is_sharded(tensor) else DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        # Each rank has a part of the gradient of what they all read.
        grads = [Partial() if role and each.is_replicate() else each for role, each in zip(roles, wanted, strict=True)]
        return (whole if whole.placements == wanted else whole.redistribute(mesh, wanted)).to_local(
            grad_placements=grads
        )

    shards: dict[str, Any] = {name: local(name, tensor) for name, tensor in named if name != "listed"}
    if named[-1][0] == "listed":
        shards["listed"] = tuple([local("listed", tensor) for tensor in call.listed])
    shard = {"batch": 0, "heads": 0}
    for dimension, role in enumerate(roles):
        if role is not None:
            shard[role] = shard[role] * mesh.size(dimension) + mesh.get_local_rank(dimension)
    results = operation.execute(operation.localized(changed(call, **shards), shard))

    def placed(result: torch.Tensor, own: Axes) -> torch.Tensor:
        found = [None if role is None else getattr(own, role) for role in roles]
        return DTensor.from_local(
            result, mesh, [Replicate() if at is None else Shard(result.ndim + at) for at in found]
        )

    return tuple([None if x is None else placed(x, own) for x, own in zip(results, result_axes, strict=True)])
