"""Windows, the soft cap, sinks, packed heads and head dims."""

import math

import pytest
import torch

import fa3
from fa3._base.rows import Packing
from support import BF16, FP8, FP16, all_head_dims, all_paths, both_masks, both_widths, check, make_inputs, make_ragged

pytestmark = pytest.mark.usefixtures("whole_tiles")

WINDOWS = [(0, 0), (1, 0), (127, 0), (128, 128), (333, -1), (-1, 70), (1500, 3), (1024, 0)]


@all_paths
@all_head_dims
@pytest.mark.parametrize("heads", [2, 6, 8], ids=["plain", "gathered", "boxed"])
def test_windows(device, dtype, fp8, dim, heads):
    for queries, keys in ((300, 1900), (450, 200)):
        inputs = make_inputs(device, dtype, queries=queries, keys=keys, heads=heads, kv_heads=2, dim=dim)
        for window in WINDOWS:
            check(*inputs, window_size=window, fp8=fp8)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (192, 128)])
def test_windows_over_many_tiles(dim, value_dim):
    inputs = make_inputs("cuda", batch=3, queries=2000, heads=9, dim=dim, value_dim=value_dim, data="spiky")
    for window in ((128, 0), (256, 64), (20, 0)):
        check(*inputs, window_size=window)


@pytest.mark.parametrize("scale", [-0.5, 3.0])
def test_peaks_at_the_far_edge_of_a_window(device, scale):
    q, k, v = make_inputs(device, queries=128, keys=600)
    k[:, :300] *= 4
    k[:, 172] = math.nan  # just outside the first row's window
    check(q, k, v, window_size=(299, 0), softmax_scale=scale)


def test_causal_closes_the_window_on_the_right(device):
    inputs = make_inputs(device)
    assert torch.equal(check(*inputs, causal=True, window_size=[20, 9])[0], fa3.forward(*inputs, window_size=(20, 0)))


@pytest.mark.parametrize("window", [(511, 0), (511, -1), (2**40, 2**40), (255, 255)])
def test_a_window_wider_than_the_sequence(device, window):
    check(*make_inputs(device, FP8, queries=257), window_size=window)
    check(*make_ragged(device, FP8, [257]), window_size=window)


def test_a_left_window_counts_its_keys(device):
    q, k, v = make_inputs(device, queries=300, keys=4096)
    assert check(q * 0, k, v, window_size=(333, -1))[1][0, 0, 0].item() == pytest.approx(6.450, abs=1e-3)


@pytest.mark.gpu
@both_widths
def test_a_window_skips_the_blocks_outside_it(dtype):
    q, k, v = make_inputs("cuda", torch.float32, queries=5000, keys=9000, heads=8)
    want = check(q.to(dtype), k.to(dtype), v.to(dtype), window_size=(700, 0))[0]
    v[:, :3200] = math.nan
    assert torch.equal(fa3.forward(q.to(dtype), k.to(dtype), v.to(dtype), window_size=(700, 0)), want)


@all_paths
@all_head_dims
def test_softcap_of_any_value(device, dtype, fp8, dim):
    inputs = make_inputs(device, dtype, keys=2100, dim=dim)
    for softcap in (1e-30, 0.3, 2, 50.0, 1e30):
        check(*inputs, causal=True, softcap=softcap, fp8=fp8)


@pytest.mark.parametrize("scale", [0.0, -0.2, 30.0])
def test_softcap_with_odd_scales(device, scale):
    check(*make_inputs(device, FP16, data="spiky"), softcap=5.0, softmax_scale=scale)


def test_the_quantiser_keeps_the_mean_of_k_under_a_softcap(device):
    q, k, v = make_inputs(device, keys=2100)
    check(q / 2, k + 1.5, v, causal=True, softcap=1.0, fp8=True)


@all_paths
@pytest.mark.parametrize("queries", [3, 300])
def test_sinks(device, dtype, fp8, queries):
    q, k, v = make_inputs(device, dtype, batch=2, queries=queries, keys=260, heads=6, kv_heads=2, dim=64, data="biased")
    sinks = torch.tensor([-math.inf, -200, 0, 9, 13, 200], device=device).bfloat16()
    out, lse = check(q, k, v, causal=True, sinks=sinks, softmax_scale=0.1, fp8=fp8)
    assert torch.equal(out, fa3.forward(q, k, v, causal=True, sinks=sinks, softmax_scale=0.1, fp8=fp8))
    assert (lse[:, 5] == 200).all()


