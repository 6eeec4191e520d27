"""The benchmark of real models: its rows, its check, and how it ranks contenders."""

import math
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fa3
from benchmarks.field import measure as measuring
from benchmarks.field.__main__ import main, render
from benchmarks.field.cases import GROUPS, Case, mla
from benchmarks.field.contenders import CONTENDERS, step
from benchmarks.field.data import Data, Exact
from benchmarks.field.measure import Timing, is_wrong, measure
from benchmarks.field.random_cases import random_large, random_training
from benchmarks.serving_cases import ROTATED_BYTES

SMALL = Case("small", (70, 70), (70, 70), heads=4, kv_heads=2, dim=64, value_dim=64)
EVERY_CASE = [case for cases in GROUPS.values() for case in cases]
EVERY_CASE += random_training(4, seed=1) + random_large(10, seed=1)


def shrunk(case):
    """The same kind of call on a few short sequences."""
    queries, keys = (tuple(n if n < 32 else 32 + math.isqrt(n) for n in each[:3]) for each in (case.queries, case.keys))
    kv_heads = min(case.kv_heads, 2)
    heads = kv_heads * case.heads // case.kv_heads
    case = replace(case, documents=(40, keys[0] - 40)) if case.documents else case
    return replace(
        case,
        queries=queries,
        keys=keys,
        heads=heads,
        kv_heads=kv_heads,
        window=min(case.window, 20),
        top_k=min(case.top_k, 20),
    )


@pytest.mark.parametrize("case", EVERY_CASE, ids=lambda case: case.title)
def test_fa3_passes_the_check_on_every_kind_of_row(case):
    data = Data(shrunk(case), "cpu")
    (attend,) = CONTENDERS["fa3"](data)
    results = step(attend, data)
    assert len(results) == (4 + case.learned_bias if case.train else 1)
    assert not is_wrong(data, Exact(data), results, "fa3")


def test_the_check_notices_no_dropout_and_a_backward_pass_with_another_mask():
    data, undropped = (Data(replace(SMALL, train=True, causal=False, dropout=rate), "cpu") for rate in (0.1, 0.0))
    first, second, plain = (step(next(CONTENDERS["fa3"](each)), each) for each in (data, data, undropped))
    verdicts = [is_wrong(data, Exact(data), each, "fa3") for each in (first, first[:1] + second[1:], plain)]
    assert verdicts == [False, True, True]


@pytest.mark.parametrize("change", [{"causal": False}, {"window": 40}])
def test_the_check_notices_another_mask(change):
    other = Data(replace(SMALL, **change), "cpu")
    (attend,) = CONTENDERS["fa3"](other)
    assert Exact(Data(SMALL, "cpu")).error(step(attend, other)) > 0.05


@pytest.mark.parametrize("which", range(4))
def test_the_check_covers_the_output_and_each_gradient(which):
    data = Data(replace(SMALL, train=True), "cpu")
    results, exact = step(next(CONTENDERS["fa3"](data)), data), Exact(data)
    results[which] *= 1.1
    assert exact.error(results) == pytest.approx(0.1, abs=0.01)
    results[which].view(-1)[0] = math.nan  # in a head that is not compared
    assert exact.error(results) == math.inf


