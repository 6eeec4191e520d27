"""Divides a backward pass so that all workers end together. hopper/backward/schedule.cuh follows the result.

A stream is a KV head of a dense sequence, or of a whole ragged batch. The last streams may have their tiles divided
into parts, which costs float32 sums of dK and dV. How many streams and parts is found by playing the workers' claims.
"""

import functools
import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..._base.sizes import ceil_div
from ..problem import Problem
from .backward_variant import BackwardTiling

_PARTS = (*range(2, 13), 14, 16, 20, 24, 32)
_L2_BYTES = 20 * 2**20  # of Q, dO and dQ's sums, that the tiles at work can share
_MISS_COST = 0.15  # of a visit, for each further L2 that they would need
_GOOD_ENOUGH = 1.01  # times an even share of the work
_NOTABLE = 1.003  # a smaller gain is not worth more parts
_SLIP = 0.05  # of its length, by which the longest of the last items ends later than it was played
_MOST_PLAYED_WAVES, _MOST_EVEN_STRANDS = 40, 12
_FEWEST_MIRRORED_WAVES = 4  # a mirrored stream's longest tiles come last, and need others to run beside them


class Stretch(NamedTuple):
    """Neighbouring streams that are treated alike."""

    streams: int
    parts: int  # of each tile
    section: int  # how many strands, which are one part of one stream each, have their tiles claimed together


