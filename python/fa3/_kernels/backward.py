"""Launches the three kernels of hopper/backward/."""

import ctypes
import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from .._jit import tensor_map
from .._jit.launch import Launch, multiprocessors, on_device
from .._jit.program import Program, make_program
from .._jit.wgmma import define_wgmma
from .call import FeatureInputs, Sizes
from .common import (
    CPP_TYPES,
    DTYPE_NAMES,
    addressable,
    cache_per_thread,
    ceil_div,
    heads_first,
    is_addressable,
    round_up,
)
from .forward_params import with_captured
from .forward_variant import Features, Hook, name_dims
from .pack_mask import MaskBits
from .rows import Lengths, Packing, Rows, count_tiles

_SECTION_BYTES = 20 * 2**20  # of Q, dO and dQ's sums, that the tiles at work share in L2
_LOG2_E = 1.4426950408889634
_COUNTER_BYTES, _TURN_BYTES = 16, 32


class Gradient(ctypes.Structure):
    _fields_ = (("rows", Rows), ("channels", ctypes.c_int32))


_FIELDS = (
    *((name, tensor_map.TensorMap) for name in ("q", "k", "v", "dout")),
    *((name, Rows) for name in ("out_rows", "dout_rows")),
    *((name, Gradient) for name in ("dq", "dk", "dv")),
    *((name, ctypes.c_void_p) for name in ("lse", "dlse", "delta", "dq_sums", "stats", "turns", "counters")),
    *((name, Lengths) for name in ("q_lengths", "k_lengths")),
    ("mask", MaskBits),
    ("packing", Packing),  # divides by the group size
    *((name, ctypes.c_float) for name in ("score_scale", "score_gain", "softcap")),
    *((name, ctypes.c_int32) for name in ("window_left", "window_right")),
    *((name, ctypes.c_uint32) for name in ("heads", "kv_heads", "group")),
    *((name, ctypes.c_uint32) for name in ("sequence_blocks", "query_blocks")),  # of one dense sequence; of one head
    # A stream is a KV head of a dense sequence, or of a whole ragged batch.
    *((name, ctypes.c_uint32) for name in ("streams", "key_tiles", "section_streams", "tail_streams")),
)


_params = functools.cache(functools.partial(with_captured, "BackwardParams", _FIELDS))


class BackwardTiling(NamedTuple):
    dim: int  # that both head dims are padded to
    block_queries: int
    stages: int = 2  # of Q and dO

    @property
    def tile_keys(self) -> int:
        return 128 if self.dim <= 128 else 64

    @property
    def shared_bytes(self) -> int:
        keys, queries = self.tile_keys * (3 if self.dim <= 128 else 2), 2 * self.stages * self.block_queries
        tiles = 2 * self.dim * (keys + queries) + 4 * self.tile_keys * self.block_queries
        return tiles + 32768 * (self.dim <= 128) + round_up(8 * self.stages * self.block_queries + 640, 1024)


_TILINGS = (BackwardTiling(64, 128), BackwardTiling(128, 64), BackwardTiling(256, 64))


@dataclasses.dataclass(frozen=True, eq=False)
class BackwardVariant:
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: Features
    slope: Hook | None  # of the score_mod
    deterministic: bool
    tiling: BackwardTiling

    @functools.cached_property
    def program(self) -> Program:
        element, tiling, features = CPP_TYPES[self.dtype], self.tiling, self.features
        hooks = [hook for hook in (features.score_mod, self.slope) if hook]
        shapes = {
            (tiling.block_queries, False, False),
            (min(tiling.dim, 128), True, False),
            (128 if tiling.dim == 128 else 64, True, True),
        }
        kind = f"{DTYPE_NAMES[self.dtype]}{features.names}{' deterministic' * self.deterministic}"
        return make_program(
            f"the {kind} backward pass for head dim {name_dims(self.head_dim, self.value_dim)}",
            "hopper/backward/kernel.cuh",
            "backward",
            _params(hooks[0].tensors if hooks else 0),
            {
                "element": element,
                "head_dim": self.head_dim,
                "value_dim": self.value_dim,
                **{name: getattr(features, name) for name in ("ragged", "paged", "softcap", "masked")},
                "score_mod": "UserScoreMod" if hooks else "void",
                "score_slope": "UserScoreSlope" if hooks else "void",
                "deterministic": self.deterministic,
                **tiling._asdict(),
            },
            threads=384,
            shared_bytes=tiling.shared_bytes,
            definitions=[
                *(define_wgmma(element, *shape) for shape in sorted(shapes)),
                *(hook.source for hook in hooks),
            ],
        )

    @property
    def passes(self) -> tuple[Program, Program]:
        """Those before and after it."""
        return _passes(self.dtype, self.tiling.dim, self.tiling.block_queries, self.features.ragged)


