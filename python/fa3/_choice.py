"""Chooses the kernels of a call, and how they divide its work."""

from typing import NamedTuple

from ._checks import MAX_LENGTH
from ._kernels.call import Division
from ._kernels.decode import DECODE_ROWS, DecodeVariant, choose_decode_variant
from ._kernels.forward_variant import Features, ForwardVariant, choose_variant
from ._kernels.parts import ANY_PARTS, SLOTS_PER_WORKER, SPLIT_COST, choose_parts
from ._kernels.rows import MOST_PACKED_ROWS, count_tiles
from ._kernels.tiles import has_short_rows
from ._options import Options
from ._score_mod.cpp import write_hook
from ._validate import Problem

_FEWEST_SPLIT_DECODE_KEYS = 256
_SMALLEST_BOX = 8  # keys in a TMA copy: a period of the swizzle


class Modes(NamedTuple):
    fp8: bool = False
    fast_softmax: bool = False
    transposed_v: bool = False


class Choice(NamedTuple):
    """A mixed batch over a paged cache runs both."""

    decode: tuple[DecodeVariant, Division] | None
    forward: tuple[ForwardVariant, Division] | None


def features_of(options: Options) -> Features:
    return Features(
        causal=options.causal,
        windowed=options.window is not None,
        ragged=options.ragged is not None,
        paged=options.paged is not None,
        softcap=options.softcap > 0,
        sinks=options.sinks is not None,
        masked=options.mask is not None,
        score_mod=write_hook(options.score_mod.steps) if options.score_mod else None,
    )


def choose(problem: Problem, options: Options, modes: Modes, workers: int) -> Choice:
    ragged, paged, group = options.ragged, options.paged, problem.heads // problem.kv_heads
    features = features_of(options)
    division = Division(group, ragged.sequences if ragged else 0, problem.keys if paged else 0)
    longest_queries = min(ragged.longest_queries, problem.queries) if ragged else problem.queries
    reads_inputs = not modes.transposed_v and not (modes.fp8 and problem.dtype.itemsize > 1)
    decode_queries = DECODE_ROWS // group if reads_inputs and problem.queries * group <= MOST_PACKED_ROWS else 0

    # A bound on the lengths may be wrong, so a decode kernel that runs alone takes any.
    if max(longest_queries, 1) <= decode_queries:
        return Choice(_decode(problem, options, features, division._replace(decode_queries=MAX_LENGTH)), None)
    decode = None
    if ragged and paged and decode_queries:
        division = division._replace(decode_queries=decode_queries)
        decode = _decode(problem, options, features, division)
    return Choice(decode, _forward(problem, options, modes, features, division, workers))


def _longest_row(problem: Problem, options: Options) -> int:
    keys = options.ragged.longest_keys if options.ragged else problem.keys
    return min(keys, sum(options.window)) if options.window else keys


def _most_parts(options: Options, pays: bool) -> int:
    return (options.paged.most_parts if options.paged else ANY_PARTS) if pays else 1


def _decode(
    problem: Problem, options: Options, features: Features, division: Division
) -> tuple[DecodeVariant, Division]:
    variant = choose_decode_variant(problem.dtype, problem.storage, problem.head_dim, problem.value_dim, features)
    parts = _most_parts(options, _longest_row(problem, options) > _FEWEST_SPLIT_DECODE_KEYS)
    return variant, division._replace(most_parts=parts)


def _forward(
    problem: Problem, options: Options, modes: Modes, features: Features, division: Division, workers: int
) -> tuple[ForwardVariant, Division]:
    packing, keys = options.packing(problem.queries, division.packing), _longest_row(problem, options)
    tiles = problem.batch * problem.heads // packing * count_tiles(problem.queries * packing, 0)
    if features.listed:  # the planner decides, unless even the fewest tiles that there can be would fill the GPU
        parts = _most_parts(options, keys > 2 * SPLIT_COST and (features.paged or tiles < SLOTS_PER_WORKER * workers))
    else:
        parts = choose_parts(tiles, problem.queries, problem.keys, options.bounds, workers)
    split = parts > 1 or features.paged
    gathered = options.paged is not None and (
        options.paged.page_size % _SMALLEST_BOX > 0 or problem.storage.itemsize == 1
    )
    features = features._replace(split=split, packed=split or features.ragged or packing > 1, gathered=gathered)
    short_rows = not split and has_short_rows(keys, options.causal)
    variant = choose_variant(
        problem.dtype, problem.head_dim, problem.value_dim, features, *modes[:2], short_rows, problem.storage
    )
    return variant, division._replace(packing=packing, most_parts=parts)
