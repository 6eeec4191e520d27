"""The tile table: how each kind of forward kernel is built. `python -m benchmarks.tune` races the alternatives."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tiling:
    """A tile is always 128 query rows: 64 for each of two consumer warpgroups."""

    block_keys: int
    q_register_steps: int  # 32-byte slices of Q held in registers; the rest is read from shared memory
    staged_columns: int  # of the output that have a buffer of their own; the others borrow Q's
    narrow_keys: int = 64  # a tile's first block is this wide, or a multiple of 64 wider, where that covers its keys
    deferred_keys: int = 0  # whose exponentials are computed while the next block's scores are
    stages: int = 2  # of K, and of V
    mma_sum: bool = False  # the tensor cores sum the weights
    emulated_eighths: int = 0  # of the exponentials, computed without the special-function unit
    park_blocks: int = 0  # between moves of the output out of the FP8 accumulator; set by accuracy, to 1,536 keys


# By bytes per element and head dim.
_TABLE = {
    (2, 64): Tiling(192, 4, 64, deferred_keys=32, stages=3),
    (2, 128): Tiling(128, 8, 128),
    (2, 256): Tiling(64, 8, 128, narrow_keys=16),
    (1, 64): Tiling(192, 2, 64, stages=3, mma_sum=True, emulated_eighths=4, park_blocks=8),
    (1, 128): Tiling(192, 4, 128, stages=3, mma_sum=True, emulated_eighths=4, park_blocks=8),
    (1, 256): Tiling(128, 0, 256, park_blocks=12),
}

# Where rows see few keys, smaller blocks waste less.
_SHORT_ROW_KEYS = 1024
_FOR_SHORT_ROWS = {
    (2, 64): Tiling(128, 4, 64, narrow_keys=128, deferred_keys=32, stages=4),
    (1, 128): Tiling(128, 4, 128, stages=3, mma_sum=True, emulated_eighths=4, park_blocks=12),
}

# Head dim 256 is bound by the tensor cores, so a cheaper exponential gains it nothing.
_FAST_SOFTMAX_EIGHTHS = {64: 8, 128: 6, 256: 0}

HEAD_DIMS = tuple(sorted({head_dim for _, head_dim in _TABLE}))


def has_short_rows(keys: int, causal: bool) -> bool:
    return keys <= _SHORT_ROW_KEYS * (2 if causal else 1)


def choose_tiling(element_bytes: int, head_dim: int, short_rows: bool = False, fast_softmax: bool = False) -> Tiling:
    tiling = (_TABLE | _FOR_SHORT_ROWS if short_rows else _TABLE)[element_bytes, head_dim]
    if fast_softmax:
        return replace(tiling, emulated_eighths=_FAST_SOFTMAX_EIGHTHS[head_dim])
    return tiling
