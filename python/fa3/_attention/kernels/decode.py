"""Plans hopper/decode/kernel.cuh, for requests whose queries fill only a few rows of each KV head."""

import dataclasses
import enum
import functools
import math
from typing import Any, NamedTuple

import torch

from ..._base.dtypes import CPP_TYPES, STORAGE_NAMES, output_dtype
from ..._base.plan import PlanBuilder
from ..._base.rows import WARP_ROWS, Rows
from ..._base.sizes import MAX_SMALL_DIM, ceil_div, round_up
from ..._base.spec import Spec
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..problem import Problem
from .features import Features, name_dims
from .params import VARIABLES, fill_q_tail, fill_shared, forward_params
from .split import SLOTS_PER_WORKER, merges_wide_rows, plan_merge
from .tiles import SHARED_LIMIT

DECODE_ROWS = WARP_ROWS  # of a KV head, for each warp of a crew
# Memory does not need every multiprocessor. With a round number of them, usual batches are shared out in whole tiles.
_ROUND_BLOCKS = 16
_WIDEST_TEAM = 8
_SHORTEST_PART, _FIXED_PIECES, _MOST_FIXED_PARTS = 256, 256, 64  # keys; parts of a request, and of one tile
_LEAST_SHARES = {2: 0.4, 1: 0.5}  # of the multiprocessors, that keep memory busy, by the size of an element
_RING_BYTES, _DEEP_RING_BYTES = 128 * 1024, 192 * 1024  # of all warps
_NARROW_KEY_BYTES, _WIDE_KEY_BYTES = 256, 512  # of K and V together
_MOST_STAGES = 4
_SLICES = 4  # the warps that share the channels of large heads
# All that changes when a dense K and V grow.
KEY_FIELDS = ("k_lengths.tokens", *(f"{x}_rows.{axis}_stride" for x in "kv" for axis in ("batch", "token", "head")))


class DecodeTiling(NamedTuple):
    block_keys: int
    stages: int
    crews: int  # of a worker
    crew_warps: int = 1  # for each slice
    workers: int = 1  # of a block
    slices: int = 1

    @property
    def rows(self) -> int:
        return WARP_ROWS * self.crew_warps

    @property
    def sliced_bytes(self) -> int:
        """Through which a crew's slices add up their scores, and where the pages of its next keys land."""
        return 4 * self.block_keys * (self.slices * self.rows + _MOST_STAGES) if self.slices > 1 else 0


class Spread(enum.Enum):
    """How a block of threads shares out its warps. Of several workers, one loads while another is between tiles."""

    FEW_TILES = enum.auto()
    MANY_TILES = enum.auto()
    FIXED_PARTS = enum.auto()  # for batch invariance, where the bits must not depend on the number of tiles


