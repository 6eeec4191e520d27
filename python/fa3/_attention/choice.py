"""Chooses the kernels of a forward call, and how they divide its work."""

import bisect
from typing import NamedTuple

from .._base.dtypes import FP8
from .._base.rows import count_tiles
from .._base.sizes import MAX_LENGTH, round_up
from .kernels.decode import DECODE_ROWS, DecodeChoice, choose_decode_variant, most_fixed_parts
from .kernels.features import Features, shared_features
from .kernels.forward import ForwardChoice
from .kernels.forward_variant import choose_variant
from .kernels.short import prefers_short_forward
from .kernels.split import SLOTS_PER_WORKER, SPLIT_COST, choose_parts
from .kernels.tiles import has_short_rows
from .kernels.unpage import unpaging_pays
from .problem import MOST_PACKED_ROWS, Problem

# Decoding keeps a tile whole up to the first number of keys. Up to the second a cluster may share it, which spares the
# launch of a merge but seldom fills the GPU.
_DECODE_KEY_LIMITS = (256, 4096)
_MANY_DECODE_WAVES = 8  # of tiles; memory seldom holds so many long ones
_SMALLEST_BOX = 8  # keys in a TMA copy: a period of the swizzle
_MOST_TRANSPOSING_ROWS = {128: 1024, 256: 768}  # that see a key, by the head dim of V


class Choice(NamedTuple):
    """A batch that mixes prefill and decode over a paged cache runs both."""

    decode: DecodeChoice | None
    forward: ForwardChoice | None
    short: bool = False  # the kernel for short sequences runs in place of either


def choose(problem: Problem, workers: int) -> Choice:
    if prefers_short_forward(problem):
        return Choice(None, None, short=True)
    if decodes_only(problem):  # by a bound on the lengths that may be wrong, so the kernel then takes any
        return Choice(_choose_decode(problem, MAX_LENGTH, workers), None)
    is_mixed = problem.sequences.ragged and problem.sequences.paged
    queries = _most_decode_queries(problem) if is_mixed else 0
    decode = _choose_decode(problem, queries, workers) if queries else None
    return Choice(decode, _choose_forward(problem, queries, workers))


def decodes_only(problem: Problem) -> bool:
    queries, bound = problem.inputs.queries, problem.sequences.longest_queries
    longest = queries if bound is None or problem.sequences.batch_invariant else min(bound, queries)
    return max(longest, 1) <= _most_decode_queries(problem)


def _most_decode_queries(problem: Problem) -> int:
    """The decode kernel reads Q, K and V only as they come."""
    inputs = problem.inputs
    if inputs.transposed_v or problem.weights.quantizes or inputs.queries * inputs.group > MOST_PACKED_ROWS:
        return 0
    return DECODE_ROWS // inputs.group


def _longest_row(problem: Problem) -> int:
    bound = problem.sequences.longest_keys
    return problem.visibility.most_keys_seen(problem.inputs.keys if bound is None else bound)


def decode_limits_passed(keys_seen: int) -> int:
    """All that the choice for a decoding call takes from its keys."""
    return bisect.bisect_left(_DECODE_KEY_LIMITS, keys_seen)


def _choose_decode(problem: Problem, most_queries: int, workers: int) -> DecodeChoice:
    inputs, features = problem.inputs, shared_features(problem.switches())
    invariant, most_parts = problem.sequences.batch_invariant, problem.sequences.most_parts
    kinds = inputs.dtype, inputs.k.dtype, inputs.head_dim, inputs.value_dim
    passed, tiles = decode_limits_passed(_longest_row(problem)), problem.sequences.count * inputs.kv_heads
    has_short_tiles = tiles > workers * (_MANY_DECODE_WAVES if passed else 1) and not invariant
    variant = choose_decode_variant(*kinds, features, invariant, has_short_tiles)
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
    return rows <= _MOST_TRANSPOSING_ROWS[round_up(inputs.value_dim, 32)]


def _suits_transposing(problem: Problem) -> bool:
    """The kernel transposes a block of FP8 V each time that it reads it, and a pass before it only once."""
    if problem.inputs.dtype != FP8 or round_up(problem.inputs.value_dim, 32) not in _MOST_TRANSPOSING_ROWS:
        return False
    return problem.weights.keeps_fp8 if problem.sequences.paged else _few_rows_see_a_key(problem)


def _choose_forward(problem: Problem, decode_queries: int, workers: int) -> ForwardChoice:
    inputs, sequences, packing, keys = problem.inputs, problem.sequences, problem.packing, _longest_row(problem)
    tiles = inputs.batch * inputs.heads // packing * count_tiles(inputs.queries * packing, 0)
    if sequences.listed:  # the tile planner decides, unless even the fewest tiles that there can be would fill the GPU
        may_pay = keys > 2 * SPLIT_COST and (sequences.paged or tiles < SLOTS_PER_WORKER * workers)
        parts = sequences.most_parts if may_pay and not sequences.batch_invariant else 1
    else:
        parts = choose_parts(tiles, inputs.queries, inputs.keys, problem.visibility.window, workers)
    split = parts > 1 or sequences.paged
    may_transpose = _suits_transposing(problem)
    transposes_v = may_transpose and not inputs.transposed_v
    gathered = sequences.paged and inputs.k.shape[1] % _SMALLEST_BOX > 0 and inputs.keys > inputs.k.shape[1]
    widened = sequences.paged and inputs.k.itemsize == 1 and not transposes_v
    unpages = (gathered or widened) and unpaging_pays(problem)
    storage = None if unpages else inputs.k.dtype
    packed = split or sequences.ragged or packing > 1
    features = Features(
        **problem.switches(), packed=packed, split=split, gathered=gathered and not unpages, transposes_v=transposes_v
    )
    # Transposing takes small blocks, and a V that is transposed already must give the same bits.
    small_blocks = may_transpose or (not split and has_short_rows(keys, features.causal))
    precision = (problem.weights.quantizes, problem.weights.fast_softmax)
    dims = inputs.head_dim, inputs.value_dim
    variant = choose_variant(inputs.dtype, *dims, features, *precision, small_blocks, storage)
    return ForwardChoice(variant, packing, parts, decode_queries, unpages)
