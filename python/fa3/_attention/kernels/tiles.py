"""The tile table: how each kind of forward kernel is built. `python -m benchmarks.tune` races the alternatives."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._base.rows import TILE_ROWS
from ..._base.sizes import round_up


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
    early_keys: int = 0  # whose exponentials are computed while the previous block's P V is
    seeds: bool = False  # a further multiply makes INT8 scores come as floats


# By bytes per element, and the largest head dims of Q and of V that it is for. The first entry that fits is taken.
_TABLE = {
    (2, 64, 64): Tiling(192, 4, 64, deferred_keys=32, stages=3),
    (2, 128, 128): Tiling(128, 8, 128, early_keys=32),
    (2, 192, 128): Tiling(128, 8, 64),
    (2, 192, 192): Tiling(96, 8, 128, narrow_keys=32),
    (2, 256, 256): Tiling(64, 8, 128, narrow_keys=16),
    (1, 64, 64): Tiling(192, 2, 64, stages=3, mma_sum=True, emulated_eighths=4, park_blocks=8),
    (1, 128, 128): Tiling(192, 4, 128, stages=3, mma_sum=True, emulated_eighths=4, park_blocks=8),
    (1, 192, 128): Tiling(128, 6, 128, stages=3, mma_sum=True, emulated_eighths=2, park_blocks=12),
    (1, 256, 256): Tiling(128, 0, 256, park_blocks=12),
}

# With INT8 Q and K. The bytes are V's.
_INT8_TABLE = {
    (2, 64, 64): Tiling(192, 2, 64, deferred_keys=32, stages=3, seeds=True),
    (2, 128, 128): Tiling(128, 4, 128, deferred_keys=32, stages=3, seeds=True),
    (2, 192, 128): Tiling(128, 6, 128),
    (2, 192, 192): Tiling(96, 0, 192, narrow_keys=32),
    (2, 256, 256): Tiling(80, 0, 256, narrow_keys=16),
    (1, 64, 64): replace(_TABLE[1, 64, 64], deferred_keys=32, emulated_eighths=5, seeds=True),
    (1, 128, 128): Tiling(
        128, 4, 128, deferred_keys=32, stages=3, mma_sum=True, emulated_eighths=5, park_blocks=12, seeds=True
    ),
    (1, 192, 128): replace(_TABLE[1, 192, 128], emulated_eighths=4, seeds=True),
    (1, 256, 256): replace(_TABLE[1, 256, 256], seeds=True),
}

# Where rows see few keys, smaller blocks waste less. They also leave registers for a score_mod or a bias.
_SHORT_ROW_KEYS = 1024
_SMALL_BLOCKS = {
    (2, 64, 64): Tiling(128, 4, 64, narrow_keys=128, deferred_keys=32),
    (1, 128, 128): Tiling(128, 4, 128, stages=3, mma_sum=True, emulated_eighths=4, park_blocks=12),
}
_SMALL_INT8_BLOCKS = {(2, 64, 64): replace(_SMALL_BLOCKS[2, 64, 64], seeds=True)}

# Head dim 256 is bound by the tensor cores, so a cheaper exponential gains it nothing.
_FAST_SOFTMAX_EIGHTHS = {64: 8, 128: 6, 192: 6, 256: 0}

HEAD_DIMS = (64, 128, 256)  # the usual ones
SHARED_LIMIT = 227 * 1024
_SMALLEST_BOX = 8  # keys in a TMA copy: a period of the swizzle
_BOOKKEEPING_BYTES = 1024  # barriers and published tiles. What K's mean takes from the rows, and a seed, need as many.


def has_short_rows(keys: int, causal: bool) -> bool:
    return keys <= _SHORT_ROW_KEYS * (2 if causal else 1)


def shared_bytes(tiling: Tiling, element_bytes: int, head_dim: int, value_dim: int, quantized: bool = False) -> int:
    # A kernel that rounds Q has it land in 16 bits if it goes on to registers, and otherwise holds it rounded.
    q_bytes, k_bytes = (2 if tiling.q_register_steps else 1, 1) if quantized else (element_bytes, element_bytes)
    q_and_k = (TILE_ROWS * q_bytes + tiling.stages * tiling.block_keys * k_bytes) * round_up(head_dim, 64)
    value_columns = value_dim + 8 * tiling.mma_sum if element_bytes == 1 else round_up(value_dim, 64)
    v = tiling.stages * round_up(tiling.block_keys * value_columns, 1024)
    bookkeeping = _BOOKKEEPING_BYTES * (1 + quantized + tiling.seeds)
    return q_and_k + v * element_bytes + TILE_ROWS * tiling.staged_columns * 2 + bookkeeping


class Needs(NamedTuple):
    small_blocks: bool = False
    fast_softmax: bool = False
    masked: bool = False
    packed: bool = False
    heavy_hook: bool = False
    deep_ring: bool = False  # few rows wait for memory, and a stage stays taken while it is widened
    dropout: bool = False
    bias_bytes: int = 0  # of an element
    quantized: bool = False
    busy_softmax: bool = False  # it has more to do than to exponentiate, or shares its issue slots with busy loaders


_NO_NEEDS = Needs()


def choose_tiling(element_bytes: int, head_dim: int, value_dim: int, needs: Needs = _NO_NEEDS) -> Tiling:
    entry = next(key for key in _TABLE if key[0] == element_bytes and head_dim <= key[1] and value_dim <= key[2])
    table, small = (_INT8_TABLE, _SMALL_INT8_BLOCKS) if needs.quantized else (_TABLE, _SMALL_BLOCKS)
    tiling = (table | small if needs.small_blocks or needs.masked else table)[entry]
    if needs.busy_softmax or (head_dim, value_dim) != entry[1:]:  # there they gain nothing, or lose
        tiling = replace(tiling, early_keys=0)
    if needs.quantized and entry[1] > 64 and (needs.bias_bytes or needs.heavy_hook):
        tiling = replace(tiling, deferred_keys=0)  # for their registers
    if needs.deep_ring and entry == (2, 128, 128) and not needs.masked:
        tiling = replace(tiling, block_keys=96, narrow_keys=32, stages=3)
    if needs.bias_bytes == 4 and element_bytes == 2:  # a block of it waits in registers
        tiling = replace(tiling, block_keys=64, narrow_keys=64, deferred_keys=0, stages=3 if entry[1] <= 128 else 2)
    if needs.fast_softmax:
        tiling = replace(tiling, emulated_eighths=_FAST_SOFTMAX_EIGHTHS[entry[1]])
    if needs.dropout:  # each weight is added to its row's sum, and then dropped, in the step that makes it
        tiling = replace(tiling, deferred_keys=0, mma_sum=False, emulated_eighths=0)
    if needs.masked:  # its bits come in groups of 128 keys, and a tile's first block may be any
        keys = 128 if tiling.block_keys >= 128 else 64
        parks = tiling.park_blocks * tiling.block_keys // keys
        tiling = replace(tiling, block_keys=keys, narrow_keys=keys, park_blocks=parks)
    if needs.packed and (element_bytes, tiling.block_keys, tiling.narrow_keys) == (2, 128, 64):
        tiling = replace(tiling, narrow_keys=32)  # a packed tile spans few tokens
    tiling = _fitted(tiling, element_bytes, head_dim, value_dim, needs.quantized)
    lacks_registers = needs.heavy_hook or (needs.bias_bytes > 0 and entry[1] > 64)
    return replace(tiling, q_register_steps=0) if lacks_registers and tiling.staged_columns >= value_dim else tiling


def _fitted(tiling: Tiling, element_bytes: int, head_dim: int, value_dim: int, quantized: bool) -> Tiling:
    """An entry for smaller head dims than its own. Where there is room, all of the output has a buffer."""
    steps = head_dim * (1 if quantized else element_bytes) // 32
    roomy = replace(
        tiling, q_register_steps=min(tiling.q_register_steps, steps), staged_columns=round_up(value_dim, 64)
    )
    if shared_bytes(roomy, element_bytes, head_dim, value_dim, quantized) <= SHARED_LIMIT:
        return roomy
    return replace(tiling, q_register_steps=min(tiling.q_register_steps, steps - 1))


def has_small_pages(page_size: int, keys: int) -> bool:
    """Whether TMA cannot load a request's keys in boxes, so that they must be gathered."""
    return page_size % _SMALLEST_BOX > 0 and keys > page_size
