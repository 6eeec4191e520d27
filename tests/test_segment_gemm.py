"""fa3.segment_gemm."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fa3
from support import BF16, FP16, draw, offsets_of, opcheck


def make(device, lengths, d_in, d_out, dtype=BF16, row_major=True, count=None, data="noise", margins=(0, 0)):
    x = draw((sum(lengths) + sum(margins), d_in), device, data).to(dtype)
    weights = (draw((count or len(lengths), d_in, d_out), device, data) / math.sqrt(max(d_in, 1))).to(dtype)
    return x, weights if row_major else weights.mT.contiguous().mT, offsets_of(lengths, device) + margins[0]


def check(x, weights, offsets, indices=None, run=fa3.segment_gemm):
    want = x.new_zeros((len(x), weights.shape[2]), dtype=torch.float64)
    for segment, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        if (index := segment if indices is None else int(indices[segment])) >= 0:
            want[start:end] = x[start:end].double() @ weights[index].double()
    torch.full_like(want, math.nan, dtype=x.dtype)  # the allocator hands this memory out again
    got = run(x, weights, offsets, weight_indices=indices)
    assert got.dtype == x.dtype and got.is_contiguous()
    torch.testing.assert_close(got.double(), want, rtol=0.51 * torch.finfo(x.dtype).eps, atol=2e-4, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("row_major", [True, False])
@pytest.mark.parametrize(("d_in", "d_out", "data"), [(256, 512, "noise"), (520, 16, "biased"), (16, 328, "spiky")])
def test_uneven_segments(device, dtype, row_major, d_in, d_out, data):
    check(*make(device, [300, 0, 1, 128, 0, 0, 129, 1], d_in, d_out, dtype, row_major, data=data))


@pytest.mark.gpu
@pytest.mark.parametrize("row_major", [True, False])
@pytest.mark.parametrize("d_out", [64, 104, 256, 768, 1000, 1024])
def test_many_tiles_for_each_worker(row_major, d_out):
    x, weights, offsets = make(
        "cuda", [9000, 1, 0, 2500, 7001, 130, 20000], 328, d_out, BF16, row_major, margins=(200, 70)
    )
    check(x, weights, offsets, torch.tensor([3, 0, 1, -1, 3, 6, 2], device="cuda"))


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([0, 0, 1, 2, 17, 128, 200]), min_size=1, max_size=70),
    st.sampled_from([1, 8, 20, 64, 200]),
    st.sampled_from([1, 4, 16, 72, 300]),
    st.booleans(),
    st.tuples(st.sampled_from([0, 3]), st.sampled_from([0, 140])),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_random_batches(device, lengths, d_in, d_out, row_major, margins, integers):
    x, weights, offsets = make(device, lengths, d_in, d_out, BF16, row_major, 5, margins=margins)
    x[: margins[0]] = x[len(x) - margins[1] :] = math.nan
    check(x, weights, offsets.to(integers), torch.randint(-1, 5, (len(lengths),), dtype=integers, device=device))


def test_nan_stays_in_its_row_and_its_segment(device):
    x, weights, offsets = make(device, [5, 1, 9, 3], 72, 72)
    x[4], x[15:], weights[1] = math.nan, math.inf, math.nan
    check(x, weights, offsets, torch.tensor([0, 1, 2, -1], device=device))


def test_strided_and_shared_operands(device):
    x, weights, offsets = make(device, [40, 0, 100], 144, 144)
    check(x[:, 8:136], weights[:, 8:136, 16:], offsets)
    check(x[:, 1:129], weights[:, :128, ::2], offsets.repeat_interleave(2)[::2])
    check(x[:1].expand(140, -1), weights[:1].expand(3, -1, -1), offsets)


@pytest.mark.parametrize(("lengths", "d_in", "d_out"), [([0, 0], 8, 8), ([3], 0, 8), ([3], 8, 0), ([], 8, 8)])
def test_nothing_to_multiply(device, lengths, d_in, d_out):
    check(*make(device, lengths, d_in, d_out, count=2, margins=(0, 0 if lengths else 4)))


@pytest.mark.gpu
def test_tensors_past_2_to_the_31_elements():
    x, weights = (
        torch.ones(2**19 + 8, 4096, dtype=BF16, device="cuda"),
        torch.ones(2, 4096, 8, dtype=BF16, device="cuda"),
    )
    x[-1], weights[1] = 2, 0.5
    out = fa3.segment_gemm(x, weights, offsets_of([2**19, 8], "cuda"))
    assert (out[:-8] == 4096).all() and out[-8:, 0].tolist() == [2048] * 7 + [4096]


def test_one_graph_under_torch_compile(device):
    compiled = torch.compile(fa3.segment_gemm, fullgraph=True, dynamic=True, backend="aot_eager")
    check(*make(device, [30, 7], 64, 32), run=compiled)
    check(*make(device, [3, 0, 70], 64, 20), torch.tensor([1, 0, 1], device=device), run=compiled)
    opcheck(lambda: fa3.segment_gemm(*make(device, [1], 64, 20)))


@pytest.mark.gpu
def test_a_graph_reads_the_segments_at_each_replay():
    x, weights, offsets = make("cuda", [300, 5, 95], 64, 128)
    indices = torch.tensor([0, 1, 2], device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fa3.segment_gemm(x, weights, offsets, weight_indices=indices)
    offsets.copy_(offsets_of([1, 0, 380], "cuda")), indices.copy_(indices.flip(0))
    graph.replay()
    check(x, weights, offsets, indices, lambda *_, **__: out)


@pytest.mark.gpu
def test_indices_past_the_weights_give_zeros():
    x, weights, offsets = make("cuda", [4, 4], 64, 64)
    assert not fa3.segment_gemm(x, weights, offsets, weight_indices=torch.tensor([2, 2**32], device="cuda")).any()


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"x": torch.ones(6, 8)}, TypeError, "x has dtype torch.float32"),
        ({"x": torch.ones(6, 9).bfloat16()}, ValueError, "weights has shape .* with x's d_in 9"),
        ({"weights": torch.ones(2, 8, 8).half()}, TypeError, "weights has dtype torch.float16"),
        ({"weights": torch.ones(1, 8, 8).bfloat16()}, ValueError, "weights has 1 matrices"),
        (
            {"weights": torch.ones(2, 8, 8).bfloat16().requires_grad_()},
            NotImplementedError,
            "weights requires a gradient",
        ),
        ({"seg_indptr": [0, 2, 6]}, TypeError, "seg_indptr must be a torch.Tensor"),
        ({"seg_indptr": torch.tensor([0, 4, 2])}, ValueError, "seg_indptr falls from 4 to 2"),
        ({"seg_indptr": torch.tensor([0, 4, 7])}, ValueError, r"seg_indptr\[2\] is 7"),
        ({"weight_indices": torch.tensor([0, 2])}, ValueError, r"weight_indices\[1\] is 2"),
        ({"weight_indices": torch.tensor([0])}, ValueError, r"weight_indices has shape \(1,\)"),
    ],
)
def test_bad_arguments(changes, kind, message):
    arguments = dict(zip(("x", "weights", "seg_indptr"), make("cpu", [2, 4], 8, 8), strict=True))
    with pytest.raises(kind, match=message):
        fa3.segment_gemm(**arguments | changes)
