"""The programs of hopper/panels/backward.cuh."""

import enum
import functools

import torch

from ..._base.dtypes import CPP_TYPES, DTYPE_NAMES
from ..._base.sizes import round_up
from ..._hooks.cpp import Hook
from ..._jit.program import Program, make_program
from .backward_variant import BackwardTiling, backward_params
from .features import Features, name_dims
from .panels import PANEL, PANEL_THREADS, wgmma_shapes
from .tiles import SHARED_LIMIT


class PanelPass(enum.IntEnum):
    DELTA, DQ, DK, DV = range(4)


def panel_tiling(head_dim: int, value_dim: int) -> BackwardTiling:
    return BackwardTiling(round_up(head_dim, 2 * PANEL), round_up(value_dim, 2 * PANEL), PANEL, PANEL)


@functools.lru_cache(maxsize=512)
def panel_backward_program(
    dtype: torch.dtype, tiling: BackwardTiling, features: Features, slope: Hook | None, which: PanelPass
) -> Program:
    own = {"element": CPP_TYPES[dtype], "score_slope": "UserScoreSlope" if slope else "void", "pass": int(which)}
    return make_program(
        f"the {DTYPE_NAMES[dtype]}{features.names} {which.name.lower()} pass for head dim {name_dims(*tiling[:2])}",
        "hopper/panels/backward.cuh",
        "panel_backward",
        backward_params(*features.hooks),
        features.options(forward=False) | tiling.options | own,
        threads=PANEL_THREADS,
        shared_bytes=SHARED_LIMIT,
        definitions=[*wgmma_shapes(dtype), *(each.source for each in (*features.hooks, slope) if each)],
    )
