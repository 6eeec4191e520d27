"""Launches hopper/forward/kernel.cuh."""

from typing import Any, NamedTuple

import torch

from .._jit import tensor_map
from .._jit.launch import Launch, on_device, resident_clusters
from .common import FP8, addressable, cache_per_thread, ceil_div, has_whole_units, heads_first, round_up
from .forward_params import Captured
from .forward_variant import ForwardVariant
from .pack_mask import MaskBits
from .plan import run_plan
from .rows import GROUP_ROWS, WARP_ROWS, Lengths, Packing, PerHead, Ragged, Rows, count_tiles
from .schedule import choose_cluster_size, make_schedule, section_keys
from .transpose import column_alignment

Sizes = tuple[int, ...]
Views = tuple[tensor_map.View, tensor_map.View, tensor_map.View, tensor_map.View]


class Scales(NamedTuple):
    """Factors of the scores and of the output that the host knows, then the descales that only the device can read."""

    score: float
    out: float = 1.0
    q: torch.Tensor | None = None
    k: torch.Tensor | None = None
    v: torch.Tensor | None = None
    v_means: torch.Tensor | None = None  # added to the output


class FeatureInputs(NamedTuple):
    """What a variant's features read."""

    packing: int
    ragged: Ragged | None
    window: tuple[int, int] | None
    softcap: float
    sinks: torch.Tensor | None
    mask: MaskBits | None
    captured: tuple[torch.Tensor, ...]


@cache_per_thread
def _plan(variant: ForwardVariant, device: int, packing: int, ragged_sequences: int, *sizes: Sizes) -> Launch | None:
    """A launch that lacks only the addresses and the scales; or None, if TMA cannot follow an input's strides.

    `sizes` has the shapes of Q, K, V and the output, and then their strides.
    """
    size, features = variant.dtype.itemsize, variant.features
    q, k, v = (heads_first(sizes[index], sizes[4 + index], size) for index in range(3))
    out = heads_first(sizes[3], sizes[7], variant.out_dtype.itemsize)
    if variant.dtype == FP8:
        v = tensor_map.View(sizes[2], sizes[6], size)
    if not all(view.addressable and has_whole_units(view.shape[3], size) for view in (q, k, v)):
        return None

    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    streams, row_tiles = heads // packing, count_tiles(queries * packing, ragged_sequences)
    cluster_size = 1 if features.queued else choose_cluster_size(row_tiles, features.causal)
    row_tiles = ceil_div(row_tiles, cluster_size)
    workers = min(resident_clusters(variant.program, device, cluster_size), batch * streams * row_tiles)
    launch = Launch(variant.program, device, workers * cluster_size, cluster_size)

    params = launch.params
    params.schedule, params.cluster_size = make_schedule(batch * streams, row_tiles, workers), cluster_size
    params.q_lengths, params.k_lengths = (
        Lengths(None, tokens, ragged_sequences or batch) for tokens in (queries, keys)
    )
    params.heads, params.streams, params.streams_per_kv_head = heads, streams, streams // kv_heads
    params.packing = Packing.of(packing)
    params.q_units, params.out_units = head_dim * size // 16, out.shape[3] * out.element_bytes // 16
    params.section_keys = section_keys((variant.head_dim + variant.value_dim) * size, features.windowed)
    params.v_alignment = column_alignment(keys, ragged_sequences)
    with on_device(device):
        _encode_maps(launch, variant, (q, k, v, out))
    return launch


def _encode_maps(launch: Launch, variant: ForwardVariant, views: Views) -> None:
    (q, k, v, out), params, block_keys = views, launch.params, variant.tiling.block_keys
    head_columns, value_columns = round_up(variant.head_dim, 64), round_up(variant.value_dim, 64)
    features, packing, share = variant.features, params.packing.heads, params.cluster_size

    def encode(view: tensor_map.View, box: tensor_map.Box, token_axis: int) -> Any:
        return tensor_map.encode(view, box, token_axis if features.ragged else None)

    def encode_rows(view: tensor_map.View, rows: int, columns: int) -> Any:
        if not features.packed:
            return encode(view, (1, rows, columns), 2)
        return encode(
            heads_first(*view), (ceil_div(rows, packing), min(rows, packing), columns), 1
        )  # tokens first again

    params.k = encode(k, (1, block_keys // share, head_columns), 2)
    if variant.dtype == FP8:
        params.v = encode(v, (1, variant.value_dim // share, block_keys), 3)
    else:
        params.v = encode(v, (1, block_keys // share, value_columns), 2)
    maps = [params.k, params.v]
    params.in_boxes = packing & packing - 1 == 0
    if params.in_boxes:
        params.q, params.out = encode_rows(q, GROUP_ROWS, head_columns), encode_rows(out, WARP_ROWS, value_columns)
        maps += [params.q, params.out]
    launch.tensor_maps = [tensor_map.handle(storage) for storage in maps]


def _pass_features(params: Any, inputs: FeatureInputs) -> None:
    params.softcap = inputs.softcap
    if inputs.window:
        params.window_left, params.window_right = inputs.window
    if inputs.ragged:
        params.q_lengths.offsets = inputs.ragged.q_offsets.data_ptr()
        params.k_lengths.offsets = inputs.ragged.k_offsets.data_ptr()
    if inputs.sinks is not None:
        params.sinks = inputs.sinks.data_ptr()
    if inputs.mask is not None:
        params.mask = inputs.mask
    for index, tensor in enumerate(inputs.captured):
        setattr(params, f"captured{index}", Captured.of(tensor))


def run_forward(
    variant: ForwardVariant,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    scales: Scales,
    inputs: FeatureInputs | None = None,
) -> None:
    """No tensor is empty, `out` is addressable, and an FP8 `v` is transposed."""
    layout = (inputs.packing, inputs.ragged.sequences if inputs.ragged else 0) if inputs else (1, 0)
    launch = _plan(
        variant,
        q.get_device(),
        *layout,
        q.shape,
        k.shape,
        v.shape,
        out.shape,
        q.stride(),
        k.stride(),
        v.stride(),
        out.stride(),
    )
    q_address, k_address, v_address = q.data_ptr(), k.data_ptr(), v.data_ptr()
    if launch is None or (q_address | k_address | v_address) % tensor_map.ALIGNMENT:
        return run_forward(variant, addressable(q), addressable(k), addressable(v), out, lse, scales, inputs)
    params = launch.params
    params.lse = None if lse is None else lse.data_ptr()
    params.score_scale, params.out_scale = scales.score, scales.out
    if variant.dtype is FP8:
        params.q_descale, params.k_descale, params.v_descale, params.v_means = map(PerHead.of, scales[2:])
    if inputs:
        _pass_features(params, inputs)
        if variant.features.packed:
            params.q_rows, params.out_rows = Rows.of(q), Rows.of(out)
        if variant.features.queued:
            _queue = run_plan(params, out)  # held until the launch
    launch(k_address, v_address, q_address, out.data_ptr())
