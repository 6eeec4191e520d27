"""Draws results as bar charts: a row for each dtype, and a panel for each head dim and mask."""

from pathlib import Path
from typing import Any

from .results import Results, Row, names_in

_COLOURS = {
    "fa3": "#0b5cad",
    "fa3+transpose": "#7fb2e5",
    "fa3-fast": "#06325e",
    "fa3-int8": "#8fd3c9",
    "fa3-fp8": "#2a9d8f",
    "cudnn": "#76b900",
    "upstream": "#e8833a",
    "sdpa-flash": "#8c8c8c",
    "pytorch": "#cfcfcf",
}


def _draw_panel(axes: Any, rows: list[Row], names: list[str]) -> None:
    width = 0.85 / len(names)
    for index, name in enumerate(names):
        heights = [row.tflops(name) if name in row.measurements else 0 for row in rows]
        places = [place + (index - (len(names) - 1) / 2) * width for place in range(len(rows))]
        axes.bar(places, heights, width, label=name, color=_COLOURS.get(name))
    shape = rows[0].shape
    axes.set_xticks(range(len(rows)), [str(row.shape.length) for row in rows])
    axes.set(title=f"{rows[0].dtype.upper()}, head dim {shape.head_dim}{', causal' * shape.causal}", xlabel="length")
    axes.grid(axis="y", alpha=0.3)
    axes.set_axisbelow(True)


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = results.by_dtype()
    kinds = sorted({(row.shape.head_dim, row.shape.causal) for row in results.rows})
    figure = Figure(figsize=(4.2 * len(kinds) + 1.5, 3.4 * len(groups) + 0.4), layout="constrained")
    grid = figure.subplots(len(groups), len(kinds), sharey="row", squeeze=False)
    for panels, rows in zip(grid, groups.values(), strict=True):
        names = names_in(rows)
        for axes, kind in zip(panels, kinds, strict=True):
            if names and (chosen := [row for row in rows if (row.shape.head_dim, row.shape.causal) == kind]):
                _draw_panel(axes, chosen, names)
        panels[0].set_ylabel("TFLOPs/s")
        if names:
            panels[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.suptitle(f"Attention forward on {results.gpu}{', sustained' * results.sustained}")
    figure.savefig(path, dpi=100)
