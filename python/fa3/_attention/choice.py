"""Chooses the kernels of a forward call, and how they divide its work."""

import bisect
from typing import NamedTuple

from .._base.dtypes import FP8
from .._base.rows import GROUP_ROWS, WARP_ROWS, count_tiles
from .._base.sizes import MAX_LENGTH, ceil_div, round_up
from .kernels.decode import (
    DECODE_ROWS,
    DecodeChoice,
    Spread,
    bytes_of_a_key,
    choose_decode_variant,
    has_many_tiles,
    most_crew_warps,
    most_fixed_parts,
)
from .kernels.features import Features, shared_features
from .kernels.forward import ForwardChoice
from .kernels.forward_variant import choose_variant
from .kernels.panels import PanelChoice, choose_panels
from .kernels.short import prefers_short_forward
from .kernels.split import choose_most_parts
from .kernels.tiles import has_short_rows, has_small_pages
from .kernels.unpage import unpaging_pays
from .problem import MOST_PACKED_ROWS, Problem

# Decoding keeps a tile whole up to the first number of keys. Up to the second a cluster may share it, which spares the
# launch of a merge but seldom fills the GPU.
_DECODE_KEY_LIMITS = (256, 4096)
_TRANSPOSED_DIMS, _MOST_TRANSPOSING_ROWS = (128, 256), 1024  # of V; that see a key


class Choice(NamedTuple):
    """A batch that mixes prefill and decode over a paged cache runs both."""

    decode: DecodeChoice | None
    forward: ForwardChoice | PanelChoice | None
    short: bool = False  # the kernel for short sequences runs in place of either


def choose(problem: Problem, workers: int) -> Choice:
    if not problem.runs_in_panels and prefers_short_forward(problem):
        return Choice(None, None, short=True)
    if decodes_only(problem):  # by a bound on the lengths that may be wrong, so the kernel then takes any
        return Choice(_choose_decode(problem, MAX_LENGTH, _crew_warps(problem), workers), None)
    is_mixed = problem.sequences.ragged and problem.sequences.paged
    queries = _most_decode_queries(problem, 1) if is_mixed else 0
    forward = (choose_panels if problem.runs_in_panels else choose_forward)(problem, queries, workers)
    return Choice(_choose_decode(problem, queries, 1, workers) if forward.decode_queries else None, forward)


def decodes_only(problem: Problem) -> bool:
    return problem.longest_queries <= _most_decode_queries(problem, _crew_warps(problem))


def _crew_warps(problem: Problem) -> int:
    """Enough for a request's rows. A batch-invariant request must decode alone as it does beside a prefill."""
    inputs = problem.inputs
    if not problem.sequences.paged or problem.sequences.batch_invariant:
        return 1
    wanted = ceil_div(problem.longest_queries * inputs.group, WARP_ROWS)
    key_bytes = bytes_of_a_key(inputs.k.dtype, inputs.head_dim, inputs.value_dim)
    return min(wanted, most_crew_warps(key_bytes, inputs.has_large_heads and inputs.k.itemsize == 1))


def _most_decode_queries(problem: Problem, crew_warps: int) -> int:
    """The decode kernel reads Q, K and V only as they come."""
    inputs = problem.inputs
    lacks = (
        inputs.transposed_v or problem.weights.needs_forward_kernel or problem.sequences.sparse or inputs.scaled_rows
    )
    if lacks or inputs.queries * inputs.group > MOST_PACKED_ROWS:
        return 0
    return DECODE_ROWS * crew_warps // inputs.group


def decode_limits_passed(keys_seen: int) -> int:
    """All that the choice for a decoding call takes from its keys."""
    return bisect.bisect_left(_DECODE_KEY_LIMITS, keys_seen)


