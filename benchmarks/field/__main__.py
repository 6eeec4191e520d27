"""Times the attention of real models beside every peer that is installed, and checks each result."""

import argparse
import statistics
import sys
from collections.abc import Mapping, Sequence

import torch

from ..measure import has_hopper, show_progress
from ..report import table, times
from .cases import GROUPS, Case
from .contenders import CONTENDERS, PEERS
from .measure import Timing, measure
from .random_cases import RANDOM_GROUPS


def speedup(found: Mapping[str, Timing]) -> float | None:
    """Over the fastest peer whose result was right."""
    peers = [timing.microseconds for name, timing in found.items() if name != "fa3" and not timing.wrong]
    return min(peers) / found["fa3"].microseconds if peers and not found["fa3"].wrong else None


def render(group: str, results: Mapping[Case, Mapping[str, Timing]]) -> str:
    def cell(timing: Timing | None) -> str:
        return "-" if timing is None else f"{timing.microseconds:.1f}{' WRONG' * timing.wrong}"

    names = [name for name in CONTENDERS if any(name in found for found in results.values())]
    lines = [
        [case.title, case.shape, *(cell(found.get(name)) for name in names), times(speedup(found))]
        for case, found in results.items()
    ]
    text = table([group.capitalize(), "batch x length, heads, dim", *names, "fa3 / peer"], lines)
    if ratios := [ratio for found in results.values() if (ratio := speedup(found))]:
        mean, worst = times(statistics.geometric_mean(ratios)), times(min(ratios))
        text += f"\n\nGeometric mean {mean}, worst {worst}, over {len(ratios)} of {len(results)} rows"
    return text


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.field", description=__doc__)
    parser.add_argument("--group", nargs="+", choices=[*GROUPS, *RANDOM_GROUPS], default=list(GROUPS))
    parser.add_argument("--match", default="", help="only the rows with this text in their title")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--seed", type=int, default=0, help="of the 30 shapes in each random group")
    options = parser.parse_args(arguments)
    groups = GROUPS | {name: draw(30, options.seed) for name, draw in RANDOM_GROUPS.items()}
    chosen = {
        group: cases
        for group in options.group
        if (cases := [case for case in groups[group] if options.match.lower() in case.title.lower()])
    }
    if not chosen:
        parser.error(f"--match {options.match!r} is in no title of those groups")
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    print(f"{torch.cuda.get_device_name()}: microseconds a call; in training, forward and backward together")
    wrong = False
    for group, cases in chosen.items():
        results = {}
        for count, case in enumerate(cases, 1):
            show_progress(count, len(cases), f"{group}: {case.title}")
            results[case] = measure(case, options.peers)
            wrong |= results[case]["fa3"].wrong
            torch.cuda.empty_cache()
        print(f"\n{render(group, results)}", flush=True)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
