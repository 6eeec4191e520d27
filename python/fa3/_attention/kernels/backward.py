"""Plans the three kernels of hopper/backward/."""

import ctypes
import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from ..._base.dtypes import CPP_TYPES, DTYPE_NAMES
from ..._base.plan import PlanBuilder
from ..._base.rows import Packing, Rows, count_tiles
from ..._base.sizes import ceil_div, round_up
from ..._base.spec import Spec, address_of
from ..._hooks.cpp import Hook
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..._jit.tensor_map import TensorMap
from ..._jit.wgmma import define_wgmma
from ..problem import Problem
from .features import Features, name_dims, shared_features
from .params import with_policies

_SECTION_BYTES = 20 * 2**20  # of Q, dO and dQ's sums, that the tiles at work share in L2
_LOG2_E = 1.4426950408889634
_COUNTER_BYTES, _TURN_BYTES = 16, 32


class Gradient(ctypes.Structure):
    _fields_ = (("rows", Rows), ("channels", ctypes.c_int32))


_FIELDS = (
    *((name, TensorMap) for name in ("q", "k", "v", "dout")),
    *((name, Rows) for name in ("out_rows", "dout_rows")),
    *((name, Gradient) for name in ("dq", "dk", "dv")),
    *((name, ctypes.c_void_p) for name in ("lse", "dlse", "delta", "dq_sums", "stats", "turns", "counters")),
    ("packing", Packing),  # divides by the group size
    ("score_gain", ctypes.c_float),
    *((name, ctypes.c_uint32) for name in ("heads", "kv_heads", "group")),
    *((name, ctypes.c_uint32) for name in ("sequence_blocks", "query_blocks")),  # of one dense sequence; of one head
    # A stream is a KV head of a dense sequence, or of a whole ragged batch.
    *((name, ctypes.c_uint32) for name in ("streams", "key_tiles", "section_streams", "tail_streams")),
)


_params = functools.partial(with_policies, "BackwardParams", _FIELDS)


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


@dataclasses.dataclass(frozen=True)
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
            _params(features.score_mod),
            {
                "element": element,
                "head_dim": self.head_dim,
                "value_dim": self.value_dim,
                **features.options(forward=False),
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
        return make_program(title, header, f"{name}_backward", _params(None), options, threads=threads)

    return program("prepare", "before", 256), program("finish", "after", dim * block_queries // 32)


@functools.lru_cache(maxsize=512)
def choose_backward_variant(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    features: Features,
    slope: Hook | None = None,
    deterministic: bool = False,
) -> BackwardVariant:
    tiling = next(tiling for tiling in _TILINGS if tiling.dim >= max(head_dim, value_dim))
    return BackwardVariant(
        dtype, round_up(head_dim, 16), round_up(value_dim, 16), features, slope, deterministic, tiling
    )


class Upstream(NamedTuple):
    """The forward pass's results and their gradients, as batches with tokens first."""

    dout: Spec
    out: Spec
    lse: Spec
    dlse: Spec | None


def plan_backward(
    problem: Problem, upstream: Upstream, gradients: list[Spec], delta: Spec | None, builder: PlanBuilder
) -> None:
    """The problem is prepared. Writes dQ, dK and dV, and each row's delta if there is a place for it."""
    inputs, ragged = problem.inputs, problem.sequences.ragged
    features, slope = shared_features(problem.switches()), problem.scores.slope_hook()
    variant = choose_backward_variant(
        inputs.dtype, inputs.head_dim, inputs.value_dim, features, slope, problem.deterministic
    )
    tiling, params = variant.tiling, variant.program.params()
    q, k, v, dout, out = map(builder.readable, (*inputs[:3], upstream.dout, upstream.out))

    problem.fill(params)
    params.score_gain = problem.scores.scale * _LOG2_E
    params.dq, params.dk, params.dv = (Gradient(Rows.of(x), x.shape[3]) for x in map(builder.writable, gradients))
    params.out_rows, params.dout_rows = Rows.of(out), Rows.of(dout)
    params.lse, params.delta = builder.contiguous(upstream.lse).address, address_of(delta)
    params.dlse = upstream.dlse and builder.contiguous(upstream.dlse).address
    workers = _divide_work(params, problem, tiling, builder.gpu.multiprocessors)
    blocks = inputs.heads * params.query_blocks
    params.dq_sums = builder.scratch((blocks, tiling.block_queries, tiling.dim), torch.float32).address
    params.stats = builder.scratch((blocks, 2, tiling.block_queries), torch.float32).address
    params.turns = builder.scratch((blocks, _TURN_BYTES)).address
    params.counters = builder.scratch((_COUNTER_BYTES,)).address

    def describe(spec: Spec, rows: int) -> Any:
        return spec.transpose(1, 2).tensor_map((1, rows, tiling.dim), 2 if ragged else None)

    prepare, finish = (Launch(program, blocks) for program in variant.passes)
    maps = {"q": describe(q, tiling.block_queries), "dout": describe(dout, tiling.block_queries)}
    maps |= {"k": describe(k, tiling.tile_keys), "v": describe(v, tiling.tile_keys)}
    builder.launch(params, prepare, Launch(variant.program, workers), finish, **maps)


def _divide_work(params: Any, problem: Problem, tiling: BackwardTiling, multiprocessors: int) -> int:
    """Returns the number of workers."""
    inputs, ragged_count = problem.inputs, problem.sequences.ragged_count
    blocks = count_tiles(inputs.queries, ragged_count, tiling.block_queries)
    streams, key_tiles = inputs.batch * inputs.kv_heads, count_tiles(inputs.keys, ragged_count, tiling.tile_keys)
    workers = min(multiprocessors, streams * key_tiles)
    params.heads, params.kv_heads, params.group = inputs.heads, inputs.kv_heads, inputs.group
    params.packing, params.sequence_blocks, params.query_blocks = (
        Packing.of(inputs.group),
        blocks,
        inputs.batch * blocks,
    )
    params.streams, params.key_tiles = streams, key_tiles
    params.section_streams = min(max(_SECTION_BYTES // (8 * inputs.group * inputs.queries * tiling.dim), 1), streams)
    # The last section has enough short tiles to end together with its long ones.
    params.tail_streams = min(max(params.section_streams, ceil_div(2 * workers, key_tiles)), streams)
    return workers
