"""The tile table: how each kind of forward kernel is built. `benchmarks/tune.py` races the alternatives."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tiling:
    """A tile is always 128 query rows: 64 for each of two consumer warpgroups."""

    block_keys: int
    q_register_steps: int  # 32-byte slices of Q held in registers; the rest is read from shared memory
    staged_columns: int  # of the output, stored at once
    narrow_keys: int  # a tile's first block is computed this wide where the mask or the length allows
    deferred_keys: int = 0  # whose exponentials are computed while the next block's scores are
    k_stages: int = 2
    v_stages: int = 2
    mma_sum: bool = False  # the tensor cores sum the weights
    emulated_eighths: int = 0  # of the exponentials, computed without the special-function unit
    park_blocks: int = 0  # between moves of the output out of the FP8 accumulator


_FP8 = {
    64: Tiling(
        192, 2, 64, 128, deferred_keys=32, k_stages=3, v_stages=3, mma_sum=True, emulated_eighths=4, park_blocks=8
    ),
    128: Tiling(192, 4, 128, 128, k_stages=3, v_stages=3, mma_sum=True, emulated_eighths=4, park_blocks=8),
    256: Tiling(128, 0, 256, 128, park_blocks=12),
}

# By mode, then by head dim.
TABLE = {
    "16-bit": {
        64: Tiling(192, 4, 64, 128, deferred_keys=32),
        128: Tiling(128, 8, 128, 64),
        256: Tiling(64, 8, 128, 16),
    },
    "fp8": _FP8,
    "fp8 with fast_softmax": {
        64: replace(_FP8[64], emulated_eighths=8),
        128: replace(_FP8[128], emulated_eighths=6),
        256: _FP8[256],  # bound by the tensor cores, so a cheaper exponential gains nothing
    },
}

HEAD_DIMS = tuple(_FP8)


def choose_tiling(element_bytes: int, head_dim: int, fast_softmax: bool = False) -> Tiling:
    return TABLE["16-bit" if element_bytes == 2 else "fp8 with fast_softmax" if fast_softmax else "fp8"][head_dim]
