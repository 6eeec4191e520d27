"""Plans hopper/schedule/plan.cuh, the kernel that fills the queue from which the forward kernel claims its tiles."""

import functools
from typing import Any

from ..._base.plan import PlanBuilder
from ..._base.rows import TILE_ROWS
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..policies.sequences import Sequences
from .params import forward_params
from .split import SPLIT_COST, TILE_COST

_CLEARING_BLOCKS = 63  # for the tokens of a ragged batch that are in no sequence
_ENTRY_BYTES = 16  # of the queue's counters, and of each sequence in it


@functools.cache
def queue_program(ragged: bool, paged: bool) -> Program:
    costs = {"tile_rows": TILE_ROWS, "tile_cost": TILE_COST, "split_cost": SPLIT_COST}
    title, options = f"the{' ragged' * ragged}{' paged' * paged} tile planner", {"ragged": ragged, "paged": paged}
    return make_program(title, "hopper/schedule/plan.cuh", "plan", forward_params(), options | costs, threads=256)


def plan_queue(params: Any, builder: PlanBuilder, sequences: Sequences) -> Launch:
    params.queue = builder.scratch((1 + sequences.count * sequences.listed, _ENTRY_BYTES)).address
    return Launch(queue_program(sequences.ragged, sequences.paged), 1 + _CLEARING_BLOCKS * sequences.ragged)
