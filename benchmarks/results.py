"""Benchmark results and their JSON file."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from .shapes import DTYPES, Shape

FORMAT_VERSION = 1
PEERS = ("cudnn", "upstream")

# Dense tensor-core TFLOPs/s by bytes per element, and TB/s, from NVIDIA's data sheets.
PEAK_TFLOPS = {2: 989.0, 1: 1979.0}
PEAK_BANDWIDTH = {"NVIDIA H100 80GB HBM3": 3.35, "NVIDIA H200": 4.8}


@dataclass
class Measurement:
    milliseconds: float
    error: float | None  # relative to float64; None if the output was not finite
    correct: bool


@dataclass
class Row:
    dtype: str
    shape: Shape
    measurements: dict[str, Measurement] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # who did not run, and why

    def tflops(self, name: str) -> float:
        return self.shape.flops / self.measurements[name].milliseconds / 1e9

    def speedup(self, name: str) -> float | None:
        """Over the faster peer."""
        peers = [self.tflops(peer) for peer in PEERS if peer in self.measurements]
        return self.tflops(name) / max(peers) if peers and name in self.measurements else None

    def roofline_tflops(self, gpu: str) -> float | None:
        if gpu not in PEAK_BANDWIDTH:
            return None
        dtype = DTYPES[self.dtype]
        return min(PEAK_TFLOPS[dtype.itemsize], PEAK_BANDWIDTH[gpu] * self.shape.flops / self.shape.least_bytes(dtype))


@dataclass
class Results:
    gpu: str
    versions: dict[str, str]
    sustained: bool
    rows: list[Row] = field(default_factory=list)

    def by_dtype(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.dtype, []).append(row)
        return groups

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text())
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}; this fa3 reads version {FORMAT_VERSION}")
        rows = [
            Row(
                row["dtype"],
                Shape(**row["shape"]),
                {name: Measurement(**fields) for name, fields in row["measurements"].items()},
                row["missing"],
            )
            for row in stored["rows"]
        ]
        return cls(stored["gpu"], stored["versions"], stored["sustained"], rows)


def names_in(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.measurements))


def summarize(rows: list[Row], name: str) -> tuple[float, float, Shape] | None:
    """The geometric mean and the worst of a contender's speed-ups, and the worst one's shape."""
    speedups = [(speedup, row.shape) for row in rows if (speedup := row.speedup(name)) is not None]
    if not speedups:
        return None
    return statistics.geometric_mean(speedup for speedup, _ in speedups), *min(speedups, key=lambda pair: pair[0])
