"""The planners and the launcher, with a stand-in for the driver."""

import itertools
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p

import pytest
import torch

import fa3
from fa3._attention.run import FORWARD
from fa3._base import operation
from fa3._jit import driver, tensor_map
from launch_cases import CASES, RECORDED, record, summary
from paged import Batch
from stand_in import DEVICE, PRIMARY_CONTEXT, Address, forget_plans
from support import BF16, FP8, make_inputs


def test_launches_are_those_recorded(stand_in):
    """After a change that is meant to alter them, run tests/launch_cases.py and read the file's diff."""
    assert {case: summary(record(case, stand_in)) for case in CASES} == json.loads(RECORDED.read_text())


def test_a_kept_plan_launches_what_a_new_one_does(stand_in, checks):
    for case in list(CASES)[::3]:
        first, checked = record(case, stand_in), len(checks)
        assert record(case, stand_in) == first and len(checks) == checked, case


@pytest.fixture
def checks(monkeypatch):
    """The calls that were checked and planned."""
    found, plan_anew = [], operation.Operation.plan_anew
    monkeypatch.setattr(operation.Operation, "plan_anew", lambda *call: found.append(call[1]) or plan_anew(*call))
    return found


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"causal": True}, {"causal": 1}),
        ({"softcap": 1}, {"softcap": True}),
        ({"window_size": (1, 0)}, {"window_size": (1.0, False)}),
        ({"return_lse": False}, {"return_lse": 0}),
    ],
)
def test_a_kept_plan_lets_no_bad_call_through(good, bad):
    inputs = make_inputs("cpu", queries=8)
    fa3.forward(*inputs, **good)
    with pytest.raises(TypeError, match=next(iter(bad))):
        fa3.forward(*inputs, **bad)


def test_a_plan_does_not_remember_that_its_inputs_were_one_tensor(stand_in):
    q, k, v = make_inputs("cpu")
    fa3.forward(q, q, q), fa3.forward(q, k, v)
    assert [stand_in.launches[1].params[f"{name}.address"] for name in "qkv"] == [x.data_ptr() for x in (q, k, v)]


def _without_addresses(launches):
    return [
        (*launch[:3], {path: isinstance(x, Address) or x for path, x in launch.params.items()}) for launch in launches
    ]


@pytest.mark.parametrize("seed", range(12))
def test_a_growing_cache_refills_its_plan_to_what_the_planner_would_give(stand_in, checks, seed):
    pick = random.Random(seed)
    q = torch.empty(pick.choice([1, 3]), pick.choice([1, 2]), 8, 64, dtype=BF16)
    options = {"causal": pick.random() < 0.5, "window_size": (pick.choice([-1, 100, 300]), pick.choice([-1, 0]))}
    lengths = [*range(95, 110), *range(250, 262), *range(296, 306), *range(4094, 4100), *pick.sample(range(1, 900), 20)]
    caches = [torch.empty(2, len(q), 2, keys, 64, dtype=BF16).transpose(2, 3) for keys in lengths]
    for k, v in caches:
        fa3.forward(q, k, v, **options)
    assert len(checks) < 20
    refilled = _without_addresses(stand_in.launches)
    stand_in.launches.clear()
    for k, v in caches:
        forget_plans()
        fa3.forward(q, k, v, **options)
    assert refilled == _without_addresses(stand_in.launches)


@pytest.mark.parametrize("case", ["dense", "decode", "mixed", "quantized"])
def test_new_scales_refill_a_plan_to_what_the_planner_would_give(stand_in, checks, case):
    def call(step):
        scales = {"softmax_scale": 0.1 * step, "k_descale": step / 3, "v_descale": -1.0 / step}
        if case == "quantized":
            fa3.forward(*make_inputs("cpu"), fp8=True, softmax_scale=0.1 * step)
        elif case == "mixed":
            batch.run(**scales)
        else:  # whose keys grow too
            fa3.forward(
                *make_inputs("cpu", FP8, queries=200 if case == "dense" else 1, keys=900), q_descale=2, **scales
            )
            fa3.forward(*make_inputs("cpu", FP8, queries=1, keys=900 + step), q_descale=2, **scales)

    batch = Batch("cpu", [1, 40], [50, 2000], storage=FP8)
    for step in range(1, 6):
        call(step)
    assert len(checks) == {"dense": 6, "decode": 1, "mixed": 1, "quantized": 5}[case]
    refilled = _without_addresses(stand_in.launches)
    stand_in.launches.clear()
    for step in range(1, 6):
        forget_plans()
        call(step)
    assert refilled == _without_addresses(stand_in.launches)
    with pytest.raises(ValueError, match="softmax_scale must be finite"):
        call(math.inf)


@pytest.mark.parametrize(
    ("k_shape", "v_shape"),
    [
        ((1, 41, 2, 64), (1, 42, 2, 64)),
        ((2, 41, 2, 64),) * 2,
        ((1, 41, 3, 64),) * 2,
        ((1, 41, 2, 32), (1, 41, 2, 64)),
        ((41, 2, 64),) * 2,
    ],
)
def test_a_refill_lets_no_bad_call_through(stand_in, k_shape, v_shape):
    q, k, v = make_inputs("cpu", queries=1, keys=40, dim=64)
    fa3.forward(q, k, v)
    with pytest.raises(ValueError, match=r"^[kv] "):
        fa3.forward(q, torch.empty(k_shape, dtype=BF16), torch.empty(v_shape, dtype=BF16))


