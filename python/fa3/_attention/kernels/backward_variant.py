"""The programs of hopper/backward/: how they tile a problem, and what they are passed."""

import ctypes
import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from ..._base.dtypes import CPP_TYPES, DTYPE_NAMES
from ..._base.rows import TILE_ROWS, Packing, Rows
from ..._base.sizes import round_up
from ..._hooks.cpp import Hook
from ..._jit.program import Program, make_program
from ..._jit.tensor_map import TensorMap
from ..._jit.wgmma import define_wgmma
from .features import Features, name_dims
from .params import with_policies

PASS_THREADS, ROW_TERMS_KEYS = 256, 64
_PIECE_BYTES, _BOOKKEEPING_BYTES, _MOST_SHARED_BYTES = 4096, 944, 227 * 1024


class Gradient(ctypes.Structure):
    _fields_ = (("rows", Rows), ("channels", ctypes.c_int32))


class Phase(ctypes.Structure):
    """Streams whose tiles are all divided into as many parts. See hopper/backward/schedule.cuh."""

    _fields_ = tuple((name, ctypes.c_uint32) for name in ("first_stream", "parts", "strands", "section"))


_FIELDS = (
    *((name, TensorMap) for name in ("q", "k", "v", "dout")),
    *(
        (name, Rows) for name in ("out_rows", "dout_rows", "q_rows", "k_rows", "v_rows")
    ),  # the last three for short ones
    *((name, Gradient) for name in ("dq", "dk", "dv")),
    *((name, ctypes.c_void_p) for name in ("lse", "dlse", "delta", "exact_delta")),
    *((name, ctypes.c_void_p) for name in ("dq_sums", "tile_sums", "stats", "counters")),
    ("packing", Packing),  # divides by the group size
    ("score_gain", ctypes.c_float),
    *((name, ctypes.c_uint32) for name in ("heads", "kv_heads", "group")),
    *((name, ctypes.c_uint32) for name in ("sequence_blocks", "query_blocks")),  # of one dense sequence; of one head
    ("phases", Phase * 2),
    ("key_tiles", ctypes.c_uint32),  # of a stream
    # The first stream whose tiles are divided, how many tiles are, and how many sums of dK and dV each has.
    *((name, ctypes.c_uint32) for name in ("first_divided", "divided_tiles", "tile_slots")),
    ("mirrored_streams", ctypes.c_uint32),  # the first so many
    ("starts_cleared", ctypes.c_uint32),  # whether the sums of dQ do
)

backward_params = functools.partial(with_policies, "BackwardParams", _FIELDS)


class Buffers(NamedTuple):
    """In shared memory."""

    dq_trails: bool  # by one visit, which takes a second tile of scores
    q_stages: int
    dout_stages: int


class BackwardTiling(NamedTuple):
    head_dim: int  # the channels that are multiplied
    value_dim: int
    block_queries: int
    tile_keys: int

    @property
    def wide(self) -> bool:
        return max(self.head_dim, self.value_dim) > 128

    @property
    def padded_dims(self) -> tuple[int, int]:
        """As they lie in shared memory."""
        unit = 64 if self.wide else 32
        return round_up(self.head_dim, unit), round_up(self.value_dim, unit)

    @property
    def dq_channels(self) -> int:
        """In the sums."""
        return self.padded_dims[0] if self.wide else self.head_dim

    @property
    def stats_bytes(self) -> int:
        return 8 * self.block_queries + 16

    @property
    def pieces(self) -> int:
        """Of a tile's sums of dK and dV."""
        return self.tile_keys * (sum(self.padded_dims) if self.wide else self.head_dim + self.value_dim) // 1024

    @property
    def tile_sums_bytes(self) -> int:
        return self.pieces * _PIECE_BYTES

    def shared_bytes(self, buffers: Buffers) -> int:
        (dim, value_dim), queries, keys = self.padded_dims, self.block_queries, self.tile_keys
        score_tiles = 1 + buffers.dq_trails
        elements = keys * (dim * (1 if self.wide else 2) + value_dim + score_tiles * queries)
        elements += queries * (buffers.q_stages * dim + buffers.dout_stages * value_dim)
        dq_bytes = 4 * queries * (128 if self.wide else self.head_dim)
        return 2 * elements + dq_bytes + round_up(buffers.q_stages * self.stats_bytes + _BOOKKEEPING_BYTES, 1024)

    @property
    def options(self) -> dict[str, Any]:
        return self._asdict() | {"wide": self.wide}


def choose_tiling(head_dim: int, value_dim: int, features: Features) -> BackwardTiling:
    dims = round_up(head_dim, 16), round_up(value_dim, 16)
    if max(dims) <= 128:
        return BackwardTiling(*dims, 128 if max(dims) <= 64 and features.bias != torch.float32 else 64, 128)
    # The wide kernel is bound by the traffic of each visit, so a tile has as many keys as the registers hold. A mask is
    # summarised by 64 keys, and slopes, a bias or dropout's bits take registers too.
    keys = 80 if max(dims) > 192 else 112 if dims[1] <= 128 else 96
    if features.masked:
        keys = 64
    elif features.transforms or features.dropout:
        keys -= 16
    return BackwardTiling(*dims, 64, keys)


