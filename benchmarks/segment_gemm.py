"""Times fa3.segment_gemm against torch._grouped_mm and a loop of torch.mm."""

import argparse
import itertools
import random
import sys
from typing import NamedTuple

import torch

import fa3

from .check import relative_error
from .measure import has_hopper, reason_for
from .report import table, times
from .timing import Burst, Call, race

NAMES = ("fa3", "grouped_mm", "loop")
_TOLERANCE = 0.005


class Case(NamedTuple):
    segments: int
    rows: int
    d_in: int
    d_out: int
    row_major: bool = True

    def __str__(self) -> str:
        layout = "" if self.row_major else ", column-major"
        return f"{self.segments} segments, {self.rows} rows, {self.d_in} x {self.d_out}{layout}"

    def offsets(self) -> list[int]:
        return [0, *sorted(random.Random(0).sample(range(1, self.rows), self.segments - 1)), self.rows]


CASES = (
    *(Case(8, 16384, 4096, 4096, row_major) for row_major in (True, False)),
    Case(64, 256, 4096, 1536, False),
    *(Case(64, rows, *sizes) for rows in (256, 4096, 16384) for sizes in ((4096, 16), (16, 4096))),
)


def contenders(x: torch.Tensor, weights: torch.Tensor, offsets: list[int]) -> dict[str, Call]:
    indptr = torch.tensor(offsets, dtype=torch.int32, device="cuda")
    ends = indptr[1:].clone()

    def loop() -> torch.Tensor:
        out = x.new_empty(len(x), weights.shape[2])
        for matrix, (start, end) in zip(weights, itertools.pairwise(offsets), strict=True):
            torch.mm(x[start:end], matrix, out=out[start:end])
        return out

    calls = (lambda: fa3.segment_gemm(x, weights, indptr), lambda: torch._grouped_mm(x, weights, ends), loop)
    return dict(zip(NAMES, calls, strict=True))


def measure(case: Case) -> tuple[dict[str, float], list[str]]:
    """Each contender's milliseconds, and those whose result is wrong."""
    x = torch.randn(case.rows, case.d_in, device="cuda").bfloat16()
    weights = (torch.randn(case.segments, case.d_in, case.d_out, device="cuda") * case.d_in**-0.5).bfloat16()
    weights, offsets, bursts = weights if case.row_major else weights.mT.contiguous().mT, case.offsets(), {}
    for name, call in contenders(x, weights, offsets).items():
        try:
            bursts[name] = Burst(call)
        except RuntimeError as error:
            if name == "fa3":
                raise
            print(f"{name} is missing: {reason_for(error)}", file=sys.stderr)
    spans = zip(weights, itertools.pairwise(offsets), strict=True)
    exact = torch.cat([x[start:end].double() @ matrix.double() for matrix, (start, end) in spans])
    return race(bursts), [name for name in bursts if not relative_error(bursts[name].output, exact) < _TOLERANCE]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.segment_gemm", description=__doc__)
    parser.parse_args()
    if not has_hopper():
        parser.error("these measurements need a Hopper GPU")
    lines, correct = [], True
    for case in CASES:
        timed, wrong = measure(case)
        correct &= "fa3" not in wrong
        cells = (f"{1000 * timed[name]:.1f}{' WRONG' * (name in wrong)}" if name in timed else "-" for name in NAMES)
        gains = (times(timed[name] / timed["fa3"] if name in timed else None) for name in NAMES[1:])
        lines.append([str(case), *cells, *gains])
    print(f"BF16 on {torch.cuda.get_device_name()}: microseconds\n")
    print(table(["Segment GEMM", *NAMES, "fa3 / grouped_mm", "fa3 / loop"], lines))
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
