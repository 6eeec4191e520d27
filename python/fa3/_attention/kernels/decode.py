"""Plans hopper/decode/kernel.cuh, for requests whose queries fill only a few rows of each KV head."""

import dataclasses
import functools
import math
from typing import NamedTuple

import torch

from ..._base.dtypes import CPP_TYPES, STORAGE_NAMES, output_dtype
from ..._base.plan import PlanBuilder
from ..._base.rows import Rows
from ..._base.sizes import ceil_div, round_up
from ..._base.spec import Spec
from ..._jit.kernel import Launch
from ..._jit.program import Program, make_program
from ..problem import Problem
from .features import Features, name_dims
from .params import SCALE_FIELDS, fill_shared, forward_params
from .split import SLOTS_PER_WORKER, plan_merge

DECODE_ROWS = 16
_WIDEST_TEAM = 8
_SHORTEST_PART, _FIXED_PIECES, _MOST_FIXED_PARTS = 256, 256, 64  # keys; parts of a request, and of one tile
_RING_BYTES = 128 * 1024  # of all warps
_PAIRED_RING_BYTES = 80 * 1024  # so much that no third block fits, as some multiprocessors would then get too few
# All that changes when a dense K and V grow.
KEY_FIELDS = ("k_lengths.tokens", *(f"{x}_rows.{axis}_stride" for x in "kv" for axis in ("batch", "token", "head")))


class DecodeTiling(NamedTuple):
    block_keys: int
    stages: int
    warps: int
    resident_blocks: int = 1


def _choose_tiling(key_bytes: int, short_tiles: bool) -> DecodeTiling:
    """`key_bytes` counts K and V. Short rows cost more instructions for each byte, which takes more warps."""
    block_keys, warps = 32 if key_bytes <= 512 else 16, 8 if key_bytes <= 256 else 4
    if short_tiles and key_bytes <= 512:  # of two blocks, one loads while the other is between tiles
        block_keys = 16 if key_bytes > 256 else 32
        return DecodeTiling(block_keys, ceil_div(_PAIRED_RING_BYTES, 4 * block_keys * key_bytes), 4, 2)
    return DecodeTiling(block_keys, min(ceil_div(_RING_BYTES, warps * block_keys * key_bytes), 4), warps)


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

    @property
    def title(self) -> str:
        kind = " on ".join(dict.fromkeys(STORAGE_NAMES[dtype] for dtype in (self.dtype, self.storage)))
        kind += self.features.names + " batch-invariant" * self.invariant
        return f"{kind} decoding for head dim {name_dims(self.head_dim, self.value_dim)}"

    @property
    def shared_bytes(self) -> int:
        keys = self.tiling.stages * self.tiling.block_keys
        ring = keys * (_row_bytes(self.head_dim, self.storage) + _row_bytes(self.value_dim, self.storage))
        results = DECODE_ROWS * (4 * self.value_dim + 40)
        return self.tiling.warps * round_up(max(ring, results), 1024)

    @functools.cached_property
    def program(self) -> Program:
        features, hook = self.features, self.features.score_mod
        types = {"query": self.dtype, "storage": self.storage, "output": output_dtype(self.dtype)}
        return make_program(
            self.title,
            "hopper/decode/kernel.cuh",
            "decode",
            forward_params(hook),
            {
                **{name: CPP_TYPES[dtype] for name, dtype in types.items()},
                "head_dim": self.head_dim,
                "value_dim": self.value_dim,
                **features.options(forward=False),
                "block_keys": self.tiling.block_keys,
                "stages": self.tiling.stages,
                "invariant": self.invariant,
                "shortest_part": _SHORTEST_PART,
            },
            threads=32 * self.tiling.warps,
            shared_bytes=self.shared_bytes,
            definitions=[hook.source if hook else ""],
        )


@functools.lru_cache(maxsize=512)
def choose_decode_variant(
    dtype: torch.dtype,
    storage: torch.dtype,
    head_dim: int,
    value_dim: int,
    features: Features,
    invariant: bool = False,
    short_tiles: bool = False,
) -> DecodeVariant:
    head_dim, value_dim = (round_up(dim, 32 // storage.itemsize) for dim in (head_dim, value_dim))
    tiling = _choose_tiling(_row_bytes(head_dim, storage) + _row_bytes(value_dim, storage), short_tiles)
    return DecodeVariant(dtype, storage, head_dim, value_dim, features, tiling, invariant)


def most_fixed_parts(kv_heads: int, keys: int) -> int:
    """Enough that one request fills a GPU twice over. `keys` only spares the slots that no request could use."""
    return min(ceil_div(_FIXED_PIECES, kv_heads), _MOST_FIXED_PARTS, ceil_div(keys, _SHORTEST_PART))


class DecodeChoice(NamedTuple):
    variant: DecodeVariant
    most_parts: int  # that a tile is split into
    cluster_size: int  # above 1, each tile has a cluster, which merges its own parts
    most_queries: int  # requests with more are left to the forward kernel


def plan_decode(problem: Problem, choice: DecodeChoice, out: Spec, lse: Spec | None, builder: PlanBuilder) -> None:
    """The inputs are readable."""
    inputs, variant, params = problem.inputs, choice.variant, choice.variant.program.params()
    fill_shared(params, problem, out, lse, inputs.group)
    params.k_rows, params.v_rows = Rows.of(inputs.k), Rows.of(inputs.v)
    params.most_parts, params.cluster_size, params.decode_queries = choice[1:]
    if choice.cluster_size > 1:
        launches = [Launch(variant.program, inputs.batch * inputs.kv_heads * choice.cluster_size, choice.cluster_size)]
    else:
        team = math.gcd(inputs.kv_heads, _WIDEST_TEAM)
        workers = max(builder.gpu.multiprocessors * variant.tiling.resident_blocks // team, 1) * team
        params.team_bits = team.bit_length() - 1
        launches = [Launch(variant.program, workers)]
        if choice.most_parts > 1:
            records, rows = SLOTS_PER_WORKER * workers, min(inputs.queries * inputs.group, DECODE_ROWS)
            slots = choice.most_parts * records if variant.invariant else records
            merge = plan_merge(params, builder, out.dtype, slots, rows, variant.value_dim)
            launches.append(merge._replace(blocks=records))
    builder.launch(params, *launches, variables=SCALE_FIELDS + KEY_FIELDS)