def _choose_tiling(key_bytes: int, crew_warps: int, spread: Spread) -> DecodeTiling:
    """Narrow keys cost more instructions for each byte, which takes more warps."""
    is_narrow, is_wide = key_bytes <= _NARROW_KEY_BYTES, key_bytes > _WIDE_KEY_BYTES
    workers = 4 if spread == Spread.MANY_TILES and not is_wide else 1
    if crew_warps > 1:  # one stage fewer is on its way, as a stage is free only when both warps are done with it
        block_keys = 64 if is_narrow else 32
        stages = min(_DEEP_RING_BYTES // (4 * block_keys * key_bytes), _MOST_STAGES)
        return DecodeTiling(block_keys, stages, 4 // workers, crew_warps, workers)
    if spread == Spread.FIXED_PARTS and is_narrow:
        return DecodeTiling(block_keys=32, stages=3, crews=4, workers=2)
    crews = 8 if is_narrow or workers > 1 else 4  # of the block
    block_keys = 16 if is_wide or (workers > 1 and not is_narrow) else 32
    stages = min(ceil_div(_RING_BYTES, crews * block_keys * key_bytes), _MOST_STAGES)
    return DecodeTiling(block_keys, stages, crews // workers, workers=workers)


def _choose_sliced_tiling(
    key_bytes: int, itemsize: int, crew_warps: int, shares_v: bool, spread: Spread, paged: bool
) -> DecodeTiling:
    """A crew meets twice for each block. Rows that hold V too leave room for larger blocks."""
    block_keys, crews = 32 // itemsize * (2 if shares_v else crew_warps), 2 // crew_warps
    tiling = DecodeTiling(block_keys, 0, crews, crew_warps, slices=_SLICES)
    if paged and spread == Spread.MANY_TILES:
        tiling = tiling._replace(crews=1, workers=crews)
    elif paged and spread == Spread.FEW_TILES and shares_v and itemsize == 2:  # one keeps up, and has nothing to merge
        tiling = tiling._replace(crews=1)
    room = SHARED_LIMIT // (tiling.crews * tiling.workers) // 1024 * 1024 - tiling.sliced_bytes
    return tiling._replace(stages=min(room // (block_keys * key_bytes), _MOST_STAGES))


def most_crew_warps(key_bytes: int, has_large_fp8_heads: bool) -> int:
    """Each warp of a crew reads, and widens, all of its keys. Beyond this many, the other kernels are faster."""
    return 2 if key_bytes <= _WIDE_KEY_BYTES or has_large_fp8_heads else 1


def has_many_tiles(tiles_each: float, are_short: bool, crew_warps: int, key_bytes: int, is_sliced: bool) -> bool:
    """`tiles_each` is for one multiprocessor. More workers cut more of the long tiles, which then need merging."""
    pays_soon = crew_warps > 1 or key_bytes <= _NARROW_KEY_BYTES or is_sliced
    return tiles_each > (1 if are_short else 3.5 if pays_soon else 8)


def bytes_of_a_key(storage: torch.dtype, head_dim: int, value_dim: int) -> int:
    """Of K and V together, in shared memory."""
    return _row_bytes(head_dim, storage) + _row_bytes(value_dim, storage)


def _row_bytes(channels: int, storage: torch.dtype) -> int:
    return round_up(channels * storage.itemsize, 64)


@dataclasses.dataclass(frozen=True)
class DecodeVariant:
    dtype: torch.dtype  # of Q
    storage: torch.dtype
    head_dim: int
    value_dim: int
    features: Features
    tiling: DecodeTiling
    invariant: bool  # a tile's parts do not depend on the batch
    shares_v: bool = False  # V is the first channels of K
    half_output: bool = False

    @property
    def title(self) -> str:
        kind = " on ".join(dict.fromkeys(STORAGE_NAMES[dtype] for dtype in (self.dtype, self.storage)))
        kind += self.features.names + " batch-invariant" * self.invariant + " shares-v" * self.shares_v
        return f"{kind} decoding for head dim {name_dims(self.head_dim, self.value_dim)}"

    @property
    def shared_bytes(self) -> int:
        keys = self.tiling.stages * self.tiling.block_keys
        ring = keys * bytes_of_a_key(self.storage, self.head_dim, 0 if self.shares_v else self.value_dim)
        ring += self.tiling.sliced_bytes
        results = self.tiling.rows * (4 * self.value_dim + 40)
        return self.tiling.workers * self.tiling.crews * round_up(max(ring, results), 1024)

    @functools.cached_property
    def program(self) -> Program:
        features = self.features
        types = {"query": self.dtype, "storage": self.storage, "output": output_dtype(self.dtype, self.half_output)}
        return make_program(
            self.title,
            "hopper/decode/kernel.cuh",
            "decode",
            forward_params(*features.hooks, shares_v=self.shares_v),
            {
                **{name: CPP_TYPES[dtype] for name, dtype in types.items()},
                "head_dim": self.head_dim,
                "value_dim": self.value_dim,
                **features.options(forward=False),
                "block_keys": self.tiling.block_keys,
                "stages": self.tiling.stages,
                "crews": self.tiling.crews,
                "crew_warps": self.tiling.crew_warps * self.tiling.slices,
                "slices": self.tiling.slices,
                "shares_v": self.shares_v,
                "invariant": self.invariant,
                "shortest_part": _SHORTEST_PART,
                "wide_merge": merges_wide_rows(self.value_dim),
            },
            threads=32 * self.tiling.crew_warps * self.tiling.slices * self.tiling.crews * self.tiling.workers,
            shared_bytes=self.shared_bytes,
            definitions=[hook.source for hook in features.hooks],
        )


@functools.lru_cache(maxsize=512)
def choose_decode_variant(
    dtype: torch.dtype,
    storage: torch.dtype,
    head_dim: int,
    value_dim: int,
    features: Features,
    spread: Spread = Spread.FEW_TILES,
    crew_warps: int = 1,
    shares_v: bool = False,
    half_output: bool = False,
) -> DecodeVariant:
    is_sliced = max(head_dim, value_dim) > MAX_SMALL_DIM
    step = 16 * _SLICES if is_sliced else 32 // storage.itemsize
    head_dim, value_dim = round_up(head_dim, step), round_up(value_dim, step)
    key_bytes = bytes_of_a_key(storage, head_dim, 0 if shares_v else value_dim)
    if is_sliced:
        tiling = _choose_sliced_tiling(key_bytes, storage.itemsize, crew_warps, shares_v, spread, features.paged)
    else:
        tiling = _choose_tiling(key_bytes, crew_warps, spread)
    invariant = spread == Spread.FIXED_PARTS
    return DecodeVariant(dtype, storage, head_dim, value_dim, features, tiling, invariant, shares_v, half_output)


def most_fixed_parts(kv_heads: int, keys: int) -> int:
    """Enough that one request fills a GPU twice over. `keys` only spares the slots that no request could use."""
    return min(ceil_div(_FIXED_PIECES, kv_heads), _MOST_FIXED_PARTS, ceil_div(keys, _SHORTEST_PART))


class DecodeChoice(NamedTuple):
    variant: DecodeVariant
    most_parts: int  # that a tile is split into
    cluster_size: int  # above 1, each tile has a cluster, which merges its own parts
    most_queries: int  # requests with more are left to the forward kernel


def plan_decode(
    problem: Problem, choice: DecodeChoice, out: Spec, lse: Spec | None, builder: PlanBuilder
) -> tuple[Any, list[Launch]]:
    """The inputs are readable. Returns the parameters, and the kernel with any merge after it, for `launch_decode`."""
    inputs, variant, params = problem.inputs, choice.variant, choice.variant.program.params()
    fill_shared(params, problem, out, lse, inputs.group)
    if variant.shares_v:
        fill_q_tail(params, inputs, variant.value_dim)
    params.k_rows, params.v_rows = Rows.of(inputs.k), Rows.of(inputs.v)
    params.most_parts, params.cluster_size, params.decode_queries = choice[1:]
    params.least_share = _LEAST_SHARES[inputs.k.itemsize]
    if choice.cluster_size > 1:
        launches = [Launch(variant.program, inputs.batch * inputs.kv_heads * choice.cluster_size, choice.cluster_size)]
    else:
        team = math.gcd(inputs.kv_heads, _WIDEST_TEAM)
        tiling = variant.tiling
        workers = max(builder.gpu.multiprocessors // _ROUND_BLOCKS, 1) * _ROUND_BLOCKS * tiling.workers
        params.team_bits = team.bit_length() - 1
        launches = [Launch(variant.program, workers // tiling.workers)]
        if choice.most_parts > 1:
            records, rows = SLOTS_PER_WORKER * workers, min(inputs.queries * inputs.group, tiling.rows)
            slots = choice.most_parts * records if variant.invariant else records
            merge = plan_merge(params, builder, out.dtype, slots, rows, variant.value_dim)
            launches.append(merge._replace(blocks=records))
    return params, launches


def launch_decode(builder: PlanBuilder, params: Any, launches: list[Launch]) -> None:
    if launches:
        builder.launch(params, *launches, variables=VARIABLES + KEY_FIELDS)
