"""Plans hopper/seen_keys.cuh, which tells the quantiser what keys to leave out."""

import ctypes
import functools

import torch

from ..._base.plan import PlanBuilder
from ..._base.rows import count_tiles
from ..._base.spec import Spec
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..problem import Problem
from .features import Features
from .params import with_policies

_FIELDS = (
    ("seen", ctypes.c_void_p),
    *((name, ctypes.c_uint32) for name in ("tiles", "all_tiles")),  # of 128 keys: in a dense sequence, and in the batch
    *((name, ctypes.c_int32) for name in ("heads", "rows_are_alike")),  # the query heads that a block looks at
)


@functools.lru_cache(maxsize=256)
def seen_keys_program(features: Features) -> Program:
    return make_program(
        f"the finder of seen keys for{features.names or ' windowed'} attention",
        "hopper/seen_keys.cuh",
        "find_seen_keys",
        with_policies("SeenParams", _FIELDS, *features.hooks),
        features.options(forward=False),
        threads=1024 if features.masked or features.bias else 128,
        definitions=[hook.source for hook in features.hooks],
    )


def plan_seen_keys(problem: Problem, builder: PlanBuilder) -> Spec | None:
    """Bits for each KV head, or for all of them together. None if every key is seen. The bias is not in squares."""
    inputs, sequences, visibility, bias = problem.inputs, problem.sequences, problem.visibility, problem.scores.bias
    if not (visibility.masked or bias or visibility.first_key(1 if sequences.ragged else inputs.queries, inputs.keys)):
        return None
    switches = problem.switches()
    program = seen_keys_program(Features(**{name: switches[name] for name in ("ragged", "masked", "mask_mod", "bias")}))
    params = program.params()
    problem._replace(scores=problem.scores._replace(hook=None)).fill(params)
    differs_by_head = visibility.differs_by_head or (bias and bias.values.shape[1] > 1)
    planes, params.heads = (inputs.kv_heads, inputs.group) if differs_by_head else (1, 1)
    params.rows_are_alike = not visibility.function and max(params.mask.rows, params.bias.last_row + 1) == 1
    params.tiles = count_tiles(inputs.keys, sequences.ragged_count)
    params.all_tiles = inputs.batch * params.tiles
    seen = builder.scratch((planes, params.all_tiles, 4), torch.int32)
    params.seen = seen.address
    builder.launch(params, Launch(program, planes * params.all_tiles))
    return seen