@dataclasses.dataclass(frozen=True)
class BackwardVariant:
    dtype: torch.dtype
    tiling: BackwardTiling
    features: Features
    slope: Hook | None  # of the score_mod
    deterministic: bool

    @property
    def buffers(self) -> Buffers:
        if not self.tiling.wide:  # with three stages the consumers look ahead, for which larger blocks lack registers
            stages = 3 if 64 < max(self.tiling[:2]) <= 96 else 2
            return Buffers(True, stages, stages)
        # The most that fit. With slopes or dropout, a second kind of weights takes the place of the score
        # gradients that a trailing dQ would need.
        may_trail = not (self.features.has_slope or self.features.dropout)
        choices = (Buffers(trails, 2, stages) for trails in (may_trail, False) for stages in (2, 1))
        return next(each for each in choices if self.tiling.shared_bytes(each) <= _MOST_SHARED_BYTES)

    @functools.cached_property
    def program(self) -> Program:
        element, tiling, hooks = CPP_TYPES[self.dtype], self.tiling, self.features.hooks
        if tiling.wide:
            shapes = {(tiling.tile_keys, False, False), (tiling.tile_keys, False, True), (64, True, True)}
        else:
            shapes = {(tiling.block_queries, False, False), (tiling.head_dim, True, True)}
            shapes |= {(tiling.head_dim, True, False), (tiling.value_dim, True, False)}
        own = {"score_slope": "UserScoreSlope" if self.slope else "void", "deterministic": self.deterministic}
        return make_program(
            f"the {self._kind}{' deterministic' * self.deterministic} backward pass for head dim {self._dims}",
            "hopper/backward/kernel.cuh",
            "backward",
            backward_params(*hooks),
            self._options | own | tiling.options | self.buffers._asdict(),
            threads=384,
            shared_bytes=tiling.shared_bytes(self.buffers),
            definitions=[
                *(define_wgmma(element, *shape) for shape in sorted(shapes)),
                *(each.source for each in (*hooks, self.slope) if each),
            ],
        )

    @functools.cached_property
    def row_terms(self) -> Program:
        hooks, row_bytes = self.features.hooks, 2 * sum(self.tiling.padded_dims)
        stages = 1 if row_bytes > 768 else 2
        own = {
            "head_dim": self.tiling.head_dim,
            "value_dim": self.tiling.value_dim,
            "stages": stages,
            "bias_in_squares": False,
        }
        return make_program(
            f"the {self._kind} row terms for head dim {self._dims}",
            "hopper/backward/row_terms.cuh",
            "row_terms",
            backward_params(*hooks),
            self._options | own,
            threads=288,
            shared_bytes=row_bytes * (TILE_ROWS + stages * ROW_TERMS_KEYS) + 1024,
            definitions=[define_wgmma(CPP_TYPES[self.dtype], ROW_TERMS_KEYS, False), *(hook.source for hook in hooks)],
        )

    @property
    def passes(self) -> tuple[Program, Program]:
        """Those before and after it."""
        return surrounding_passes(self.dtype, self.tiling, self.features.ragged)

    @property
    def _kind(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}{self.features.names}"

    @property
    def _dims(self) -> str:
        return name_dims(*self.tiling[:2])

    @property
    def _options(self) -> dict[str, Any]:
        padded = dict(zip(("padded_head_dim", "padded_value_dim"), self.tiling.padded_dims, strict=True))
        return {"element": CPP_TYPES[self.dtype], **self.features.options(forward=False), **padded}


@functools.lru_cache(maxsize=512)
def surrounding_passes(dtype: torch.dtype, tiling: BackwardTiling, ragged: bool) -> tuple[Program, Program]:
    def program(name: str, when: str) -> Program:
        kind, dims = f"{DTYPE_NAMES[dtype]}{' ragged' * ragged}", name_dims(*tiling[:2])
        title = f"the pass {when} a {kind} backward in tiles of {tiling.tile_keys} keys for head dim {dims}"
        options = {"element": CPP_TYPES[dtype], "ragged": ragged, **tiling.options}
        header = f"hopper/backward/{name}.cuh"
        return make_program(title, header, f"{name}_backward", backward_params(), options, threads=PASS_THREADS)

    return program("prepare", "before"), program("finish", "after")


@functools.lru_cache(maxsize=512)
def choose_backward_variant(
    dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    features: Features,
    slope: Hook | None = None,
    deterministic: bool = False,
) -> BackwardVariant:
    return BackwardVariant(dtype, choose_tiling(head_dim, value_dim, features), features, slope, deterministic)
