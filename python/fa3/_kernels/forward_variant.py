"""What is fixed when a forward kernel is compiled."""

import dataclasses
import functools
from typing import NamedTuple

import torch

from .._jit.program import Program, make_program
from .._jit.wgmma import define_wgmma
from .common import CPP_TYPES, DTYPE_NAMES, FP8, output_dtype, round_up
from .forward_params import forward_params
from .quantize import rotated_dim
from .rows import GROUP_ROWS
from .tiles import Tiling, choose_tiling, shared_bytes


class Hook(NamedTuple):
    """A score_mod as the C++ of `struct UserScoreMod`, and how many tensors it reads."""

    source: str
    tensors: int
    heavy: bool  # it needs more registers than a tiling leaves


class Features(NamedTuple):
    causal: bool = False
    windowed: bool = False  # which covers causal
    ragged: bool = False
    packed: bool = False  # several heads may share the rows of a tile; always, in a ragged batch
    softcap: bool = False
    sinks: bool = False
    masked: bool = False
    score_mod: Hook | None = None

    @property
    def queued(self) -> bool:
        """Whether tiles are claimed at run time, because their costs have no closed form."""
        return self.windowed or self.ragged or self.masked


PLAIN = Features()


@dataclasses.dataclass(frozen=True, eq=False)  # made once by `choose_variant`, so identity is the quick way to compare
class ForwardVariant:
    dtype: torch.dtype
    out_dtype: torch.dtype
    head_dim: int  # as the tensor cores multiply it
    value_dim: int
    features: Features
    tiling: Tiling
    quantized: bool  # the inputs come from the quantiser
    fast_softmax: bool

    @property
    def title(self) -> str:
        kind = f"{DTYPE_NAMES[self.out_dtype]}-to-fp8" if self.quantized else DTYPE_NAMES[self.dtype]
        flags = self.features._asdict() | {"fast_softmax": self.fast_softmax}
        flags["packed"] &= not self.features.ragged
        options = "".join(f" {name.replace('_', '-')}" for name, present in flags.items() if present)
        dims = self.head_dim if self.head_dim == self.value_dim else f"{self.head_dim}/{self.value_dim}"
        return f"{kind}{options} attention for head dim {dims}"

    @property
    def shared_bytes(self) -> int:
        return shared_bytes(self.tiling, self.dtype.itemsize, self.head_dim, self.value_dim)

    @functools.cached_property
    def program(self) -> Program:
        element, tiling, hook = CPP_TYPES[self.dtype], self.tiling, self.features.score_mod
        # The widths that first_step_fitted and narrow_last_step in hopper/forward/mainloop.cuh can take.
        widths = (*range(tiling.narrow_keys, tiling.block_keys, GROUP_ROWS), tiling.block_keys)
        widths += (tiling.block_keys // 2,) * self.features.windowed
        shapes = {(width, False) for width in widths} | {(self.value_dim + 8 * tiling.mma_sum, self.dtype != FP8)}
        return make_program(
            self.title,
            "hopper/forward/kernel.cuh",
            "forward",
            forward_params(hook.tensors if hook else 0),
            {
                "element": element,
                "output": CPP_TYPES[self.out_dtype],
                "head_dim": self.head_dim,
                "value_dim": self.value_dim,
                "quantized": self.quantized,
                "fast_softmax": self.fast_softmax,
                **self.features._asdict(),
                "score_mod": "UserScoreMod" if hook else "void",
                "queued": self.features.queued,
                **dataclasses.asdict(tiling),
            },
            threads=384,
            shared_bytes=self.shared_bytes,
            definitions=[*(define_wgmma(element, *shape) for shape in sorted(shapes)), hook.source if hook else ""],
        )


_shared_variant = functools.cache(ForwardVariant)


@functools.cache
def choose_variant(
    input_dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    features: Features = PLAIN,
    fp8: bool = False,
    fast_softmax: bool = False,
    short_rows: bool = False,
) -> ForwardVariant:
    dtype = FP8 if fp8 else input_dtype
    quantized, step = dtype != input_dtype, 32 // dtype.itemsize
    head_dim = rotated_dim(head_dim, value_dim) if quantized else round_up(head_dim, step)
    value_dim = round_up(value_dim, step)
    small_blocks = short_rows or features.score_mod is not None
    tiling = choose_tiling(dtype.itemsize, head_dim, value_dim, small_blocks, fast_softmax, features.masked)
    if features.packed and (dtype.itemsize, tiling.block_keys, tiling.narrow_keys) == (2, 128, 64):
        tiling = dataclasses.replace(tiling, narrow_keys=32)  # a packed tile spans few tokens
    if features.score_mod and features.score_mod.heavy and tiling.staged_columns >= value_dim:
        tiling = dataclasses.replace(tiling, q_register_steps=0)
    fast_softmax = fast_softmax and tiling.emulated_eighths > 0
    out_dtype = output_dtype(input_dtype)
    return _shared_variant(dtype, out_dtype, head_dim, value_dim, features, tiling, quantized, fast_softmax)