class _Work(NamedTuple):
    """Times count visits. The costs were fitted to 19 shapes on an H200, and what concerns L2 to 18 on an H100."""

    visits: tuple[int, ...]  # of each tile of a stream
    streams: int
    group: int
    workers: int
    tiling: BackwardTiling
    deterministic: bool
    mirrored: bool

    @property
    def mean(self) -> float:
        return sum(self.visits) / len(self.visits)

    @property
    def is_uneven(self) -> bool:
        return max(self.visits) > 1.2 * self.mean

    @property
    def visit_bytes(self) -> int:
        tiling = self.tiling
        return tiling.block_queries * (2 * tiling.head_dim + 2 * tiling.value_dim + 4 * tiling.dq_channels)

    def in_visits(self, microseconds: float) -> float:
        return microseconds / (0.9 + 1.1 * self.visit_bytes / 65536)

    def tile_cost(self, parts: int) -> float:
        """Of a tile or a part, besides its visits."""
        return self.in_visits(1 + self.tiling.pieces * (0.05 if parts == 1 else 0.09))

    def passes_cost(self, streams: int, parts: int) -> float:
        """Of clearing and rounding the sums of these streams. In a fixed order each part has sums of its own."""
        passes = parts if self.deterministic else 2
        return self.in_visits(0.0012 * passes * streams * len(self.visits) * self.tiling.pieces)

    def section(self, parts: int) -> int:
        """Enough strands that a tile starts as far behind the one whose dQ it follows as it has to stay."""
        visits_behind = 1 if not self.deterministic else 1.5 if not self.tiling.wide else 2 if self.is_uneven else 1.25
        strands = max(round(visits_behind * self.workers / (self.mean / parts + self.tile_cost(parts))), 1)
        if not self.deterministic or self.is_uneven or self.tiling.wide:
            return strands
        # Even tiles start together all the same. More strands make their queues shorter, but share less through L2.
        share = self.streams * sum(self.visits) / self.workers
        return max(strands, min(math.ceil(self.workers / (0.02 * share)), _MOST_EVEN_STRANDS))

    def body_section(self, parts: int) -> int:
        """A mirrored tile starts behind the one whose dQ it follows by itself."""
        return max(round(self.section(parts) / (4 if self.mirrored else 1)), 1)

    def last_section(self, parts: int) -> int:
        """It also has enough short tiles to end together with its long ones."""
        return max(self.section(parts), ceil_div(2 * self.workers, len(self.visits)) * self.is_uneven)

    def overflow(self, parts: int, strands: int) -> float:
        """Uneven tiles drift apart by their mean length. This is what then lies between them, in units of L2."""
        return self.is_uneven * strands * self.mean / parts * self.visit_bytes / _L2_BYTES

    def cost(self, stretch: Stretch) -> float:
        return stretch.streams * (sum(self.visits) + len(self.visits) * stretch.parts * self.tile_cost(stretch.parts))

    def end(self, ends: list[float], tail: Stretch) -> float:
        return max(self.play(ends, tail)) + _SLIP * max(self.visits) / tail.parts

    def play(self, ends: list[float], stretch: Stretch) -> list[float]:
        """Takes and returns a heap of the times at which the workers come free. It is empty before they start."""
        ends, (streams, parts, section), extra = list(ends), stretch, self.tile_cost(stretch.parts)
        if streams and not ends:  # in a fixed order, each of the first tiles starts a visit after the one before
            ends = [self.deterministic * (worker // min(section, streams * parts)) for worker in range(self.workers)]
        left = streams * parts
        # The tiles of a single head catch up with each other at any length, as the first of them misses L2 most.
        overflow = self.overflow(parts, min(section, left)) / max(self.overflow(self.group, 1), 1)
        slowdown = 1 + _MISS_COST * max(overflow - 1, 0)
        costs = [slowdown * max(visits / parts, 1) + extra for visits in self.visits]
        while left:
            width = (left - 1) % section + 1
            for cost in costs:
                for _ in range(width):
                    heapq.heapreplace(ends, ends[0] + cost)
            left -= width
        return ends


def divide_work(problem: Problem, tiling: BackwardTiling, workers: int) -> tuple[Stretch, Stretch]:
    inputs, (left, right) = problem.inputs, problem.visibility.window

    def visits_of(queries: int, keys: int) -> Iterator[int]:
        for key in range(queries - keys, queries, tiling.tile_keys):  # as the query that it is aligned with
            begin, end = max(key - right, 0), min(key + tiling.tile_keys + left, queries)
            yield inputs.group * max(ceil_div(end, tiling.block_queries) - begin // tiling.block_queries, 1)

    visits = sum((tuple(visits_of(*lengths)) * count for count, *lengths in _likely_lengths(problem)), ())
    streams, order = inputs.batch * inputs.kv_heads, (problem.deterministic, mirrors(problem, tiling, workers))
    return _divide(_Work(visits, streams, inputs.group, workers, tiling, *order))


def mirrors(problem: Problem, tiling: BackwardTiling, workers: int) -> bool:
    """Whether all streams but the last few run the other way round. With groups that would overflow L2."""
    inputs, visibility = problem.inputs, problem.visibility
    is_triangle = visibility.causal and not visibility.masked and not problem.sequences.ragged
    tiles = inputs.batch * inputs.kv_heads * ceil_div(inputs.keys, tiling.tile_keys)
    is_large = tiles >= _FEWEST_MIRRORED_WAVES * workers and 2 * inputs.queries > inputs.keys
    return problem.deterministic and is_triangle and inputs.group == 1 and is_large


def _likely_lengths(problem: Problem) -> list[tuple[int, ...]]:
    """How many of a stream's sequences have how many queries and keys.

    For a ragged batch that is a coarse guess, so that it changes little from step to step.
    """
    inputs, sequences = problem.inputs, problem.sequences
    if not sequences.ragged or sequences.count == 1:
        return [(1, inputs.queries, inputs.keys)]

    def coarse(number: float) -> int:
        return round(2 ** (round(3 * math.log2(max(number, 1))) / 3))

    def usual_and_longest(tokens: int, bound: int | None) -> tuple[int, int]:
        longest = min(3 * tokens / sequences.count if bound is None else bound, tokens)
        return coarse((tokens - longest) / (sequences.count - 1)), coarse(longest)

    sides = (inputs.queries, sequences.longest_queries), (inputs.keys, sequences.longest_keys)
    usual, longest = zip(*(usual_and_longest(*side) for side in sides), strict=True)
    return [(coarse(sequences.count - 1), *usual), (1, *longest)]  # the worst order


@functools.lru_cache(maxsize=256)
def _divide(work: _Work) -> tuple[Stretch, Stretch]:
    # Long streams are all divided, to fit L2. Without groups, or in a fixed order, that would take too much memory.
    fewest = 1 if work.deterministic else min(max(math.ceil(work.overflow(1, 1)), 1), work.group, _PARTS[-1])
    tiles = len(work.visits)

    def body(tail: int) -> Stretch:
        return Stretch(work.streams - tail, fewest, work.body_section(fewest))

    plain_tail = min(ceil_div(work.last_section(fewest), fewest), work.streams)
    best = body(plain_tail), Stretch(plain_tail, fewest, work.last_section(fewest))
    if work.streams * tiles * fewest > _MOST_PLAYED_WAVES * work.workers:
        return best
    best_time = work.end(work.play([], best[0]), best[1])
    if best_time <= _GOOD_ENOUGH * sum(map(work.cost, best)) / work.workers:
        return best

    # What is left over after whole waves, and from a quarter of a wave to two.
    over = work.streams - work.streams * tiles // work.workers * work.workers // tiles
    tails = {over, *(math.ceil(waves * work.workers / tiles) for waves in (0.25, 0.5, 1, 2))}
    for streams in sorted({min(each, work.streams) for each in tails if each}):
        ends = work.play([], body(streams))
        for parts in (each for each in _PARTS if fewest < each <= max(work.visits)):
            tail = Stretch(streams, parts, work.last_section(parts))
            passes = work.passes_cost(streams, parts) if fewest == 1 else 0  # or all streams have sums anyway
            if max(*ends, 0, (sum(ends) + work.cost(tail)) / work.workers) + passes >= best_time / _NOTABLE:
                break
            if (time := work.end(ends, tail) + passes) < best_time / _NOTABLE:
                best, best_time = (body(streams), tail), time
    return best