def test_with_no_keys_the_lse_is_the_sink(device):
    sinks = torch.tensor([1.0, -2.0], device=device)
    check(*make_inputs(device, keys=0), sinks=sinks)
    check(*make_ragged(device, BF16, [4, 5], [0, 3]), sinks=sinks)


@all_paths
@all_head_dims
@both_masks
def test_short_queries_with_packed_heads(device, dtype, fp8, dim, causal):
    for queries, group in ((1, 8), (4, 7), (50, 3), (3, 129), (37, 4), (5, 32), (2, 128)):
        inputs = make_inputs(device, dtype, batch=2, queries=queries, keys=400, heads=2 * group, kv_heads=2, dim=dim)
        check(*inputs, causal=causal, fp8=fp8)


@pytest.mark.gpu
@both_masks
def test_packed_heads_in_clusters(causal):
    check(*make_inputs("cuda", queries=64, keys=300, heads=256, kv_heads=2), causal=causal)


def test_heads_are_packed_where_that_fills_tiles(stand_in):
    for queries in (1, 130, 4096):
        fa3.forward(*make_inputs("cpu", queries=queries, keys=9, heads=7, kv_heads=1))
    assert [launch.params["packing.heads"] for launch in stand_in.launches] == [7, 7, 1]


@pytest.mark.parametrize("heads", [1, 2, 3, 7, 71, 129, 2**16 + 1])
def test_rows_are_divided_exactly(heads):
    packing, last = Packing.of(heads), (2**31 - 1) // heads * heads
    assert all(row * packing.multiplier >> packing.shift == row // heads for row in (0, heads, last - 1, last))


DIMS = [
    (8, 8),
    (40, 40),
    (72, 72),
    (80, 80),
    (96, 96),
    (192, 128),
    (160, 160),
    (232, 232),
    (64, 256),
    (256, 24),
    (75, 33),
]


@all_paths
@pytest.mark.parametrize(("dim", "value_dim"), DIMS)
def test_head_dims(device, dtype, fp8, dim, value_dim):
    sizes = {"heads": 4, "kv_heads": 2, "dim": dim, "value_dim": value_dim}
    inputs = make_inputs(device, dtype, batch=2, queries=380, keys=2100, **sizes)
    if fp8 and dim == 8:  # rounding errors do not average out over so few channels, so keep the scores small
        inputs[0] /= 2
    out, _ = check(*inputs, causal=True, fp8=fp8)
    fresh = fa3.forward(*inputs, causal=True, fp8=fp8)
    assert fresh.is_contiguous() and torch.equal(fresh, out)
    for heads in (4, 6):
        check(
            *make_ragged(device, dtype, [130, 9, 70], [2100, 40, 3], **sizes | {"heads": heads}), causal=True, fp8=fp8
        )


@pytest.mark.gpu
@both_widths
@pytest.mark.parametrize(("dim", "value_dim"), [(96, 96), (192, 128), (160, 160)])
def test_other_head_dims_over_many_tiles(dtype, dim, value_dim):
    check(*make_inputs("cuda", dtype, queries=8192, heads=3, dim=dim, value_dim=value_dim), causal=True)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_every_multiple_of_eight(dim):
    check(*make_inputs("cuda", batch=2, queries=380, keys=2100, heads=30, dim=dim), causal=True)


@both_widths
def test_channels_beside_a_narrow_head_are_left_alone(device, dtype):
    wide = torch.full((3, 1, 200, 2, 128), math.nan, device=device)
    wide[..., :80].normal_()
    out = torch.full(wide.shape[1:], 7.0, dtype=BF16, device=device)
    check(*wide.to(dtype)[..., :80], causal=True, out=out[..., :80])
    offsets = torch.tensor([0, 150, 200], dtype=torch.int32, device=device)
    check(*wide.to(dtype)[:, 0, ..., :72], offsets, offsets, causal=True, out=out[0, ..., :72])
    assert (out[..., 80:] == 7).all()


@pytest.mark.parametrize("dim", [72, 75])
def test_a_transposed_v_of_any_head_dim(device, dim):
    q, k, v = make_inputs(device, FP8, keys=2100, dim=dim)
    assert torch.equal(fa3.forward(q, k, fa3.transpose_v(v), causal=True), check(q, k, v, causal=True)[0])
