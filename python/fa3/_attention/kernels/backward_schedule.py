"""Divides a backward pass so that all workers end together. hopper/backward/schedule.cuh follows the result.

A stream is a KV head of a dense sequence, or of a whole ragged batch. The last streams may have their tiles divided
into parts, which costs float32 sums of dK and dV. How many streams and parts is found by playing the workers' claims.
"""

import functools
import heapq
import math
from typing import NamedTuple

from ..._base.sizes import ceil_div
from ..problem import Problem
from .backward_variant import BackwardTiling

_PARTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)  # the kernel has a bit for each
_L2_BYTES = 20 * 2**20  # of Q, dO and dQ's sums, that the tiles at work can share
_GOOD_ENOUGH = 1.01  # times an even share of the work
_MOST_PLAYED_WAVES = 40


class Stretch(NamedTuple):
    """Neighbouring streams that are treated alike."""

    streams: int
    parts: int  # of each tile
    section: int  # how many strands, which are one part of one stream each, have their tiles claimed together


class _Work(NamedTuple):
    visits: tuple[int, ...]  # of each tile of a stream
    streams: int
    workers: int
    tiling: BackwardTiling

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
        return self.in_visits(1 + self.tiling.pieces * (0.125 if parts == 1 else 0.2))

    def passes_cost(self, streams: int) -> float:
        """Of clearing and rounding the sums of these streams."""
        return self.in_visits(streams * len(self.visits) * self.tiling.pieces * 0.002)

    def section(self, parts: int) -> int:
        """Enough strands that a tile starts about one visit after the one whose dQ it follows."""
        return math.ceil(self.workers / (self.mean / parts + self.tile_cost(parts)))

    def last_section(self, parts: int) -> int:
        """It also has enough short tiles to end together with its long ones."""
        return max(self.section(parts), ceil_div(2 * self.workers, len(self.visits)) * self.is_uneven)

    def cost(self, stretch: Stretch) -> float:
        return stretch.streams * (sum(self.visits) + len(self.visits) * stretch.parts * self.tile_cost(stretch.parts))

    def play(self, ends: list[float], stretch: Stretch) -> list[float]:
        """Takes and returns a heap of the times at which the workers come free."""
        ends, (streams, parts, section), extra = list(ends), stretch, self.tile_cost(stretch.parts)
        costs, left = [max(visits / parts, 1) + extra for visits in self.visits], streams * parts
        while left:
            width = (left - 1) % section + 1
            for cost in costs:
                for _ in range(width):
                    heapq.heapreplace(ends, ends[0] + cost)
            left -= width
        return ends


def divide_work(problem: Problem, tiling: BackwardTiling, workers: int) -> tuple[Stretch, Stretch]:
    inputs, (left, right) = problem.inputs, problem.visibility.window
    visits = []
    for queries, keys in _likely_lengths(problem):
        for key in range(queries - keys, queries, tiling.tile_keys):  # as the query that it is aligned with
            begin, end = max(key - right, 0), min(key + tiling.tile_keys + left, queries)
            blocks = ceil_div(end, tiling.block_queries) - begin // tiling.block_queries
            visits.append(inputs.group * max(blocks, 1))
    return _divide(_Work(tuple(visits), inputs.batch * inputs.kv_heads, workers, tiling))


def _likely_lengths(problem: Problem) -> list[tuple[int, int]]:
    """Of a stream's sequences. For a ragged batch they are a coarse guess, which changes little from step to step."""
    inputs, sequences = problem.inputs, problem.sequences
    if not sequences.ragged or sequences.count == 1:
        return [(inputs.queries, inputs.keys)]

    def coarse(number: float) -> int:
        return round(2 ** (round(3 * math.log2(max(number, 1))) / 3))

    def usual_and_longest(tokens: int, bound: int | None) -> tuple[int, int]:
        longest = min(3 * tokens / sequences.count if bound is None else bound, tokens)
        return coarse((tokens - longest) / (sequences.count - 1)), coarse(longest)

    sides = (inputs.queries, sequences.longest_queries), (inputs.keys, sequences.longest_keys)
    usual, longest = zip(*(usual_and_longest(*side) for side in sides), strict=True)
    return [usual] * coarse(sequences.count - 1) + [longest]  # the worst order


@functools.lru_cache(maxsize=256)
def _divide(work: _Work) -> tuple[Stretch, Stretch]:
    # Uneven tiles drift apart by their mean length, and what lies between them has to stay in L2.
    fewest = min(math.ceil(work.mean * work.visit_bytes / _L2_BYTES), _PARTS[-1]) if work.is_uneven else 1
    tiles = len(work.visits)

    def body(tail: int) -> Stretch:
        return Stretch(work.streams - tail, fewest, work.section(fewest))

    plain_tail = min(ceil_div(work.last_section(fewest), fewest), work.streams)
    best = body(plain_tail), Stretch(plain_tail, fewest, work.last_section(fewest))
    if work.streams * tiles * fewest > _MOST_PLAYED_WAVES * work.workers:
        return best
    best_time = max(work.play(work.play([0.0] * work.workers, best[0]), best[1]))
    if best_time <= _GOOD_ENOUGH * sum(map(work.cost, best)) / work.workers:
        return best

    # What is left over after whole waves, and from a quarter of a wave to two.
    over = work.streams - work.streams * tiles // work.workers * work.workers // tiles
    tails = {over, *(math.ceil(waves * work.workers / tiles) for waves in (0.25, 0.5, 1, 2))}
    for streams in sorted({min(each, work.streams) for each in tails if each}):
        ends, passes = work.play([0.0] * work.workers, body(streams)), work.passes_cost(streams * (fewest == 1))
        for parts in (each for each in _PARTS if fewest < each <= max(work.visits)):
            tail = Stretch(streams, parts, work.last_section(parts))
            if max(max(ends), (sum(ends) + work.cost(tail)) / work.workers) + passes >= best_time:
                break
            if (time := max(work.play(ends, tail)) + passes) < best_time:
                best, best_time = (body(streams), tail), time
    return best
