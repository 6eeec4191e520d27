"""Streams, graphs, threads, processes, devices and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fa3
from support import BF16, FP8, ROOT, check, make_inputs, run_python, run_under_memcheck

every_path = pytest.mark.parametrize(("dtype", "fp8"), [(BF16, False), (FP8, False), (BF16, True)])


@pytest.mark.gpu
def test_alternating_shapes_on_two_streams():
    problems = [make_inputs("cuda", queries=queries, keys=1500, heads=16) for queries in (1500, 1)]
    wanted = [check(*inputs, causal=True)[0] for inputs in problems]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    results = []
    for turn in range(200):
        with torch.cuda.stream(streams[turn // 2 % 2]):
            results.append(fa3.forward(*problems[turn % 2], causal=True))
    torch.cuda.synchronize()
    assert all(torch.equal(out, wanted[turn % 2]) for turn, out in enumerate(results))


@pytest.mark.gpu
@every_path
def test_waits_for_writes_on_its_stream(dtype, fp8):
    q, k, v = make_inputs("cuda", dtype, queries=500)
    new_v = make_inputs("cuda", dtype, queries=500)[0]
    want = fa3.forward(q, k, new_v, fp8=fp8)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        v.copy_(new_v)
        out = fa3.forward(q, k, v, fp8=fp8)
    torch.cuda.synchronize()
    assert torch.equal(out, want)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_each_call_in_a_chain_sees_the_one_before(fp8):
    def chain(between):
        x = start
        for _ in range(12):
            x = fa3.forward(x, x, x, causal=True, fp8=fp8)
            between()
        return x

    start = make_inputs("cuda", queries=4096, heads=9)[0]
    assert torch.equal(chain(lambda: None), chain(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [4, 64], ids=["one-wave", "several"])
def test_each_backward_pass_in_a_graph_sees_the_one_before(heads):
    """A graph leaves no gap between launches, so a load that starts too early would find old gradients."""

    def chain(between):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out, gradient = fa3.forward(*leaves, causal=True, deterministic=True), start
        for _ in range(6):
            gradient = torch.autograd.grad(out, leaves, gradient, retain_graph=True)[0]
            between()
        return gradient

    inputs, graph = make_inputs("cuda", queries=500, heads=heads), torch.cuda.CUDAGraph()
    start = torch.randn_like(inputs[0])
    chain(lambda: None)
    with torch.cuda.graph(graph):
        captured = chain(lambda: None)
    for _ in range(5):
        start.normal_()
        graph.replay()
        assert captured.any() and torch.equal(captured, chain(torch.cuda.synchronize))


@pytest.mark.gpu
@every_path
def test_graph_replays_read_new_data(dtype, fp8):
    inputs = make_inputs("cuda", dtype, queries=900, heads=20)
    options = {"causal": True, "fp8": fp8, "return_lse": True}
    if dtype == FP8:
        options["v_descale"] = torch.ones(1, 20, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fa3.forward(*inputs, **options)
    for _ in range(5):
        for tensor, new in zip(inputs, make_inputs("cuda", dtype, queries=900, heads=20), strict=True):
            tensor.copy_(new)
        options.get("v_descale", torch.empty(0)).uniform_()
        graph.replay()
        assert all(map(torch.equal, captured, fa3.forward(*inputs, **options)))


@pytest.mark.gpu
@every_path
def test_never_waits_for_the_gpu(dtype, fp8):
    inputs = make_inputs("cuda", dtype)
    options = {"fp8": fp8, "k_descale": torch.ones((), device="cuda") if dtype == FP8 else None}
    fa3.forward(*inputs, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(2_000_000_000)
        fa3.forward(*inputs, **options)
        assert not torch.cuda.current_stream().query()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_threads(device):
    problems = [make_inputs(device) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda inputs: [fa3.forward(*inputs) for _ in range(30)], problems))
    for inputs, outs in zip(problems, results, strict=True):
        want = check(*inputs)[0]
        assert all(torch.equal(out, want) for out in outs)


@pytest.mark.gpu
def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(*make_inputs("cuda:1", FP8))
    assert torch.cuda.current_device() == 0


GREEN_CONTEXT = """
import torch, fa3
from support import make_inputs
problems = [make_inputs("cuda", queries=queries, keys=4096, heads=8) for queries in (4096, 1)]
wanted = [fa3.forward(q, k, -v) for q, k, v in problems]
torch.cuda.synchronize()
context = torch.cuda.green_contexts.GreenContext.create(num_sms=32, device_id=0)
context.set_context()
for (q, k, v), want in zip(problems, wanted):
    new_v = -v
    torch.cuda._sleep(50_000_000)
    v.copy_(new_v)
    assert torch.equal(fa3.forward(q, k, v), want)
context.pop_context()
print("checked")
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_waits_for_writes_in_a_green_context():
    pytest.importorskip("torch.cuda.green_contexts")
    assert "checked" in run_python("-c", GREEN_CONTEXT, cwd=ROOT / "tests")[0]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_memory_beyond_the_outputs(dtype):
    q, k, v = torch.randn(2, 8, 3, 2048, 128, device="cuda").to(dtype).permute(2, 0, 3, 1, 4)
    torch.cuda.reset_peak_memory_stats()
    _outputs = fa3.forward(q, k, v, causal=True, return_lse=True)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra < 2**20 + (v.numel() if dtype == FP8 else 0)


FORK = """
import os, sys, torch, fa3
from support import check, make_inputs
assert not torch.cuda.is_initialized()
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
check(*make_inputs(sys.argv[1]))
print("checked")
"""


@pytest.mark.slow
def test_import_then_fork_then_call(device):
    assert "checked" in run_python("-c", FORK, device, cwd=ROOT / "tests")[0]


FIRST_CALL_IN_A_CAPTURE = """
import torch, fa3
from support import check, make_inputs
inputs, graph = make_inputs("cuda", queries=4096, heads=16), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = fa3.forward(*inputs)
graph.replay()
assert torch.equal(out, check(*inputs)[0])
print("checked")
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_first_call_inside_a_capture(tmp_path):
    stdout, stderr = run_python("-c", FIRST_CALL_IN_A_CAPTURE, cwd=ROOT / "tests", FA3_CACHE_DIR=tmp_path)
    assert "checked" in stdout and stderr.count("fa3: compiling") == 1


UNDER_MEMCHECK = """
import itertools, torch, fa3
from support import BF16, FP8, make_inputs
paths = [(BF16, False), (FP8, False), (BF16, True)]
for (dtype, fp8), dim, causal in itertools.product(paths, (64, 128, 256), (False, True)):
    for queries, keys, heads in ((1, 1, 2), (131, 2077, 2), (260, 33, 50), (8191, 77, 2)):
        inputs = make_inputs("cpu", dtype, queries=queries, keys=keys, heads=heads, kv_heads=2, dim=dim)
        if fp8:
            inputs[1][0, keys // 3] *= 1000
        options = {"v_descale": torch.ones(1, 2).cuda()} if dtype == FP8 else {}
        fa3.forward(*(tensor.cuda() for tensor in inputs), causal=causal, fp8=fp8, return_lse=True, **options)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_memcheck_is_clean():
    run_under_memcheck("-c", UNDER_MEMCHECK)
