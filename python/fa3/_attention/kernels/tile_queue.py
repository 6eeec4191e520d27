"""Plans hopper/schedule/plan.cuh, the kernel that fills the queue from which the forward kernel claims its tiles."""

import functools
from typing import Any

from ..._base.plan import PlanBuilder
from ..._base.rows import TILE_ROWS
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..policies.sequences import Sequences
from .params import forward_params
from .split import FIXED_PART_COST, SHORTEST_FIXED_PART, SPLIT_COST, TILE_COST

_CLEARING_BLOCKS = 63  # for the tokens of a ragged batch that are in no sequence
_ESTIMATES = {"causal_by_request": False}  # such requests are costed as if none were causal
_ENTRY_BYTES = 16  # of the queue's counters, and of each sequence in it


@functools.cache
def queue_program(ragged: bool, paged: bool, invariant: bool, tile_rows: int = TILE_ROWS) -> Program:
    costs = {"tile_rows": tile_rows, "tile_cost": TILE_COST, "split_cost": SPLIT_COST}
    costs |= {"fixed_part_cost": FIXED_PART_COST, "shortest_fixed_part": SHORTEST_FIXED_PART}
    options = {"ragged": ragged, "paged": paged, "invariant": invariant}
    title = f"the{''.join(f' {name}' for name, value in options.items() if value)} tile planner"
    return make_program(
        title, "hopper/schedule/plan.cuh", "plan", forward_params(), options | costs | _ESTIMATES, threads=256
    )


def plan_queue(params: Any, builder: PlanBuilder, sequences: Sequences, tile_rows: int = TILE_ROWS) -> Launch:
    params.queue = builder.scratch((1 + sequences.count * sequences.listed, _ENTRY_BYTES)).address
    program = queue_program(sequences.ragged, sequences.paged, sequences.batch_invariant, tile_rows)
    return Launch(program, 1 + _CLEARING_BLOCKS * sequences.ragged)
