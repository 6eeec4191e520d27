"""The benchmark's shapes, checks, result files and report."""

import contextlib
import json
import math
from types import SimpleNamespace

import pytest
import torch

import fa3
from benchmarks import end_to_end
from benchmarks.__main__ import choose_shapes, main, make_parser
from benchmarks.check import Reference
from benchmarks.feature_cases import GROUPS, LENGTH
from benchmarks.report import render, times
from benchmarks.results import Results
from benchmarks.shapes import SUITES, Shape
from benchmarks.tune import neighbours
from fa3._attention.kernels.tiles import choose_tiling
from support import ROOT, make_inputs, reference, run_python

VERSION_1 = ROOT / "tests" / "data" / "results-v1.json"  # made-up figures


def test_the_standard_table():
    shapes = SUITES["standard"]
    assert len(set(shapes)) == 24 and all(shape.heads * shape.head_dim == 2048 for shape in shapes)
    assert Shape(2, 1000, 16, 16, 128, False).flops == 2 * Shape(2, 1000, 16, 16, 128, True).flops == 16.384e9


def test_flags_make_a_shape():
    flags = ["--batch", "3", "--length", "777", "--heads", "32", "--kv-heads", "8", "--mask", "causal"]
    assert choose_shapes(make_parser().parse_args(flags)) == [Shape(3, 777, 32, 8, 128, True)]


@pytest.mark.parametrize("flags", ["--kv-heads 5", "--length 0", "--suite general --batch 2", "--show nowhere.json"])
def test_bad_flags_are_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert "error:" in capsys.readouterr().err


def test_the_check_catches_wrong_outputs():
    inputs = make_inputs("cpu", batch=3, queries=300, heads=4, kv_heads=2)
    check, right = Reference(inputs, causal=True), reference(*inputs, causal=True)[0]
    assert check.error(right) < 1e-12
    assert check.error(reference(*inputs)[0]) > 0.1
    right[1, 5, 1, 0] = math.nan
    assert check.error(right) == math.inf


def test_version_1_files_open_whole(tmp_path):
    Results.load(VERSION_1).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(VERSION_1.read_text())


def test_a_later_version_is_refused(tmp_path):
    (tmp_path / "later.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="format version 2"):
        Results.load(tmp_path / "later.json")


def test_the_report():
    text = render(Results.load(VERSION_1))
    for expected in ("640 (0.400)", "1.250x", "65%", "32 (8.000) WRONG", "upstream is missing: not installed"):
        assert expected in text
    assert times(0.9899) == "0.989x"


def test_show_draws_a_chart(tmp_path):
    assert main(["--show", str(VERSION_1), "--output", str(tmp_path / "chart.json")]) == 0
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_feature_cases_are_what_their_titles_say():
    cases = {group: make("cpu") for group, make in GROUPS.items()}
    assert all(sum(case.lengths) == LENGTH for case in cases["ragged"])
    assert cases["window"][0].mask(torch.tensor([0, 5000])).sum(1).tolist() == [1, 1025]
    assert cases["masks"][2].mask(torch.arange(0, LENGTH, 128)).float().mean() == 0.25


def test_tuning_starts_from_the_table_and_keeps_the_parking_distance():
    tiling = choose_tiling(1, 128, 128)
    first, *others = neighbours(tiling)
    assert first == tiling and len(set(others)) > 8
    assert all(0 < other.park_blocks * other.block_keys <= tiling.park_blocks * tiling.block_keys for other in others)


@pytest.mark.slow
def test_without_a_gpu_it_compiles_and_runs_on_the_cpu(tmp_path):
    printed, _ = run_python("-m", "benchmarks", CUDA_VISIBLE_DEVICES="", FA3_CACHE_DIR=tmp_path)
    assert "needs a Hopper GPU" in printed and "compiled in" in printed and "error 0.00" in printed


@pytest.mark.gpu
def test_a_small_run(tmp_path):
    output = tmp_path / "run.json"
    assert main(["--length", "384", "--batch", "2", "--mask", "causal", "--output", str(output)]) == 0
    rows = Results.load(output).rows
    assert [row.dtype for row in rows] == ["bf16", "fp8"] and output.with_suffix(".png").exists()
    assert all(found.correct and found.milliseconds > 0 for row in rows for found in row.measurements.values())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_end_to_end_contenders_each_have_every_step_once_a_round(monkeypatch):
    steps, clock, model = [], [0.0], SimpleNamespace(contender=None)
    model.set_attn_implementation = lambda name: setattr(model, "contender", name)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(end_to_end, "time", SimpleNamespace(sleep=lambda _: None, perf_counter=lambda: clock[0]))
    monkeypatch.setattr(end_to_end.gc, "freeze", lambda: None)
    monkeypatch.setattr(fa3.integrations.torch, "activate", contextlib.nullcontext)

    def work(watch):
        for length in range(100, 120):
            steps.append((length, model.contender))
            clock[0] += length * (0.5 if model.contender == "fa3" else 1)
            watch.next_step(torch.empty(1, length), None)
        return torch.ones(1)

    samples, difference = end_to_end.measure(model, work, 2)
    whole = 1000 * sum(range(100, 120))
    assert samples == {"sdpa": [whole] * 2, "fa3": [whole / 2] * 2, "sdpa+activate": [whole] * 2} and difference == 0
    assert len({contender for _, contender in steps[-20:]}) == 2
