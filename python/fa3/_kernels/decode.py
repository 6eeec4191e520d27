"""Launches hopper/decode/kernel.cuh."""

import dataclasses
import functools
import math
from typing import NamedTuple

import torch

from .._jit.launch import Launch, multiprocessors
from .._jit.program import Program, make_program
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
from .common import CPP_TYPES, STORAGE_NAMES, addressable, cache_per_thread, output_dtype, round_up
from .forward_params import forward_params
from .forward_variant import Features, name_dims
from .rows import Rows

DECODE_ROWS = 16
_WIDEST_TEAM = 8
_RING_BYTES = 128 * 1024  # of all warps


class DecodeTiling(NamedTuple):
    block_keys: int
    stages: int
    warps: int


def _choose_tiling(key_bytes: int) -> DecodeTiling:
    """`key_bytes` counts K and V. Short rows cost more instructions for each byte, which takes more warps."""
    block_keys, warps = 32 if key_bytes <= 512 else 16, 8 if key_bytes <= 256 else 4
    return DecodeTiling(block_keys, min(-(-_RING_BYTES // (warps * block_keys * key_bytes)), 4), warps)


def _row_bytes(channels: int, storage: torch.dtype) -> int:
    return round_up(channels * storage.itemsize, 64)


@dataclasses.dataclass(frozen=True, eq=False)
class DecodeVariant:
    dtype: torch.dtype  # of Q
    storage: torch.dtype
    head_dim: int
    value_dim: int
    features: Features
    tiling: DecodeTiling

    @property
    def title(self) -> str:
        kind = " on ".join(dict.fromkeys(STORAGE_NAMES[dtype] for dtype in (self.dtype, self.storage)))
        return f"{kind}{self.features.names} decoding for head dim {name_dims(self.head_dim, self.value_dim)}"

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
            forward_params(hook.tensors if hook else 0),
            {
                **{name: CPP_TYPES[dtype] for name, dtype in types.items()},
                "head_dim": self.head_dim,
                "value_dim": self.value_dim,
                **{name: getattr(features, name) for name in ("ragged", "paged", "softcap", "masked")},
                "score_mod": "UserScoreMod" if hook else "void",
                "block_keys": self.tiling.block_keys,
                "stages": self.tiling.stages,
            },
            threads=32 * self.tiling.warps,
            shared_bytes=self.shared_bytes,
            definitions=[hook.source if hook else ""],
        )


_shared_variant = functools.cache(DecodeVariant)


@functools.cache
def choose_decode_variant(
    dtype: torch.dtype, storage: torch.dtype, head_dim: int, value_dim: int, features: Features
) -> DecodeVariant:
    """Causal masks, windows and sinks are run-time values here."""
    head_dim, value_dim = (round_up(dim, 32 // storage.itemsize) for dim in (head_dim, value_dim))
    compiled = features._replace(causal=False, windowed=False, packed=False, sinks=False, split=False, gathered=False)
    tiling = _choose_tiling(_row_bytes(head_dim, storage) + _row_bytes(value_dim, storage))
    return _shared_variant(dtype, storage, head_dim, value_dim, compiled, tiling)


@cache_per_thread
def _plan(variant: DecodeVariant, device: int, division: Division, *shapes: Sizes) -> Chain:
    team = math.gcd(shapes[1][2], _WIDEST_TEAM)
    workers = max(multiprocessors(device) // team, 1) * team
    launch, out_dtype = Launch(variant.program, device, workers), output_dtype(variant.dtype)
    sizes = tuple(dtype.itemsize for dtype in (variant.dtype, variant.storage, variant.storage, out_dtype))
    describe_sizes(launch.params, division, shapes, sizes)
    launch.params.team_bits = team.bit_length() - 1
    if division.most_parts == 1:
        return Chain(launch)
    combine = add_workspace(launch, out_dtype, DECODE_ROWS, variant.value_dim, workers)
    return Chain(launch, combine=combine, workspace_bytes=launch.params.workspace.bytes)


def run_decode(
    variant: DecodeVariant,
    tensors: tuple[torch.Tensor, ...],
    lse: torch.Tensor | None,
    scales: Scales,
    division: Division,
    inputs: FeatureInputs,
) -> None:
    """`tensors` are Q, K, V and the output. None is empty, and the last is addressable."""
    q, k, v, out = *map(addressable, tensors[:3]), tensors[3]
    chain = _plan(variant, q.get_device(), division, q.shape, k.shape, v.shape, out.shape)
    params = chain.attention.params
    params.k_rows, params.v_rows = Rows.of(k), Rows.of(v)
    params.lse = None if lse is None else lse.data_ptr()
    params.score_scale, params.out_scale = scales.score, scales.out
    if k.itemsize == 1:
        pass_descales(params, scales)
    pass_features(params, inputs, q, out)
    chain.run(out)
