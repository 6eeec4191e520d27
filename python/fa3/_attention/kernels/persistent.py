"""How the forward kernel and that for large heads are launched: one block of threads on each multiprocessor."""

from collections.abc import Callable
from typing import Any

from ..._base.plan import PlanBuilder
from ..._base.sizes import ceil_div
from ..._jit.kernel import Launch
from .params import VARIABLES
from .schedule import make_schedule, section_keys


def plan_workers(
    params: Any, builder: PlanBuilder, variant: Any, streams: int, row_tiles: int, itemsize: int
) -> Launch:
    """The launch of a persistent kernel, and its schedule. `params` has the size of a cluster and the most parts."""
    features, cluster_size = variant.features, params.cluster_size
    row_tiles = ceil_div(row_tiles, cluster_size) * (1 if features.listed else params.most_parts)
    workers = builder.gpu.resident_clusters(variant.program, cluster_size)
    if not features.listed or params.most_parts == 1:
        workers = min(workers, streams * row_tiles)
    params.schedule = make_schedule(streams, row_tiles, workers)
    params.section_keys = section_keys((variant.head_dim + variant.value_dim) * itemsize, features.windowed)
    return Launch(variant.program, workers * cluster_size, cluster_size)


def launch_persistent(
    params: Any,
    builder: PlanBuilder,
    queue: list[Launch],
    beside: Callable[[], None] | None,
    launches: list[Launch],
    maps: dict[str, Any],
) -> None:
    """The tile planner, if any, goes first. What runs beside the main kernel goes right before it."""
    if beside:
        builder.launch(params, *queue, variables=VARIABLES)
        beside()
        queue = []
    builder.launch(params, *queue, *launches, variables=VARIABLES, **maps)
