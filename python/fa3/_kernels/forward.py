"""Launches hopper/forward/kernel.cuh."""

from typing import NamedTuple

import torch

from .._jit import tensor_map
from .._jit.launch import Launch, on_device, resident_clusters
from .common import FP8, addressable, cache_per_thread, ceil_div, heads_first
from .forward_variant import GROUP_ROWS, TILE_ROWS, WARP_ROWS, ForwardVariant, PerHead
from .schedule import choose_cluster_size, make_schedule

Sizes = tuple[int, ...]


class Scales(NamedTuple):
    """Factors of the scores and of the output that the host knows, then the descales that only the device can read."""

    score: float
    out: float = 1.0
    q: torch.Tensor | None = None
    k: torch.Tensor | None = None
    v: torch.Tensor | None = None
    v_means: torch.Tensor | None = None  # added to the output


class _Plan:
    """A launch for one set of shapes and strides, which lacks only the addresses and the scales."""

    def __init__(
        self,
        variant: ForwardVariant,
        device: int,
        q_shape: Sizes,
        k_shape: Sizes,
        v_shape: Sizes,
        strides: tuple[Sizes, Sizes, Sizes, Sizes],
    ) -> None:
        (batch, queries, heads, head_dim), (_, keys, kv_heads, _) = q_shape, k_shape
        cluster_size = choose_cluster_size(ceil_div(queries, TILE_ROWS), variant.causal)
        row_tiles = ceil_div(queries, cluster_size * TILE_ROWS)
        workers = min(resident_clusters(variant.program, device, cluster_size), batch * heads * row_tiles)
        self.launch = Launch(variant.program, device, workers * cluster_size, cluster_size)

        params = self.launch.params
        params.schedule = make_schedule(batch * heads, row_tiles, workers)
        params.queries, params.keys, params.cluster_size = queries, keys, cluster_size
        params.heads, params.heads_per_kv_head = heads, heads // kv_heads

        size, block_keys = variant.dtype.itemsize, variant.tiling.block_keys
        q_strides, k_strides, v_strides, out_strides = strides
        with on_device(device):
            params.q = tensor_map.encode(heads_first(q_shape, q_strides, size), GROUP_ROWS, head_dim)
            params.k = tensor_map.encode(heads_first(k_shape, k_strides, size), block_keys // cluster_size, head_dim)
            if variant.dtype == FP8:
                v_view, v_rows, v_columns = tensor_map.View(v_shape, v_strides, size), head_dim, block_keys
            else:
                v_view, v_rows, v_columns = heads_first(v_shape, v_strides, size), block_keys, head_dim
            params.v = tensor_map.encode(v_view, v_rows // cluster_size, v_columns)
            out_view = heads_first(q_shape, out_strides, variant.out_dtype.itemsize)
            params.out = tensor_map.encode(out_view, WARP_ROWS, head_dim)
        self.slots = [tensor_map.Slot(storage) for storage in (params.q, params.k, params.v, params.out)]


_plan = cache_per_thread(_Plan)


def _describe(tensor: torch.Tensor | None) -> PerHead:
    if tensor is None:
        return PerHead()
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
    q, k, v = addressable(q), addressable(k), addressable(v)
    strides = (q.stride(), k.stride(), v.stride(), out.stride())
    plan = _plan(variant, q.get_device(), q.shape, k.shape, v.shape, strides)
    params = plan.launch.params
    params.lse = None if lse is None else lse.data_ptr()
    params.score_scale, params.out_scale = scales.score, scales.out
    if variant.dtype == FP8:
        params.q_descale, params.k_descale, params.v_descale, params.v_means = map(_describe, scales[2:])
    plan.launch(*zip(plan.slots, (q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr()), strict=True))
