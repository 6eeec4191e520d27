"""Launches hopper/plan.cuh."""

import ctypes
import functools
from typing import Any

import torch

from .._jit.launch import Launch
from .._jit.program import Program, make_program
from .common import cache_per_thread
from .rows import TILE_ROWS, Lengths, Packing, Rows

_CLEARING_BLOCKS = 63


class PlanParams(ctypes.Structure):
    """All but the last are the attention kernel's fields of the same names."""

    _fields_ = (
        ("out_rows", Rows),
        *((name, ctypes.c_void_p) for name in ("lse", "queue")),
        *((name, Lengths) for name in ("q_lengths", "k_lengths")),
        ("packing", Packing),
        *((name, ctypes.c_uint32) for name in ("streams", "out_units", "most_tiles")),
    )


_COPIED = [field[0] for field in PlanParams._fields_[:-1]]


@functools.cache
def plan_program() -> Program:
    options = {"tile_rows": TILE_ROWS}
    return make_program("the tile planner", "hopper/plan.cuh", "plan", PlanParams, options, threads=256)


@cache_per_thread
def _launch(device: int, ragged: bool) -> Launch:
    return Launch(plan_program(), device, 1 + _CLEARING_BLOCKS * ragged)


def run_plan(attention: Any, like: torch.Tensor) -> torch.Tensor:
    """Gives the parameters of an attention launch their tile queue, and returns its memory."""
    ragged = attention.q_lengths.offsets is not None
    queue = like.new_empty(2 + 2 * attention.q_lengths.sequences * ragged, dtype=torch.int32)
    launch = _launch(like.get_device(), ragged)
    attention.queue = launch.params.queue = queue.data_ptr()
    if ragged:
        for name in _COPIED:
            setattr(launch.params, name, getattr(attention, name))
        launch.params.most_tiles = attention.schedule.tiles
    launch()
    return queue
