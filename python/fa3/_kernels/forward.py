"""Launches hopper/forward/kernel.cuh."""

import math
from typing import Any

import torch

from .._jit import tensor_map
from .._jit.launch import Launch, on_device, resident_clusters
from .call import (
    Chain,
    Division,
    FeatureInputs,
    Scales,
    Sizes,
    add_workspace,
    describe_sizes,
    pass_descales,
    pass_features,
)
from .common import FP8, addressable, cache_per_thread, ceil_div, has_whole_units, heads_first, round_up
from .forward_variant import ForwardVariant
from .plan import CLEARING_BLOCKS, plan_program, queue_bytes
from .rows import GROUP_ROWS, TILE_ROWS, WARP_ROWS, Rows, count_tiles
from .schedule import choose_cluster_size, make_schedule, section_keys
from .transpose import column_alignment

Views = tuple[tensor_map.View, tensor_map.View, tensor_map.View, tensor_map.View]
_UNDIVIDED = Division()


@cache_per_thread
def _plan(variant: ForwardVariant, device: int, division: Division, *sizes: Sizes) -> Chain | None:
    """Launches that lack only the addresses and the scales; or None, if TMA cannot follow an input's strides.

    `sizes` has the shapes of Q, K, V and the output, and then their strides.
    """
    element_bytes = tuple(
        each.itemsize for each in (variant.dtype, variant.storage, variant.storage, variant.out_dtype)
    )
    q, k, v, out = map(heads_first, sizes[:4], sizes[4:], element_bytes)
    if variant.dtype == FP8:
        v = tensor_map.View(sizes[2], sizes[6], 1)
    if not all(view.addressable and has_whole_units(view.shape[3], view.element_bytes) for view in (q, k, v)):
        return None

    features, (batch, heads, queries, _) = variant.features, q.shape
    streams = batch * heads // division.packing
    row_tiles = count_tiles(queries * division.packing, division.ragged_sequences)
    cluster_size = 1 if features.queued or features.split else choose_cluster_size(row_tiles, features.causal)
    row_tiles = ceil_div(row_tiles, cluster_size) * (1 if features.listed else division.most_parts)
    workers = resident_clusters(variant.program, device, cluster_size)
    if not features.listed or division.most_parts == 1:
        workers = min(workers, streams * row_tiles)
    launch = Launch(variant.program, device, workers * cluster_size, cluster_size)

    params = launch.params
    describe_sizes(params, division, sizes[:4], element_bytes)
    params.schedule, params.cluster_size = make_schedule(streams, row_tiles, workers), cluster_size
    params.section_keys = section_keys((variant.head_dim + variant.value_dim) * k.element_bytes, features.windowed)
    params.v_alignment = column_alignment(k.shape[2], division.ragged_sequences)
    with on_device(device):
        _encode_maps(launch, variant, (q, k, v, out))
    return _chain(launch, variant)


def _chain(launch: Launch, variant: ForwardVariant) -> Chain:
    features, params, plan, combine, queue = variant.features, launch.params, None, None, 0
    if features.queued:
        plan = launch.companion(plan_program(features.ragged, features.paged), 1 + CLEARING_BLOCKS * features.ragged)
        queue = queue_bytes(params.q_lengths.sequences * features.listed)
    if params.most_parts > 1:
        slots = None if features.listed else params.schedule.tiles
        combine = add_workspace(launch, variant.out_dtype, TILE_ROWS, variant.value_dim, params.schedule.workers, slots)
    return Chain(launch, plan, combine, queue, params.workspace.bytes)


def _encode_maps(launch: Launch, variant: ForwardVariant, views: Views) -> None:
    (q, k, v, out), params, block_keys = views, launch.params, variant.tiling.block_keys
    head_columns, value_columns = round_up(variant.head_dim, 64), round_up(variant.value_dim, 64)
    features, packing, share = variant.features, params.packing.heads, params.cluster_size

    def encode_rows(view: tensor_map.View, rows: int, columns: int) -> Any:
        if not features.packed:
            return tensor_map.encode(view, (1, rows, columns))
        box = (ceil_div(rows, packing), min(rows, packing), columns)
        return tensor_map.encode(heads_first(*view), box, 1 if features.ragged else None)  # tokens first again

    def encode_keys(view: tensor_map.View, rows: int, columns: int, key_axis: int = 2) -> Any:
        return tensor_map.encode(view, (1, rows, columns), key_axis if features.ragged and not features.paged else None)

    params.box_keys = block_keys // share
    if features.paged:  # a window's blocks start at multiples of 16
        params.box_keys = math.gcd(k.shape[2], 16 if features.windowed else block_keys)
    if not features.gathered:
        params.k = encode_keys(k, params.box_keys, head_columns)
        if variant.dtype == FP8:
            params.v = encode_keys(v, variant.value_dim // share, block_keys, 3)
        else:
            params.v = encode_keys(v, params.box_keys, value_columns)
    params.in_boxes = packing & packing - 1 == 0
    if params.in_boxes:
        params.q, params.out = encode_rows(q, GROUP_ROWS, head_columns), encode_rows(out, WARP_ROWS, value_columns)
    used = (params.in_boxes, not features.gathered, not features.gathered, params.in_boxes)
    maps = enumerate((params.q, params.k, params.v, params.out))
    launch.tensor_maps = [(index, tensor_map.handle(storage)) for index, storage in maps if used[index]]


def run_forward(
    variant: ForwardVariant,
    tensors: tuple[torch.Tensor, ...],
    lse: torch.Tensor | None,
    scales: Scales,
    division: Division = _UNDIVIDED,
    inputs: FeatureInputs | None = None,
) -> None:
    """`tensors` are Q, K, V and the output. None is empty, the last is addressable, and an FP8 V is transposed.

    Only a variant with no feature but `causal` goes without `inputs`.
    """
    q, k, v, out = tensors
    chain = _plan(
        variant,
        q.get_device(),
        division,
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
    if chain is None or (q_address | k_address | v_address) % tensor_map.ALIGNMENT:
        return run_forward(variant, (*map(addressable, tensors[:3]), out), lse, scales, division, inputs)
    params = chain.attention.params
    params.lse = None if lse is None else lse.data_ptr()
    params.score_scale, params.out_scale = scales.score, scales.out
    if variant.storage.itemsize == 1:
        pass_descales(params, scales)
    if inputs:
        pass_features(params, inputs, q, out)
        if inputs.paged:
            params.k_rows, params.v_rows = Rows.of(k), Rows.of(v)
        return chain.run(out, q_address, k_address, v_address, out.data_ptr())
    chain.attention(q_address, k_address, v_address, out.data_ptr())
