"""torch.library, torch.compile, autocast and checkpointing."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import fa3
from fa3._operations.append import Append
from paged import Batch
from support import BF16, FP8, FP16, OperatorCalls, make_inputs, make_ragged
from test_score_mod import HOOKS, alibi, relative_bias

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def with_gradients(function, *inputs):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = function(*leaves)
    return out.detach().clone(), *torch.autograd.grad(
        out.float().square().sum(), [x for x in leaves if x.requires_grad]
    )


def assert_same(got, want):
    assert len(got) == len(want) and all(map(torch.equal, got, want))


def test_opcheck(device):
    batch, sinks = Batch(device, [1, 30], [50, 90]), torch.randn(2, device=device)
    cache, mask = (
        (batch.k_cache.nan_to_num(), batch.v_cache.nan_to_num(), batch.table),
        torch.rand(200, 200, device=device) < 0.9,
    )
    narrow, ragged = make_inputs(device, FP8, dim=72), make_ragged(device, BF16, [70, 9], dim=20, value_dim=12)

    def train(q, k, v, sinks):
        out, lse = fa3.forward(q, k, v, sinks=sinks, mask=mask, score_mod=hook, deterministic=True, return_lse=True)
        return fa3.merge_states([out, out * 2], [lse, lse + 1])[0]

    def serve():
        fa3.append_kv(batch.k[:2, None], batch.v[:2, None], *cache, batch.lengths - 1)
        fa3.forward_paged(batch.q, *cache, batch.lengths, cu_seqlens_q=batch.offsets, causal=True)
        fa3.forward(*narrow[:2], fa3.transpose_v(narrow[2]), mask=fa3.pack_mask(mask), k_descale=0.5)

    hook = alibi(2, device)
    with OperatorCalls() as calls:
        with_gradients(train, *make_inputs(device), sinks)
        with_gradients(lambda *inputs: fa3.forward_varlen(*inputs, deterministic=True), *ragged)
        serve()
    names = {
        "attention",
        "attention_backward",
        "merge_states",
        "append_kv",
        "transpose_v",
        "pack_mask",
    }
    assert {operator._opname for operator, _ in calls.seen} == names
    for operator, args in calls.seen:
        differentiable = operator._opname != "attention_backward"
        args = tree_map_only(
            torch.Tensor, lambda x, on=differentiable: x.detach().requires_grad_(x.requires_grad and on), args
        )
        # The schema test compares its inputs with arithmetic that FP8 lacks.
        has_fp8 = any(getattr(x, "dtype", None) == FP8 for x in args)
        checks = (
            {"test_utils": ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")}
            if has_fp8
            else {}
        )
        torch.library.opcheck(operator, tuple(args), **checks)


def test_dynamic_shapes_compile_once(device):
    def attend(q, k, v, sinks):
        return fa3.forward(q * 2, k, v, window_size=(90, 0), softcap=20.0, sinks=sinks, deterministic=True) + 1

    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(attend, counter, dynamic=True)
    counts = []
    for batch, queries in ((3, 200), (5, 77), (7, 513)):
        inputs = (*make_inputs(device, batch=batch, queries=queries), torch.randn(2, device=device))
        assert_same(with_gradients(function, *inputs), with_gradients(attend, *inputs))
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_ragged_batches_and_masks(device, dynamic):
    def attend(q, k, v, offsets):
        mask = fa3.pack_mask(q[:, 0, :1] > 0)
        return fa3.forward_varlen(q * 2, k, v, offsets, offsets, max_seqlen_q=150, mask=mask, deterministic=True)

    inputs = make_ragged(device, BF16, [50, 150])[:4]
    assert_same(with_gradients(compiled(attend, dynamic=dynamic), *inputs), with_gradients(attend, *inputs))


@pytest.mark.parametrize("hook", [*HOOKS, alibi, relative_bias])
@pytest.mark.parametrize("dynamic", [False, True])
def test_hooks_need_no_graph_break(device, hook, dynamic):
    def attend(q, k, v):
        return fa3.forward(q, k, v, score_mod=score_mod)

    score_mod, inputs = hook if hook in HOOKS else hook(2, device), make_inputs(device, FP16, dim=64)
    assert torch.equal(compiled(attend, dynamic=dynamic)(*inputs), attend(*inputs))


def test_a_compiled_hook_follows_what_it_captures(device):
    def attend(q, k, v, slopes, gain):
        return fa3.forward(q, k, v, score_mod=lambda s, b, h, i, j: gain * s + (slopes / 9)[h] * (j - i))

    function, inputs = compiled(attend), make_inputs(device)
    for gain in (0.5, 0.25, 0.5):
        slopes = torch.rand(2, device=device)
        assert torch.equal(function(*inputs, slopes, gain), attend(*inputs, slopes, gain))


def test_fp8_inputs_and_out(device):
    def attend(q, k, v, descale, out):
        fa3.forward(q, k, fa3.transpose_v(v), q_descale=0.5, v_descale=descale, out=out)

    inputs, outs = (*make_inputs(device, FP8), torch.rand(1, 2, device=device)), make_inputs(device)
    compiled(attend)(*inputs, outs[0])
    attend(*inputs, outs[1])
    assert torch.equal(outs[0], outs[1])


def test_three_appends(device):
    def serve(q, new, k_cache, v_cache, table, lengths):
        for turn in range(3):
            fa3.append_kv(new[turn], -new[turn], k_cache, v_cache, table, lengths - 3 + turn)
        return fa3.forward_paged(q, k_cache, v_cache, table, lengths, causal=True)

    batch, new = Batch(device, 1, [40, 17]), torch.randn(3, 2, 1, 2, 128, device=device).bfloat16()
    results = []
    for function in (serve, compiled(serve, "inductor" if device == "cuda" else "aot_eager")):
        caches = [cache.nan_to_num() for cache in (batch.k_cache, batch.v_cache)]
        results.append([function(batch.q[:, None], new, *caches, batch.table, batch.lengths), *caches])
    assert_same(*results)


@pytest.mark.gpu
def test_reduce_overhead():
    def attend(q, k, v):
        return fa3.forward(q, k, v, causal=True, deterministic=True)

    function = torch.compile(attend, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = make_inputs("cuda", queries=1000)
        assert_same(with_gradients(function, *inputs), with_gradients(attend, *inputs))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("compile_it", [False, True])
def test_autocast(device, compile_it):
    def attend(q, k, v):
        with torch.autocast(device, BF16):
            return fa3.forward(q, k, v, deterministic=True)

    q, k, v = make_inputs(device)
    function = compiled(attend) if compile_it else attend
    out, dq, _, dv = with_gradients(function, q.float(), k.float(), v)
    assert (out.dtype, dq.dtype, dv.dtype) == (BF16, torch.float32, BF16)
    assert_same((out, dq.bfloat16()), with_gradients(attend, q, k, v)[:2])
    assert function(q.half(), k.half(), v.half()).dtype == FP16


@pytest.mark.parametrize(("reentrant", "compile_it"), [(False, False), (True, False), (False, True)])
def test_checkpointing(device, reentrant, compile_it):
    def attend(q, k, v):
        return fa3.forward(q * 2, k, v, causal=True, deterministic=True)

    def recomputed(q, k, v):
        return checkpoint(attend, q, k, v, use_reentrant=reentrant)

    inputs = [x.requires_grad_() for x in make_inputs(device)]
    (compiled(recomputed) if compile_it else recomputed)(*inputs).float().square().sum().backward()
    assert_same([x.grad for x in inputs], with_gradients(attend, *inputs)[1:])


def _unknown_longest(q, k, v, offsets, number):
    return fa3.forward_varlen(q, k, v, offsets, offsets, max_seqlen_q=offsets.diff().max().item(), deterministic=True)


def _unknown_window(q, k, v, offsets, number):
    return fa3.forward(q[None], k[None], v[None], window_size=(offsets[1].item(), 0), deterministic=True)


def _unknown_scale(q, k, v, offsets, number):
    return fa3.forward(q[None], k[None], v[None], softmax_scale=number.item(), deterministic=True)


def _unknown_tokens(q, k, v, offsets, number):
    kept = (torch.arange(len(q), device=q.device) < offsets[1]).nonzero()[:, 0]
    return fa3.forward_varlen(q[kept], k[kept], v[kept], offsets[:2], offsets[:2], deterministic=True).sum(0)


def _unknown_upstream_longest(q, k, v, offsets, number):
    longest, used = offsets.diff().max(), offsets.diff() - 1
    return fa3.compat.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, used, deterministic=True)


def _unknown_splits_and_top_k(q, k, v, offsets, number):
    q, k, v, count = q.detach(), k.detach(), v.detach(), offsets[1].item()
    out = fa3.forward_paged(q[None], k[None], v[None], offsets[None, :1], offsets[2:], num_splits=count)
    return fa3.sampling.top_k_renorm_probs(out[0, 0].abs(), count)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "function",
    [
        _unknown_longest,
        _unknown_window,
        _unknown_scale,
        _unknown_tokens,
        _unknown_upstream_longest,
        _unknown_splits_and_top_k,
    ],
)
def test_values_that_are_unknown_at_compile_time(device, function, backend):
    counter = CompileCounterWithBackend(backend)
    graph = compiled(function, counter)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        for first in (30, 77, 5):
            q, k, v, offsets, _ = make_ragged(device, BF16, [first, 100 - first])
            inputs, results = [x.requires_grad_() for x in (q, k, v)], []
            for each in (graph, function):
                out = each(*inputs, offsets, torch.tensor(first / 512, device=device))
                results.append((out, *(torch.autograd.grad(out.sum(), inputs) if out.requires_grad else ())))
            torch.testing.assert_close(*results)
    assert counter.frame_count == 1


VIEWS = {
    "selected": lambda cache: (cache[0], cache[1]),
    "unbound": lambda cache: cache.unbind(0),
    "interleaved": lambda cache: cache.view(64, 2, 16, 2, 128).unbind(1),
    "heads first": lambda cache: cache.view(2, 64, 2, 16, 128).transpose(2, 3).unbind(0),
}


@pytest.mark.parametrize("inside", [True, False], ids=["viewed inside", "viewed outside"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("views", VIEWS)
def test_caches_that_are_views_of_one_buffer_are_written_in_place(device, views, dynamic, inside):
    def serve(q, new, *caches):
        caches = VIEWS[views](*caches) if inside else caches
        fa3.append_kv(new, -new, *caches, table, lengths)
        return fa3.forward_paged(q, *caches, table, lengths + 1)

    def step(function, cache):
        return function(q, new, *((cache,) if inside else VIEWS[views](cache)))

    q, new, _ = make_inputs(device, batch=3, queries=1)
    table, lengths = torch.arange(15, device=device).int().view(3, 5), torch.tensor([3, 40, 7], device=device).int()
    ours = torch.randn(2, 64, 16, 2, 128, device=device).bfloat16()
    theirs, graph = ours.clone(), compiled(serve, "inductor", dynamic=dynamic)
    assert_same((step(graph, ours), ours), (step(serve, theirs), theirs))
    with pytest.MonkeyPatch.context() as patch:
        seen, run = set(), Append.run
        patch.setattr(Append, "run", lambda *each: seen.update(x.data_ptr() for x in each[2][:2]) or run(*each))
        step(graph, ours)
    assert seen == {x.data_ptr() for x in VIEWS[views](ours)}
