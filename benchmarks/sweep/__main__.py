"""Times fa3 alone as one size changes in small steps, and lists where its share of the roofline jumps."""

import argparse
import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from ..field.cases import Case
from ..field.measure import measure
from ..measure import has_hopper
from ..report import table
from ..results import PEAK_BANDWIDTH, PEAK_TFLOPS
from ..timing import Burst, Pace, race
from .axes import PANELS, SHORT

_PACE = Pace(rest_seconds=0.01, settle_seconds=0.0, timed_seconds=0.0, rounds=5)
_NOTABLE_STEP = 1.25
Shares = Mapping[str, Mapping[str, Mapping[int, float]]]  # of the roofline, by panel, curve and size


def least_bytes(case: Case) -> int:
    return case.kv_bytes + sum(case.queries) * case.heads * (case.dim * case.dtype.itemsize + 2 * case.value_dim)


def visible_flops(case: Case) -> int:
    """Of an even batch."""
    queries, keys = case.queries[0], case.keys[0]
    seen = (min(own + 1, case.window or keys) if case.causal else keys for own in range(keys - queries, keys))
    return 2 * len(case.keys) * case.heads * sum(seen) * (case.dim + case.value_dim)


def _microseconds(case: Case) -> float:
    timing = measure(case, (), pace=_PACE)["fa3"]
    torch.cuda.empty_cache()
    if timing.wrong:
        raise SystemExit(f"fa3 is wrong at {case.shape}")
    return timing.microseconds


def _share_of_roofline(case: Case, gpu: str) -> float:
    least = max(visible_flops(case) / PEAK_TFLOPS[2], least_bytes(case) / PEAK_BANDWIDTH[gpu]) / 1e6
    return least / _microseconds(case)


def steps(shares: Shares) -> list[list[str]]:
    return [
        [f"{panel}: {name}", f"{before} to {after}", f"{curve[before]:.0%} to {curve[after]:.0%}"]
        for panel, curves in shares.items()
        for name, curve in curves.items()
        for before, after in itertools.pairwise(curve)
        if abs(math.log(curve[after] / curve[before])) > math.log(_NOTABLE_STEP)
    ]


def draw(shares: Shares, gpu: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 7), layout="constrained")
    for axes, (panel, curves) in zip(figure.subplots(2, 3, sharey=True).flat, shares.items(), strict=False):
        for name, curve in curves.items():
            axes.plot(list(curve), [100 * share for share in curve.values()], marker=".", label=name)
        if panel not in ("group", "head dim"):
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set(xlabel=panel, ylim=(0, 100))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", frameon=False)
    figure.supylabel("% of the roofline")
    figure.suptitle(f"fa3's forward pass on {gpu}")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _copy_rate() -> float:
    """Bytes read and written in a microsecond, by the faster of two ways to copy."""
    source, target = torch.zeros(2, 2**26, device="cuda")
    copies = {"copy": lambda: target.copy_(source), "negate": lambda: torch.neg(source, out=target)}
    return 2 * source.nbytes / min(race({name: Burst(call) for name, call in copies.items()}).values()) / 1000


def _short_table() -> str:
    rate, lengths = _copy_rate(), map(str, next(iter(SHORT.values())))
    lines = [
        [str(dim), *(f"{math.floor(100 * least_bytes(case) / _microseconds(case) / rate)}%" for case in curve.values())]
        for dim, curve in SHORT.items()
    ]
    return f"Short sequences by length, as a share of a copy's {rate / 1e6:.2f} TB/s\n\n" + table(
        ["Head dim", *lengths], lines
    )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--chart", type=Path, default=Path("results/sweep.png"))
    options = parser.parse_args(arguments)
    if not has_hopper() or (gpu := torch.cuda.get_device_name()) not in PEAK_BANDWIDTH:
        parser.error(f"these measurements need one of these GPUs: {', '.join(PEAK_BANDWIDTH)}")
    print(f"{gpu}\n\n{_short_table()}\n", flush=True)
    shares = {
        panel: {
            name: {size: _share_of_roofline(case, gpu) for size, case in curve.items()}
            for name, curve in curves.items()
        }
        for panel, curves in PANELS.items()
    }
    print(table(["Step of more than 25%", "Sizes", "Of the roofline"], steps(shares)))
    draw(shares, gpu, options.chart.expanduser())
    return 0


if __name__ == "__main__":
    sys.exit(main())
