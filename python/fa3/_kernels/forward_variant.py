"""What is fixed when a forward kernel is compiled."""

import dataclasses
import functools
from typing import NamedTuple

import torch

from .._jit.program import Program, make_program
from .._jit.wgmma import define_wgmma
from .common import CPP_TYPES, FP8, STORAGE_NAMES, output_dtype, round_up
from .forward_params import forward_params
from .quantize import rotated_dim
from .rows import GROUP_ROWS
from .tiles import Needs, Tiling, choose_tiling, shared_bytes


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
    paged: bool = False
    split: bool = False  # tiles may be split along their keys; always, over a paged cache
    gathered: bool = False  # TMA cannot load the pages

    @property
    def listed(self) -> bool:
        """Whether only the device knows the lengths."""
        return self.ragged or self.paged

    @property
    def queued(self) -> bool:
        """Whether tiles are claimed at run time, because their costs have no closed form."""
        return self.windowed or self.listed or self.masked

    @property
    def names(self) -> str:
        implied = {"packed": self.listed or self.split, "split": self.paged}
        present = (name for name, value in self._asdict().items() if value and not implied.get(name))
        return "".join(f" {name.replace('_', '-')}" for name in present)


PLAIN = Features()


def name_dims(head_dim: int, value_dim: int) -> str:
    return str(head_dim) if head_dim == value_dim else f"{head_dim}/{value_dim}"


@dataclasses.dataclass(frozen=True, eq=False)  # made once by `choose_variant`, so identity is the quick way to compare
class ForwardVariant:
    dtype: torch.dtype
    storage: torch.dtype  # of K and V
    out_dtype: torch.dtype
    head_dim: int  # as the tensor cores multiply it
    value_dim: int
    features: Features
    tiling: Tiling
    quantized: bool  # the inputs come from the quantiser
    fast_softmax: bool

    @property
    def title(self) -> str:
        kind = " on ".join(dict.fromkeys(STORAGE_NAMES[dtype] for dtype in (self.dtype, self.storage)))
        kind = f"{STORAGE_NAMES[self.out_dtype]}-to-fp8" if self.quantized else kind
        options = self.features.names + " fast-softmax" * self.fast_softmax
        return f"{kind}{options} attention for head dim {name_dims(self.head_dim, self.value_dim)}"

    @property
    def shared_bytes(self) -> int:
        return shared_bytes(self.tiling, self.dtype.itemsize, self.head_dim, self.value_dim)

    @functools.cached_property
    def program(self) -> Program:
        element, tiling, hook = CPP_TYPES[self.dtype], self.tiling, self.features.score_mod
        # The widths that first_step_fitted and narrow_last_step in hopper/forward/mainloop.cuh can take.
        widths = (*range(tiling.narrow_keys, tiling.block_keys, GROUP_ROWS), tiling.block_keys)
        widths += (tiling.block_keys // 2,) * self.features.windowed
        weight = element if self.storage == self.dtype else CPP_TYPES[torch.float16]
        shapes = {(element, width, False) for width in widths}
        shapes.add((weight, self.value_dim + 8 * tiling.mma_sum, self.dtype != FP8))
        return make_program(
            self.title,
            "hopper/forward/kernel.cuh",
            "forward",
            forward_params(hook.tensors if hook else 0),
            {
                "element": element,
                "storage": CPP_TYPES[self.storage],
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
            threads=512
            if self.features.gathered and self.value_dim <= 128
            else 384,  # wider outputs need the registers
            shared_bytes=self.shared_bytes,
            definitions=[*(define_wgmma(*shape) for shape in sorted(shapes)), hook.source if hook else ""],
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
    storage: torch.dtype | None = None,
) -> ForwardVariant:
    """`storage` is the dtype of a paged cache. FP8 there is widened to the queries' type, or with them to FP16."""
    out_dtype = output_dtype(input_dtype)
    if features.paged and input_dtype == FP8:
        input_dtype = torch.float16
    dtype = FP8 if fp8 else input_dtype
    quantized, step = dtype != input_dtype, 32 // dtype.itemsize
    head_dim = rotated_dim(head_dim, value_dim) if quantized else round_up(head_dim, step)
    value_dim = round_up(value_dim, step)
    hook = features.score_mod
    needs = Needs(
        short_rows or hook is not None, fast_softmax, features.masked, features.packed, bool(hook and hook.heavy)
    )
    tiling = choose_tiling(dtype.itemsize, head_dim, value_dim, needs)
    fast_softmax = fast_softmax and tiling.emulated_eighths > 0
    storage = storage if features.paged and storage else dtype
    return _shared_variant(dtype, storage, out_dtype, head_dim, value_dim, features, tiling, quantized, fast_softmax)
