"""The program of hopper/schedule/plan.cuh."""

import functools

from .._jit.program import Program, make_program
from .forward_params import forward_params
from .parts import SPLIT_COST, TILE_COST
from .rows import TILE_ROWS

CLEARING_BLOCKS = 63


@functools.cache
def plan_program(ragged: bool = False, paged: bool = False) -> Program:
    options = {
        "ragged": ragged,
        "paged": paged,
        "tile_rows": TILE_ROWS,
        "tile_cost": TILE_COST,
        "split_cost": SPLIT_COST,
    }
    title = f"the{' ragged' * ragged}{' paged' * paged} tile planner"
    return make_program(title, "hopper/schedule/plan.cuh", "plan", forward_params(0), options, threads=256)


def queue_bytes(listed_sequences: int) -> int:
    return 16 + 16 * listed_sequences
