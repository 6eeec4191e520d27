"""Runs a single planner, for benchmarks of a kernel that no public call would choose or run alone."""

from collections.abc import Callable

import torch

from fa3._base.plan import Gpu, PlanBuilder
from fa3._base.signature import specs_of
from fa3._base.spec import Spec

from .timing import Call


def planned(planner: Callable[..., Spec], *tensors: torch.Tensor) -> Call:
    """`planner(builder, *specs)` writes the launches, and returns the Spec of the call's result."""
    device = tensors[0].get_device()
    specs = specs_of(tensors, False)
    builder = PlanBuilder(Gpu.at(device), specs)
    plan = builder.finish([planner(builder, *specs)]).load(device)
    return lambda: plan.run(tensors)[0]
