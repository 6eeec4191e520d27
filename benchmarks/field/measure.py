"""Times and checks the contenders on one case."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..measure import reason_for
from ..serving_cases import ROTATED_BYTES
from ..shapes import FP8
from ..timing import BURSTS, Burst, Pace, race
from .cases import Case
from .contenders import CONTENDERS, Attend, step
from .data import Data, Exact


class Timing(NamedTuple):
    wrong: bool  # first, so that the least of several timings is the fastest right one
    microseconds: float


def tolerance(case: Case, contender: str) -> float:
    if case.storage == FP8 and contender != "fa3":
        return 0.15  # a peer may round the queries and the weights to FP8
    return 0.03 if case.dtype == FP8 else 0.01 if case.train else 0.005


def is_wrong(data: Data, exact: Exact, results: Sequence[torch.Tensor], contender: str) -> bool:
    case, error = data.case, exact.error(results)
    if not case.dropout:
        return error >= tolerance(case, contender)
    # Each contender has a mask of its own. On noise, that moves every result by a known share. And dO . O equals dV . V
    # in each head only if both passes had the same mask.
    out, dv = (results[index].flatten(0, -3).double() for index in (0, 3))
    by_rows, by_values = (out * data.dout).unflatten(1, (case.kv_heads, -1)), dv * data.v
    mismatch = (by_rows.sum((0, 2, 3)) - by_values.sum((0, 2))).norm() / by_rows.norm()
    share = math.sqrt(case.dropout / (1 - case.dropout))
    return not (0.8 < error / share < 1.3 and mismatch < 0.02)


def _capture(forms: Sequence[Attend], copies: Sequence[Data]) -> tuple[Burst, list[torch.Tensor]]:
    """A burst that takes the copies in turn, and the results that its replays write."""
    turns, results = itertools.cycle(zip(forms, copies, strict=True)), list[torch.Tensor]()

    def call() -> torch.Tensor:
        results[:] = step(*next(turns))
        return results[0]

    burst = Burst(call, len(copies))
    for result in results:
        result.fill_(math.nan)
    return burst, results


def _report_refusal(contender: str, error: Exception) -> None:
    if contender == "fa3":
        raise error
    print(f"  a form of {contender} is missing: {reason_for(error)}", file=sys.stderr)


def _entrants(contenders: Sequence[str], copies: list[Data]) -> dict[str, tuple[Burst, list[torch.Tensor]]]:
    """Named by the contender and the number of its form."""
    entrants = {}
    for name in contenders:
        try:
            forms = list(zip(*map(CONTENDERS[name], copies), strict=True))
        except Exception as error:  # each peer has its own ways to be absent, or to refuse a shape
            _report_refusal(name, error)
            continue
        for number, form in enumerate(forms):
            try:
                entrants[f"{name} {number}"] = _capture(form, copies)
            except Exception as error:
                _report_refusal(name, error)
    return entrants


def measure(case: Case, peers: Sequence[str], device: str = "cuda", pace: Pace = BURSTS) -> dict[str, Timing]:
    # A server finds none of its cache in L2, so that is read from several equal copies in turn.
    copies = [Data(case, device) for _ in range(math.ceil(ROTATED_BYTES / case.kv_bytes) if case.page_size else 1)]
    torch.use_deterministic_algorithms(case.deterministic)  # SDPA has no switch of its own
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # it would be timed
    try:
        entrants = _entrants(["fa3", *peers], copies)
    finally:
        torch.use_deterministic_algorithms(False)
    timed, exact = race({name: burst for name, (burst, _) in entrants.items()}, pace), Exact(copies[0])
    found: dict[str, Timing] = {}
    for entrant, (_, results) in entrants.items():
        name = entrant.split()[0]
        timing = Timing(is_wrong(copies[0], exact, results, name), 1000 * timed[entrant])
        found[name] = min(timing, found.get(name, timing))
    return found
