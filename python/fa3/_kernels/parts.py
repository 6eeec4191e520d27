"""Splitting tiles along their keys: when it pays, and the workspace of hopper/split/parts.cuh."""

import ctypes

from .common import ceil_div, round_up
from .rows import TILE_ROWS

ANY_PARTS = 2**30
SLOTS_PER_WORKER = 2
# In the time that a tile takes for one key.
TILE_COST, SPLIT_COST = 192, 512
_RECORD_BYTES, _WEIGHT_BYTES = 48, 8


class WorkspaceLayout(ctypes.Structure):
    """A slot has `rows` rows of `quads` times four float32 channels."""

    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int32) for name in ("slots", "rows", "quads")))

    @property
    def bytes(self) -> int:
        return int(self.slots * (_RECORD_BYTES + self.rows * (_WEIGHT_BYTES + 16 * self.quads)))


def choose_parts(tiles: int, queries: int, keys: int, window: tuple[int, int], workers: int) -> int:
    """For a dense batch, the number that would end first. hopper/split/split_plan.cuh does the same for uneven lengths."""
    most_keys = min(keys, sum(window) + TILE_ROWS)
    mean_keys = min(most_keys, keys - (window[1] == 0) * min(queries, keys) / 2)

    def time(parts: int) -> float:
        longest, waves = round_up(ceil_div(most_keys, parts), 64), ceil_div(tiles * parts, workers)
        return max(longest + TILE_COST, waves * (mean_keys / parts + TILE_COST)) + SPLIT_COST * (parts > 1)

    return min(range(1, min(SLOTS_PER_WORKER * workers // tiles, most_keys // TILE_COST) + 1), key=time, default=1)