def _choose_decode(problem: Problem, most_queries: int, crew_warps: int, workers: int) -> DecodeChoice:
    inputs, features = problem.inputs, shared_features(problem.switches())
    invariant, most_parts = problem.sequences.batch_invariant, problem.sequences.most_parts
    kinds = inputs.dtype, inputs.k.dtype, inputs.head_dim, inputs.value_dim
    passed, tiles = decode_limits_passed(problem.longest_row), problem.sequences.count * inputs.kv_heads
    many = has_many_tiles(tiles / workers, not passed, crew_warps, bytes_of_a_key(*kinds[1:]), inputs.has_large_heads)
    spread = Spread.FIXED_PARTS if invariant else Spread.MANY_TILES if many else Spread.FEW_TILES
    variant = choose_decode_variant(*kinds, features, spread, crew_warps, inputs.v_in_k, inputs.half_output)
    if invariant:
        return DecodeChoice(variant, min(most_parts, most_fixed_parts(inputs.kv_heads, inputs.keys)), 1, most_queries)
    # Large clusters leave some multiprocessors over.
    sizes = [size for size in (2, 4, 8) if (tiles + 2) * size <= workers]
    cluster_size = max(sizes, default=1) if passed == 1 and not problem.sequences.listed else 1
    return DecodeChoice(variant, most_parts if passed else 1, cluster_size, most_queries)


def _few_rows_see_a_key(problem: Problem) -> bool:
    inputs, sequences, (left, right) = problem.inputs, problem.sequences, problem.visibility.window
    queries = sequences.longest_queries or inputs.queries
    is_triangle = right == 0 and (sequences.longest_keys or inputs.keys) <= queries
    rows = min(queries / (1 + is_triangle), left + right + 1) * inputs.group
    return rows <= _MOST_TRANSPOSING_ROWS


def _suits_transposing(problem: Problem) -> bool:
    """The kernel transposes a block of FP8 V each time that it reads it, and a pass before it only once."""
    if problem.inputs.dtype != FP8 or round_up(problem.inputs.value_dim, 32) not in _TRANSPOSED_DIMS:
        return False
    return problem.weights.keeps_fp8 if problem.sequences.paged else _few_rows_see_a_key(problem)


def choose_forward(problem: Problem, decode_queries: int, workers: int) -> ForwardChoice:
    inputs, sequences, packing, keys = problem.inputs, problem.sequences, problem.packing, problem.longest_row
    tiles = inputs.batch * inputs.heads // packing * count_tiles(inputs.queries * packing, 0)
    parts = choose_most_parts(problem, tiles, workers)
    split = parts > 1 or sequences.paged
    may_transpose = _suits_transposing(problem)
    transposes_v = may_transpose and not inputs.transposed_v
    gathered = sequences.paged and has_small_pages(inputs.k.shape[1], inputs.keys)
    widened = sequences.paged and inputs.k.itemsize == 1 and not transposes_v
    unpages = (gathered or widened) and unpaging_pays(problem)
    storage = None if unpages else inputs.k.dtype
    packed = split or sequences.ragged or packing > 1
    features = Features(
        **problem.switches(),
        bias_in_squares=problem.copies_bias,
        packed=packed,
        split=split,
        gathered=gathered and not unpages,
        transposes_v=transposes_v,
        invariant=sequences.batch_invariant,
        unpaged=unpages,
    )
    # Transposing takes small blocks, and a V that is transposed already must give the same bits.
    small_blocks = may_transpose or (not split and has_short_rows(keys, features.causal))
    precision = (problem.weights.rounds_v, problem.weights.fast_softmax)
    dims = inputs.head_dim, inputs.value_dim
    has_few_rows = problem.longest_queries * packing <= GROUP_ROWS and not sequences.batch_invariant
    memory = small_blocks, storage, widened and has_few_rows
    variant = choose_variant(
        inputs.dtype, *dims, features, *precision, *memory, inputs.half_output, problem.weights.quantizes
    )
    return ForwardChoice(variant, packing, parts, decode_queries, unpages)
