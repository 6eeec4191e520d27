"""Prints results as Markdown tables."""

import math
from collections.abc import Sequence

from .results import Results, Row, names_in, summarize


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    widths = [max(len(line[column]) for line in (header, *lines)) for column in range(len(header))]

    def join(cells: Sequence[str]) -> str:
        padded = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return f"| {' | '.join((cells[0].ljust(widths[0]), *padded))} |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(join(cells) for cells in (header, rule, *lines))


def times(ratio: float | None) -> str:
    """Rounded down, so that a miss never reads as a hit."""
    return "-" if ratio is None else f"{math.floor(ratio * 1000) / 1000:.3f}x"


def _cell(row: Row, name: str) -> str:
    if name not in row.measurements:
        return "-"
    measurement = row.measurements[name]
    return f"{row.tflops(name):.0f} ({measurement.milliseconds:.3f}){'' if measurement.correct else ' WRONG'}"


def _roofline_share(row: Row, gpu: str) -> str:
    roofline = row.roofline_tflops(gpu)
    return f"{row.tflops('fa3') / roofline:.0%}" if roofline and "fa3" in row.measurements else "-"


def _notes(rows: list[Row]) -> list[str]:
    notes = []
    for name in names_in(rows):
        errors = [row.measurements[name].error for row in rows if name in row.measurements]
        note = f"- {name}: largest error {max(math.inf if error is None else error for error in errors):.4f}"
        if name.startswith("fa3") and (summary := summarize(rows, name)):
            mean, worst, shape = summary
            note += f"; {times(mean)} the faster peer in geometric mean, {times(worst)} at worst ({shape})"
        notes.append(note)
    absences = dict.fromkeys(absence for row in rows for absence in row.missing.items())
    return notes + [f"- {name} is missing: {reason}" for name, reason in absences]


def render(results: Results) -> str:
    pace = "sustained" if results.sustained else "in bursts"
    sections = []
    for dtype, rows in results.by_dtype().items():
        names = names_in(rows)
        lines = [
            [
                str(row.shape),
                *(_cell(row, name) for name in names),
                times(row.speedup("fa3")),
                _roofline_share(row, results.gpu),
            ]
            for row in rows
        ]
        sections += [
            f"{dtype.upper()} on {results.gpu}, {pace}: TFLOPs/s (ms)",
            table(["batch x length", *names, "fa3 / peer", "roofline"], lines),
            "\n".join(_notes(rows)),
        ]
    return "\n\n".join(sections)
