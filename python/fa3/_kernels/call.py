"""What the forward and the decode launchers share: a call's inputs, and the chain of kernels that reads them."""

import functools
from typing import Any, NamedTuple

import torch

from .._jit.launch import Launch
from .._jit.program import Program, make_program
from .common import CPP_TYPES
from .forward_params import Captured, forward_params
from .pack_mask import MaskBits
from .parts import SLOTS_PER_WORKER, WorkspaceLayout
from .rows import Lengths, Packing, Paged, Pages, PerHead, Ragged, Rows

Sizes = tuple[int, ...]


class Scales(NamedTuple):
    """Factors of the scores and of the output that the host knows, then the descales that only the device can read."""

    score: float
    out: float = 1.0
    q: torch.Tensor | None = None
    k: torch.Tensor | None = None
    v: torch.Tensor | None = None
    v_means: torch.Tensor | None = None  # added to the output


class Division(NamedTuple):
    """How a call's work is divided. With the tensors' shapes and strides it fixes the launches."""

    packing: int = 1
    ragged_sequences: int = 0
    capacity: int = 0  # of a row of the page table, in keys
    most_parts: int = 1  # that a tile is split into; the forward kernel takes just so many in a dense batch
    decode_queries: int = 0  # requests with at most so many are the decode kernel's, and the others the forward's


class FeatureInputs(NamedTuple):
    """What a variant's features read."""

    ragged: Ragged | None
    paged: Paged | None
    window: tuple[int, int]  # which covers causal
    softcap: float
    sinks: torch.Tensor | None
    mask: MaskBits | None
    captured: tuple[torch.Tensor, ...]

    def pass_shared(self, params: Any) -> None:
        """What the forward and the backward pass both read."""
        params.softcap, (params.window_left, params.window_right) = self.softcap, self.window
        if self.ragged:
            params.q_lengths.offsets = self.ragged.q_offsets.data_ptr()
            params.k_lengths.offsets = self.ragged.k_offsets.data_ptr()
        if self.mask is not None:
            params.mask = self.mask
        for index, tensor in enumerate(self.captured):
            setattr(params, f"captured{index}", Captured.of(tensor))


class Chain(NamedTuple):
    """Launches that share their parameters. Their scratch memory holds the tile queue, and after it the workspace."""

    attention: Launch
    plan: Launch | None = None
    combine: Launch | None = None
    queue_bytes: int = 0
    workspace_bytes: int = 0

    def run(self, like: torch.Tensor, *addresses: int) -> None:
        if size := self.queue_bytes + self.workspace_bytes:
            scratch, params = like.new_empty(size, dtype=torch.uint8), self.attention.params
            params.queue = scratch.data_ptr()
            params.workspace.data = params.queue + self.queue_bytes
        if self.plan:
            self.plan()
        self.attention(*addresses)
        if self.combine:
            self.combine()


def describe_sizes(params: Any, division: Division, shapes: tuple[Sizes, ...], element_bytes: Sizes) -> None:
    """`shapes` and `element_bytes` are those of Q, K, V and the output."""
    (batch, queries, heads, _), (pages, keys, kv_heads, _) = shapes[:2]
    sequences = division.ragged_sequences or batch
    params.q_lengths = Lengths(None, queries, sequences)
    params.k_lengths = Lengths(None, division.capacity or keys, sequences)
    params.pages = Pages.of(pages, keys)
    params.heads, params.packing = heads, Packing.of(division.packing)
    params.streams = heads // division.packing
    params.streams_per_kv_head = params.streams // kv_heads
    params.q_units, params.k_units, params.v_units, params.out_units = (
        shape[3] * size // 16 for shape, size in zip(shapes, element_bytes, strict=True)
    )
    params.most_parts, params.decode_queries = division.most_parts, division.decode_queries


@functools.cache
def combine_program(out_dtype: torch.dtype, few_rows: bool) -> Program:
    title, options = f"the merge of {'few' if few_rows else 'many'} split rows", {"output": CPP_TYPES[out_dtype]}
    return make_program(
        title, "hopper/split/combine.cuh", "combine", forward_params(0), options, threads=128 if few_rows else 512
    )


def add_workspace(
    attention: Launch, out_dtype: torch.dtype, rows: int, value_dim: int, workers: int, slots: int | None = None
) -> Launch:
    """Returns the launch that merges the parts."""
    slots = slots or SLOTS_PER_WORKER * workers
    attention.params.workspace = WorkspaceLayout(None, slots, rows, value_dim // 4)
    return attention.companion(combine_program(out_dtype, rows <= 16), slots)


def pass_descales(params: Any, scales: Scales) -> None:
    params.q_descale, params.k_descale, params.v_descale, params.v_means = map(PerHead.of, scales[2:])


def pass_features(params: Any, inputs: FeatureInputs, q: torch.Tensor, out: torch.Tensor) -> None:
    params.q_rows, params.out_rows = Rows.of(q), Rows.of(out)
    params.sinks = None if inputs.sinks is None else inputs.sinks.data_ptr()
    inputs.pass_shared(params)
    if inputs.paged:
        params.k_lengths.offsets = inputs.paged.lengths.data_ptr()
        params.pages.table, params.pages.row_stride = inputs.paged.table.data_ptr(), inputs.paged.table.stride(0)
