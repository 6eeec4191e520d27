"""The output and the LSE against float64, over every variant."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fa3
from support import BF16, FP8, FP16, all_dtypes, all_head_dims, both_masks, both_widths, check, make_inputs

pytestmark = pytest.mark.usefixtures("whole_tiles")


@all_dtypes
@all_head_dims
@both_masks
@pytest.mark.parametrize("data", ["noise", "biased", "spiky"])
@pytest.mark.parametrize("keys", [777, 2077])
def test_matches_float64(device, dtype, dim, causal, data, keys):
    inputs = make_inputs(device, dtype, batch=2, queries=333, keys=keys, heads=4, kv_heads=2, dim=dim, data=data)
    check(*inputs, causal=causal)


@pytest.mark.gpu
@both_widths
@all_head_dims
@both_masks
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"),
    [
        (37, 130, 60, 9),
        (11, 640, 640, 16),
        (3, 900, 500, 27),
        (2, 2500, 2100, 9),
        (1, 8192, 8192, 3),
        (1, 32900, 700, 3),
    ],
    ids=[
        "one-block-tiles",
        "odd-tiles",
        "masked-tiles",
        "masked-tiles-long-rows",
        "clusters",
        "clusters-with-an-idle-block",
    ],
)
def test_many_tiles_for_each_worker(dtype, dim, causal, batch, queries, keys, heads):
    check(*make_inputs("cuda", dtype, batch=batch, queries=queries, keys=keys, heads=heads, dim=dim), causal=causal)


@pytest.mark.gpu
@both_widths
@all_head_dims
@both_masks
@pytest.mark.parametrize("base", [0, 2304], ids=["short-rows", "long-rows"])
def test_lengths_around_every_block_edge(dtype, dim, causal, base):
    for keys in (base + edge + step for edge in (16, 64, 128, 192, 256, 320, 384) for step in (-1, 0, 1)):
        check(*make_inputs("cuda", dtype, batch=2, queries=257, keys=keys, heads=40, dim=dim), causal=causal)


@both_widths
@pytest.mark.parametrize("group", [5, 7, 12, 71, 129])
def test_any_group_size(device, dtype, group):
    check(*make_inputs(device, dtype, batch=2, queries=33, keys=70, heads=2 * group, kv_heads=2), causal=True)


@all_dtypes
@all_head_dims
@pytest.mark.parametrize("slope", [-1, 1])
@pytest.mark.parametrize("level", [-60, 0, 60])
def test_scores_that_keep_rising_or_falling(device, dtype, dim, slope, level):
    q, k, v = make_inputs(device, torch.float32, queries=150, keys=2500, dim=dim)
    # Products that are multiples of 1/4 add exactly beside a large score, even in the FP8 accumulator.
    q, k = (2 * q).round() / 2, (2 * k).round() / 2
    q[..., :2] = round(dim**0.5)
    k[..., 0] = slope * torch.linspace(-20, 20, 2500, device=device)[:, None]
    k[..., 1] = level
    check(q.to(dtype), k.to(dtype), v.to(dtype))


def restrided(tensor, order, padding, offset):
    """The same values with their dimensions stored in this order, each padded, in storage full of NaN."""
    sizes = [tensor.shape[axis] + padding[axis] for axis in order]
    storage = torch.full((offset + torch.Size(sizes).numel(),), torch.nan, device=tensor.device).to(tensor.dtype)
    view = storage[offset:].view(sizes).permute([order.index(axis) for axis in range(4)])
    return view[tuple(slice(size) for size in tensor.shape)].copy_(tensor)


layouts = st.tuples(
    st.one_of(st.permutations(range(3)).map(lambda outer: [*outer, 3]), st.permutations(range(4))),
    st.tuples(*[st.integers(0, 2)] * 3, st.sampled_from([0, 16, 1])),
    st.sampled_from([0, 16, 1]),
)


@settings(max_examples=80)
@given(
    dtype=st.sampled_from([BF16, FP16, FP8]),
    sizes=st.fixed_dictionaries(
        {
            "batch": st.integers(1, 3),
            "queries": st.integers(8, 400),
            "keys": st.integers(1, 700),
            "kv_heads": st.integers(1, 3),
            "dim": st.sampled_from([64, 128, 256]),
        }
    ),
    group=st.integers(1, 3),
    causal=st.booleans(),
    strides=st.tuples(*[layouts] * 4),
)
def test_random_shapes_and_strides(device, dtype, sizes, group, causal, strides):
    torch.manual_seed(sizes["keys"])
    inputs = make_inputs(device, dtype, heads=group * sizes["kv_heads"], **sizes)
    out = torch.full(inputs[0].shape, torch.nan, dtype=BF16 if dtype == FP8 else dtype, device=device)
    q, k, v, out = (restrided(tensor, *layout) for tensor, layout in zip((*inputs, out), strides, strict=True))
    got, _ = check(q, k, v, causal=causal, out=out)
    assert torch.equal(got, fa3.forward(*inputs, causal=causal)) or device == "cpu"


@pytest.mark.gpu
@both_widths
@all_head_dims
@both_masks
@pytest.mark.parametrize(("batch", "length"), [(16, 700), (1, 8192)])
def test_repeated_runs_give_the_same_bits(dtype, dim, causal, batch, length):
    inputs = make_inputs("cuda", dtype, batch=batch, queries=length, heads=8, dim=dim)
    first = fa3.forward(*inputs, causal=causal, return_lse=True)
    for _ in range(30):
        assert all(map(torch.equal, first, fa3.forward(*inputs, causal=causal, return_lse=True)))
