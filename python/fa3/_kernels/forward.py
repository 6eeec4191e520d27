"""Launches hopper/forward/kernel.cuh."""

from typing import NamedTuple

import torch

from .._jit import tensor_map
from .._jit.launch import Launch, on_device, resident_clusters
from .common import FP8, addressable, cache_per_thread, ceil_div, heads_first
from .forward_variant import GROUP_ROWS, TILE_ROWS, WARP_ROWS, ForwardVariant, PerHead
from .schedule import choose_cluster_size, make_schedule

Sizes = tuple[int, ...]
_ABSENT = PerHead()


class Scales(NamedTuple):
    """Factors of the scores and of the output that the host knows, then the descales that only the device can read."""

    score: float
    out: float = 1.0
    q: torch.Tensor | None = None
    k: torch.Tensor | None = None
    v: torch.Tensor | None = None
    v_means: torch.Tensor | None = None  # added to the output


@cache_per_thread
def _plan(
    variant: ForwardVariant, device: int, q_shape: Sizes, k_shape: Sizes, v_shape: Sizes, *strides: Sizes
) -> Launch | None:
    """A launch that lacks only the addresses and the scales; or None, if TMA cannot follow an input's strides."""
    size, block_keys = variant.dtype.itemsize, variant.tiling.block_keys
    q_view, k_view = heads_first(q_shape, strides[0], size), heads_first(k_shape, strides[1], size)
    if variant.dtype == FP8:
        v_view, v_rows, v_columns = tensor_map.View(v_shape, strides[2], size), variant.head_dim, block_keys
    else:
        v_view, v_rows, v_columns = heads_first(v_shape, strides[2], size), block_keys, variant.head_dim
    if not (q_view.addressable and k_view.addressable and v_view.addressable):
        return None

    (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = q_shape, k_shape
    cluster_size = choose_cluster_size(ceil_div(queries, TILE_ROWS), variant.causal)
    row_tiles = ceil_div(queries, cluster_size * TILE_ROWS)
    workers = min(resident_clusters(variant.program, device, cluster_size), batch * heads * row_tiles)
    launch = Launch(variant.program, device, workers * cluster_size, cluster_size)

    params = launch.params
    params.schedule = make_schedule(batch * heads, row_tiles, workers)
    params.queries, params.keys, params.cluster_size = queries, keys, cluster_size
    params.heads, params.heads_per_kv_head = heads, heads // kv_heads

    out_view = heads_first(q_shape, strides[3], variant.out_dtype.itemsize)
    with on_device(device):
        params.q = tensor_map.encode(q_view, GROUP_ROWS, head_dim)
        params.k = tensor_map.encode(k_view, block_keys // cluster_size, head_dim)
        params.v = tensor_map.encode(v_view, v_rows // cluster_size, v_columns)
        params.out = tensor_map.encode(out_view, WARP_ROWS, head_dim)
    launch.tensor_maps = [tensor_map.handle(storage) for storage in (params.q, params.k, params.v, params.out)]
    return launch


def _describe(tensor: torch.Tensor | None) -> PerHead:
    if tensor is None:
        return _ABSENT
    return PerHead(tensor.data_ptr(), *(tensor.stride()[:2] if tensor.numel() > 1 else (0, 0)))


def run_forward(
    variant: ForwardVariant,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    scales: Scales,
) -> None:
    """No tensor is empty, `out` is addressable, and an FP8 `v` is transposed."""
    launch = _plan(variant, q.get_device(), q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), out.stride())
    q_address, k_address, v_address = q.data_ptr(), k.data_ptr(), v.data_ptr()
    if launch is None or (q_address | k_address | v_address) % tensor_map.ALIGNMENT:
        return run_forward(variant, addressable(q), addressable(k), addressable(v), out, lse, scales)
    params = launch.params
    params.lse = None if lse is None else lse.data_ptr()
    params.score_scale, params.out_scale = scales.score, scales.out
    if variant.dtype is FP8:
        params.q_descale, params.k_descale, params.v_descale, params.v_means = map(_describe, scales[2:])
    launch(q_address, k_address, v_address, out.data_ptr())
