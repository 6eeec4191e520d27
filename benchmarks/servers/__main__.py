"""Times a trace of a server's steps through vLLM's back-end classes: fa3's, and those of its own FlashAttention-3."""

import argparse
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fa3._attention.run import FORWARD

from ..check import relative_error
from ..measure import has_hopper
from ..report import table, times
from .absent import import_vllm

Batch = tuple[list[int], list[int]]  # each request's queries, and its keys
_TOLERANCE = 0.01
_COPIES = 3  # of each cache, which the layers take in turn so that L2 holds none


def trace(steps: int, seed: int, has_earlier_chunks: bool) -> Iterator[Batch]:
    """Every second step has only decoding requests, and the others also one chunk of a prompt."""
    draw = random.Random(seed)
    for index in range(steps):
        keys = [round(2 ** draw.uniform(8, 13)) for _ in range(round(2 ** draw.uniform(2, 7.5)))]
        chunk = round(2 ** draw.uniform(7, 13))
        earlier = draw.choice((0, 0, 8192)) * has_earlier_chunks
        yield ([1] * len(keys) + [chunk], [*keys, earlier + chunk]) if index % 2 else ([1] * len(keys), keys)


def _contender(layers: list[Any], depth: int, steps: list[list[Any]]) -> Callable[[], list[torch.Tensor]]:
    """A step of a model that cycles through `layers`. As in vLLM, one that only decodes is a CUDA graph."""
    builders, common = [layer.new_builder() for layer in layers], [copies[0].common_metadata() for copies in steps]

    def build() -> list[Any]:
        return [builder.build(0, each) for builder, each in zip(builders, common, strict=True)]

    def attend(metadata: list[Any]) -> list[torch.Tensor]:
        last = {}
        for index in range(depth):
            kind = index % len(layers)
            last[kind] = layers[kind].attend(steps[kind][index % _COPIES], metadata[kind])
        return [result for results in last.values() for result in results]

    if max(steps[0][0].queries) > 1:
        return lambda: attend(build())
    attend(metadata := build())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = attend(metadata)

    def replay() -> list[torch.Tensor]:
        build()
        graph.replay()
        return results

    return replay


def _forget_steps() -> None:
    """A server's steps seldom repeat. But once it has run for a while, it has met batches of about each size."""
    by_size = FORWARD.refills.by_size.copy()
    FORWARD.forget_plans()
    FORWARD.refills.by_size.update(by_size)


def _race(contenders: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Milliseconds on the host's clock."""
    samples = {name: list[float]() for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            _forget_steps()
            torch.cuda.synchronize()
            start = time.perf_counter()
            contenders[name]()
            torch.cuda.synchronize()
            samples[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in samples.items()}


def measure(shapes: list[Any], depth: int, options: argparse.Namespace) -> tuple[dict[str, list[float]], bool]:
    """Each contender's time for each step, and whether their results agree."""
    from .layers import Layer, Step, own_backends

    layers = {
        "fa3": [Layer(shape, "cuda") for shape in shapes],
        "vllm": [Layer(shape, "cuda", **own_backends(shape)) for shape in shapes],
    }
    timed, agree = {name: list[float]() for name in layers}, True
    for batch in trace(options.steps, options.seed, not shapes[0].is_latent):
        steps = [[Step(shape, *batch, "cuda") for _ in range(_COPIES)] for shape in shapes]
        contenders = {name: _contender(own, depth, steps) for name, own in layers.items()}
        results = [[each.double() for each in run()] for run in contenders.values()]
        agree &= all(relative_error(ours, theirs) < _TOLERANCE for ours, theirs in zip(*results, strict=True))
        for name, milliseconds in _race(contenders, options.rounds).items():
            timed[name].append(milliseconds)
    return timed, agree


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.servers", description=__doc__)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < 2 or options.rounds < 1:
        parser.error("--steps must be at least 2, and --rounds at least 1")
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    os.environ["FA3_SERVE"] = "1"
    import_vllm()
    from .layers import MODELS

    lines, ratios, correct = [], [], True
    for title, (shapes, depth) in MODELS.items():
        timed, agree = measure(shapes, depth, options)
        ours, theirs = timed["fa3"], timed["vllm"]
        by_kind = (times(sum(theirs[first::2]) / sum(ours[first::2])) for first in (0, 1))
        ratios.append(sum(theirs) / sum(ours))
        lines.append(
            [title + " WRONG" * (not agree), f"{sum(ours):.1f}", f"{sum(theirs):.1f}", *by_kind, times(ratios[-1])]
        )
        correct &= agree
    print(f"{torch.cuda.get_device_name()}: milliseconds of attention in {options.steps} steps\n")
    print(table(["Model", "fa3", "vLLM's", "Gain in decode", "In mixed steps", "In all"], lines))
    print(f"\nGeometric mean {times(statistics.geometric_mean(ratios))}")
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