@functools.cache
def _passes(dtype: torch.dtype, dim: int, block_queries: int, ragged: bool) -> tuple[Program, Program]:
    def program(name: str, when: str, threads: int) -> Program:
        title = f"the pass {when} a {DTYPE_NAMES[dtype]}{' ragged' * ragged} backward up to head dim {dim}"
        options: dict[str, Any] = {
            "element": CPP_TYPES[dtype],
            "dim": dim,
            "block_queries": block_queries,
            "ragged": ragged,
        }
        header = f"hopper/backward/{name}.cuh"
        return make_program(title, header, f"{name}_backward", _params(0), options, threads=threads)

    return program("prepare", "before", 256), program("finish", "after", dim * block_queries // 32)


_shared_variant = functools.cache(BackwardVariant)


@functools.cache
def choose_backward_variant(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    features: Features,
    slope: Hook | None = None,
    deterministic: bool = False,
) -> BackwardVariant:
    """Causal masks and windows are run-time values here, and sinks act through the LSE."""
    compiled = Features(
        ragged=features.ragged, softcap=features.softcap, masked=features.masked, score_mod=features.score_mod
    )
    tiling = next(tiling for tiling in _TILINGS if tiling.dim >= max(head_dim, value_dim))
    return _shared_variant(
        dtype, round_up(head_dim, 16), round_up(value_dim, 16), compiled, slope, deterministic, tiling
    )


@cache_per_thread
def _plan(variant: BackwardVariant, device: int, ragged_sequences: int, *sizes: Sizes) -> tuple[Launch, Launch, Launch]:
    """`sizes` has the shapes of Q, K, V and dO, and then their strides."""
    (batch, queries, heads, _), (_, keys, kv_heads, _), tiling = sizes[0], sizes[1], variant.tiling
    blocks = count_tiles(queries, ragged_sequences, tiling.block_queries)
    streams, key_tiles = batch * kv_heads, count_tiles(keys, ragged_sequences, tiling.tile_keys)
    workers = min(multiprocessors(device), streams * key_tiles)
    launch = Launch(variant.program, device, workers)

    params = launch.params
    params.q_lengths, params.k_lengths = (
        Lengths(None, tokens, ragged_sequences or batch) for tokens in (queries, keys)
    )
    params.heads, params.kv_heads, params.group = heads, kv_heads, heads // kv_heads
    params.packing, params.sequence_blocks, params.query_blocks = Packing.of(params.group), blocks, batch * blocks
    params.streams, params.key_tiles = streams, key_tiles
    params.section_streams = min(max(_SECTION_BYTES // (8 * params.group * queries * tiling.dim), 1), streams)
    # The last section has enough short tiles to end together with its long ones.
    params.tail_streams = min(max(params.section_streams, ceil_div(2 * workers, key_tiles)), streams)
    rows = (tiling.block_queries, tiling.tile_keys, tiling.tile_keys, tiling.block_queries)
    with on_device(device):
        params.q, params.k, params.v, params.dout = (
            tensor_map.encode(heads_first(shape, strides, 2), (1, count, tiling.dim), 2 if ragged_sequences else None)
            for shape, strides, count in zip(sizes[:4], sizes[4:], rows, strict=True)
        )
    launch.tensor_maps = list(enumerate(map(tensor_map.handle, (params.q, params.k, params.v, params.dout))))
    prepare, finish = (launch.companion(program, heads * params.query_blocks) for program in variant.passes)
    return prepare, launch, finish


def _give_scratch(params: Any, tiling: BackwardTiling, like: torch.Tensor) -> torch.Tensor:
    blocks = params.heads * params.query_blocks
    sums, stats = blocks * tiling.block_queries * tiling.dim * 4, blocks * tiling.block_queries * 8
    scratch = like.new_empty(sums + stats + blocks * _TURN_BYTES + _COUNTER_BYTES, dtype=torch.uint8)
    params.dq_sums = scratch.data_ptr()
    params.stats = params.dq_sums + sums
    params.turns = params.stats + stats
    params.counters = params.turns + blocks * _TURN_BYTES
    return scratch


def _new_gradient(like: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
    gradient = torch.empty_like(like, memory_format=layout)
    return gradient if is_addressable(gradient) else like.new_empty(like.shape)


def run_backward(
    variant: BackwardVariant,
    tensors: tuple[torch.Tensor, ...],
    lses: tuple[torch.Tensor | None, ...],
    scale: float,
    inputs: FeatureInputs,
    layout: torch.memory_format,
) -> list[torch.Tensor]:
    """Returns dQ, dK and dV, with rows padded to 16 bytes.

    `tensors` are Q, K, V, dO and the output, none of them empty. `lses` are contiguous: the LSE, and optionally its
    gradient and where the deltas go.
    """
    *loaded, out = map(addressable, tensors)
    sizes = (*(tensor.shape for tensor in loaded), *(tensor.stride() for tensor in loaded))
    prepare, launch, finish = _plan(variant, out.get_device(), inputs.ragged.sequences if inputs.ragged else 0, *sizes)
    params, gradients = launch.params, [_new_gradient(tensor, layout) for tensor in loaded[:3]]
    params.dq, params.dk, params.dv = (Gradient(Rows.of(tensor), tensor.shape[3]) for tensor in gradients)
    params.out_rows, params.dout_rows = Rows.of(out), Rows.of(loaded[3])
    params.lse, params.dlse, params.delta = (None if tensor is None else tensor.data_ptr() for tensor in lses)
    params.score_scale, params.score_gain = scale, scale * _LOG2_E
    inputs.pass_shared(params)
    _scratch = _give_scratch(params, variant.tiling, out)  # held until the launches
    prepare()
    launch(*(tensor.data_ptr() for tensor in loaded))
    finish()
    return gradients