@pytest.mark.parametrize("peer", ["flash", "flex"])
@pytest.mark.parametrize("change", [{}, {"causal": False}, {"window": 20}, {"queries": (30, 110), "keys": (30, 110)}])
def test_pytorchs_peers_solve_the_same_problem(peer, change, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    data = Data(replace(SMALL, **change), "cpu")
    errors = [Exact(data).error(step(attend, data)) for attend in CONTENDERS[peer](data)]
    assert len(errors) == (4 if peer == "flex" else 0 if change.keys() & {"window", "keys"} else 2)
    assert all(error < 0.01 for error in errors)


@pytest.mark.parametrize("pattern", [{"documents": (100, 200)}, {"block_share": 0.4}], ids=str)
def test_flex_gets_the_same_mask(pattern, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    case = replace(SMALL, queries=(300,), keys=(300,), causal=False)
    data = Data(replace(case, **pattern), "cpu")
    ours, theirs = (step(next(CONTENDERS[name](data)), data) for name in ("fa3", "flex"))
    assert max(map(Exact(data).error, (ours, theirs))) < 0.01 and Exact(Data(case, "cpu")).error(ours) > 0.3


UNEVEN_MLA = replace(mla("uneven", 2, 3, 150, 4), keys=(150, 40))


@pytest.mark.parametrize("case", [UNEVEN_MLA, replace(UNEVEN_MLA, keys=(70, 70))], ids=["uneven", "even"])
def test_upstream_gets_mla_with_and_without_pages(case, monkeypatch):
    monkeypatch.setattr("benchmarks.field.contenders.upstream_interface", lambda: fa3.compat)
    data = Data(case, "cpu")
    errors = [Exact(data).error(step(attend, data)) for attend in CONTENDERS["upstream"](data)]
    assert len(errors) == 3 and max(errors) < 0.005


def test_flashinfer_gets_only_the_pages_in_use(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.mla", module := mock.Mock())
    next(CONTENDERS["flashinfer"](data := Data(UNEVEN_MLA, "cpu")))
    _, offsets, pages, *_ = module.BatchMLAPagedAttentionWrapper().plan.call_args.args
    assert offsets.tolist() == [0, 3, 4] and pages.tolist() == data.table.flatten()[:4].tolist()


def test_a_peer_counts_with_its_fastest_right_form(monkeypatch, capsys):
    class Replay:
        def __init__(self, call, fewest_calls):
            self.call = call
            call()

    def race(bursts, _pace):
        for burst in bursts.values():
            burst.call()
        return {name: {"peer 0": 3.0, "peer 1": 1.0, "peer 2": 2.0}.get(name, 4.0) for name in bursts}

    def forms(data):
        (right,) = CONTENDERS["fa3"](data)
        yield from (right, lambda *inputs: 2 * right(*inputs), right, lambda *_: 1 / 0)

    monkeypatch.setattr(measuring, "Burst", Replay)
    monkeypatch.setattr(measuring, "race", race)
    monkeypatch.setitem(CONTENDERS, "peer", forms)
    assert measure(SMALL, ["peer"], "cpu") == {"fa3": Timing(False, 4000), "peer": Timing(False, 2000)}
    assert "a form of peer is missing: division by zero" in capsys.readouterr().err


def test_the_table_keeps_losing_rows_and_ignores_wrong_peers():
    results = {
        SMALL: {"fa3": Timing(False, 200), "fa4": Timing(False, 100), "flex": Timing(True, 1)},
        replace(SMALL, title="alone"): {"fa3": Timing(False, 50)},
    }
    text = render("forward", results)
    assert "1.0 WRONG" in text and "Geometric mean 0.500x, worst 0.500x, over 1 of 2 rows" in text


def test_random_shapes_repeat_with_their_seed():
    cases = random_training(30, seed=5)
    assert cases == random_training(30, seed=5) != random_training(30, seed=6)
    assert {7, 8, 12} <= {case.heads // case.kv_heads for case in cases}
    assert any(case.queries != case.keys for case in cases)


@pytest.mark.parametrize("seed", range(10))
def test_random_large_shapes_repeat_and_their_copies_fit_a_gpu(seed):
    cases = random_large(30, seed)
    assert cases == random_large(30, seed) != random_large(30, seed + 1)
    assert all(case.dim > 256 and min(case.keys) >= max(case.queries) for case in cases)
    assert any(case.latent and not case.even for case in cases)
    assert all(ROTATED_BYTES / 64 <= case.kv_bytes < 2**30 for case in cases if case.page_size)


def test_a_title_that_matches_nothing_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--match", "no such model"])
    assert "is in no title" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_row_of_each_group(capsys):
    for group, title in (("training", "GPT-2"), ("forward", "Llama 512"), ("serving", "1 x 32k")):
        assert main(["--group", group, "--match", title, "--peers", "cudnn"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("over 1 of 1 rows") == 2 and "WRONG" not in printed
