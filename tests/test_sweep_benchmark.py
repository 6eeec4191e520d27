"""The sweeps' arithmetic and their report."""

import pytest
import torch

from benchmarks.field.cases import dense
from benchmarks.sweep.__main__ import draw, steps, visible_flops


@pytest.mark.parametrize("mask", [{"causal": False}, {}, {"window": 7}], ids=str)
def test_only_visible_scores_count(mask):
    case = dense("", 3, 20, 4, 2, 64, keys=50, value_dim=32, **mask)
    visible = case.sees(torch.arange(30, 50)[:, None], torch.arange(50)).expand(20, 50)
    assert visible_flops(case) == 3 * 4 * visible.sum() * 2 * (64 + 32)


def test_steps_in_both_directions_are_listed_and_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    shares = {"length": {"plain": {8: 0.8, 16: 0.65, 32: 0.5, 64: 0.7}}}
    assert [line[1] for line in steps(shares)] == ["16 to 32", "32 to 64"]
    draw(shares, "a GPU", tmp_path / "new" / "sweep.png")
    assert (tmp_path / "new" / "sweep.png").read_bytes().startswith(b"\x89PNG")