def _server_step(kind, requests, tokens, changes=None):
    """Its tensors hold nothing, as only the launches are looked at."""

    def integers(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    dim, storage = 576 if kind == "mla" else 64, FP8 if kind == "descales" else BF16
    q, cache = torch.empty(tokens, 8, dim, dtype=BF16), torch.empty(4, 16, 1, dim, dtype=storage)
    call = {"q": q, "k_cache": cache, "v_cache": cache[..., :512], "page_table": integers(requests, 500)}
    call |= {"cache_seqlens": integers(requests), "cu_seqlens_q": integers(requests + 1)}
    call |= {"max_seqlen_q": tokens - requests + 1, "causal": True}
    own = {
        "out": {"out": torch.empty_like(q), "return_lse": True, "sinks": torch.empty(8, dtype=torch.float16)},
        "lse": {"return_lse": True, "causal": integers(requests), "window_size": (100, 100)},
        "descales": {"k_descale": torch.empty(requests, 1), "v_descale": torch.empty(1)},
        "invariant": {"batch_invariant": True},
        "copies": {"q": torch.empty(tokens, 8, 2 * dim, dtype=BF16)[..., ::2]},
    }
    results = fa3.forward_paged(**call | own.get(kind, {}) | (changes or {}))
    return [(x.shape, x.stride()) for x in (results if isinstance(results, tuple) else [results])]


@pytest.mark.parametrize("kind", ["plain", "out", "lse", "descales", "invariant", "mla", "copies"])
def test_batches_of_about_one_size_share_the_plan_that_each_would_get(stand_in, checks, kind):
    pick = random.Random(0)
    steps = [
        (requests, requests + pick.choice([0, pick.randint(130, 300)]))
        for requests in pick.choices(range(65, 96), k=60)
    ]
    results = [_server_step(kind, *step) for step in steps]
    assert len(checks) == len(set(steps)) if kind == "copies" else len(checks) < 16
    shared = _without_addresses(stand_in.launches)
    stand_in.launches.clear()
    for step, result in zip(steps, results, strict=True):
        forget_plans()
        assert _server_step(kind, *step) == result
    assert shared == _without_addresses(stand_in.launches)


@pytest.mark.parametrize(
    ("kind", "name", "bad"),
    [
        ("plain", "cache_seqlens", torch.zeros(70, dtype=torch.int32)),
        ("plain", "cu_seqlens_q", torch.zeros(71, dtype=torch.int32)),
        ("plain", "max_seqlen_q", -1),
        ("out", "out", torch.empty(300, 8, 64, dtype=BF16)),
        ("descales", "k_descale", torch.empty(70, 1)),
    ],
)
def test_a_shared_plan_lets_no_bad_call_through(stand_in, kind, name, bad):
    _server_step(kind, 70, 300)
    with pytest.raises(ValueError, match=name):
        _server_step(kind, 71, 301, {name: bad})


def test_plans_are_bounded_and_keep_no_tensor(stand_in, monkeypatch):
    monkeypatch.setattr(operation, "MOST_PLANS", 10)
    inputs = make_inputs("cpu", queries=1)
    for step in range(30):
        fa3.forward(*inputs, softcap=step + 1)
    assert len(FORWARD._plans) == len(FORWARD.refills._by_family) == 10

    def holds_tensor(value):
        return isinstance(value, torch.Tensor) or (isinstance(value, tuple) and any(map(holds_tensor, value)))

    assert not holds_tensor(tuple(FORWARD._plans.items()))


def test_launches_go_to_the_current_stream_and_context(stand_in):
    inputs, green = make_inputs("cpu", queries=1, keys=9999), 0x7F00_0000_0002
    for stream, contexts, wanted in (
        (0x7E00_0000_0001, [(green, DEVICE)], green),
        (0, [], PRIMARY_CONTEXT),  # a new thread
        (5, [(green, DEVICE + 1)], PRIMARY_CONTEXT),
    ):
        stand_in.launches.clear()
        stand_in.stream, stand_in.contexts = stream, list(contexts)
        fa3.forward(*inputs)
        assert [launch[3:5] for launch in stand_in.launches] == [(stream, wanted)] * 2
        assert stand_in.contexts == contexts


def test_threads_that_share_a_plan_launch_their_own_tensors(stand_in):
    problems = [make_inputs("cpu") for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda inputs: [fa3.forward(*inputs) for _ in range(50)], problems))
    launched = [tuple(launch.params[f"{name}.address"] for name in "qkv") for launch in stand_in.launches]
    assert sorted(launched) == sorted([tuple(x.data_ptr() for x in inputs) for inputs in problems] * 50)


def test_an_output_that_meets_an_input_goes_through_a_temporary(stand_in):
    q, k, v = make_inputs("cpu")
    apart = torch.empty_like(q)
    for out in (apart, q, apart):
        assert fa3.forward(q, k, v, out=out) is out
    written = [launch.params["out.address"] for launch in stand_in.launches]
    assert written[0] == written[2] == apart.data_ptr() and written[1] != q.data_ptr()


@pytest.mark.gpu
def test_the_driver_keeps_a_maps_address_in_its_first_8_bytes():
    """Launches write it there themselves."""
    tensors = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (64, 2**20, 2**30)]
    for rows, ragged_axis, tensor in itertools.product((1, 100, 2**20), (None, 2), tensors):
        encoded = tensor_map.encode(tensor_map.describe((1, 2, rows, 64), (0, 64, 128, 1), 2, (1, 64, 64), ragged_axis))
        storage, address = torch.frombuffer(bytearray(encoded), dtype=torch.uint8).clone(), tensor.data_ptr() + 16
        driver.check(driver.cuda.cuTensorMapReplaceAddress(c_void_p(storage.data_ptr()), c_void_p(address)))
        assert bytes(storage.tolist()) == address.to_bytes(8, "little") + encoded[8:]


def test_a_driver_error_is_raised(stand_in, monkeypatch):
    monkeypatch.setitem(vars(driver.cuda), "cuLaunchKernelEx", lambda *_: 701)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        fa3.forward(*make_inputs("cpu"))
