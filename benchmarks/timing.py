"""Times calls against each other as CUDA-graph replays."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

Call = Callable[[], torch.Tensor]

_BURST_MS = 4.0
_MOST_CALLS = 200
# Cycles for which the GPU waits while the host queues the work, so that the host's time is not measured. An eager
# training step can take the host a millisecond.
_REPLAY_HEAD_START, _EAGER_HEAD_START = 1_000_000, 20_000_000


class Pace(NamedTuple):
    """How a contender's turn goes: a rest, then replays that are not timed, then replays that are."""

    rest_seconds: float
    settle_seconds: float
    timed_seconds: float
    rounds: int


BURSTS = Pace(rest_seconds=0.02, settle_seconds=0.0, timed_seconds=0.0, rounds=9)
SUSTAINED = Pace(rest_seconds=0.0, settle_seconds=0.5, timed_seconds=0.4, rounds=3)


def _elapsed_ms(work: Callable[[], object], repeats: int = 1, head_start: int = _REPLAY_HEAD_START) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(head_start)
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / repeats


class Burst:
    """A graph of as many calls as take about 4 ms. `output` is the last call's."""

    def __init__(self, call: Call, fewest_calls: int = 1, stream: torch.cuda.Stream | None = None) -> None:
        self._call, self._graph, stream = call, torch.cuda.CUDAGraph(), stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()  # libraries set up each stream on first use, which a capture must not see
            filling = round(_BURST_MS / _elapsed_ms(call, 2, _EAGER_HEAD_START))
            self.calls = min(max(filling, fewest_calls), _MOST_CALLS)
            stream.synchronize()
            self._graph.capture_begin()
            try:
                for _ in range(self.calls - 1):
                    call()
                self.output = call()
            finally:
                self._graph.capture_end()
        self.output.view(torch.uint8).fill_(0xFF)  # NaN in every dtype, so that the check sees what a replay wrote
        self._seconds = _elapsed_ms(self._graph.replay) / 1000

    def take_turn(self, pace: Pace) -> float:
        """Milliseconds a call."""
        time.sleep(pace.rest_seconds)
        for _ in range(round(pace.settle_seconds / self._seconds)):
            self._graph.replay()
        return _elapsed_ms(self._graph.replay, max(round(pace.timed_seconds / self._seconds), 1)) / self.calls


def race(bursts: Mapping[str, Burst], pace: Pace = BURSTS) -> dict[str, float]:
    """Each contender's median milliseconds a call. The order rotates, so that none always follows the same one."""
    names = list(bursts)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(pace.rounds):
        shift = turn % max(len(names), 1)
        for name in names[shift:] + names[:shift]:
            samples[name].append(bursts[name].take_turn(pace))
    return {name: statistics.median(times) for name, times in samples.items()}
