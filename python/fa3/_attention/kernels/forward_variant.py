"""What is fixed when a forward kernel is compiled."""

import dataclasses
import functools

import torch

from ..._base.dtypes import CPP_TYPES, FP8, STORAGE_NAMES, output_dtype
from ..._base.rows import GROUP_ROWS
from ..._base.sizes import round_up
from ..._jit.program import Program, make_program
from ..._jit.wgmma import define_wgmma
from .features import Features, name_dims
from .params import forward_params
from .quantize import ROTATED_CHANNELS
from .tiles import Needs, Tiling, choose_tiling, shared_bytes

_PLAIN = Features()


@dataclasses.dataclass(frozen=True)
class ForwardVariant:
    dtype: torch.dtype  # that the tensor cores multiply; if it is quantized, only in P V
    storage: torch.dtype  # of K and V
    out_dtype: torch.dtype
    head_dim: int  # as the tensor cores multiply it
    value_dim: int
    features: Features
    tiling: Tiling
    quantized: bool  # K comes from the quantiser in INT8, and the kernel rounds Q
    fast_softmax: bool

    @property
    def title(self) -> str:
        kind = " on ".join(dict.fromkeys(STORAGE_NAMES[dtype] for dtype in (self.dtype, self.storage)))
        kind = (
            f"{STORAGE_NAMES[self.out_dtype]}-to-{'fp8' if self.dtype == FP8 else 'int8'}" if self.quantized else kind
        )
        options = self.features.names + " fast-softmax" * self.fast_softmax
        return f"{kind}{options} attention for head dim {name_dims(self.head_dim, self.value_dim)}"

    @property
    def shared_bytes(self) -> int:
        return shared_bytes(self.tiling, self.dtype.itemsize, self.head_dim, self.value_dim, self.quantized)

    @functools.cached_property
    def program(self) -> Program:
        element, tiling, hooks = CPP_TYPES[self.dtype], self.tiling, self.features.hooks
        # The widths that first_step_fitted and narrow_last_step in hopper/forward/mainloop.cuh can take.
        widths = (*range(tiling.narrow_keys, tiling.block_keys, GROUP_ROWS), tiling.block_keys)
        widths += (tiling.block_keys // 2,) * self.features.windowed
        weight = element if self.storage == self.dtype else CPP_TYPES[torch.float16]
        shapes = {("int8_t" if self.quantized else element, width, False) for width in widths}
        shapes |= {(CPP_TYPES[torch.float8_e5m2], width, False) for width in widths if tiling.seeds}
        shapes.add((weight, self.value_dim + 8 * tiling.mma_sum, self.dtype != FP8))
        is_busy = self.features.gathered or self.features.transposes_v or self.storage != self.dtype
        has_second_producer = is_busy and self.value_dim <= 128  # wider outputs need its registers
        return make_program(
            self.title,
            "hopper/forward/kernel.cuh",
            "forward",
            forward_params(*hooks),
            {
                "element": element,
                "storage": CPP_TYPES[self.storage],
                "output": CPP_TYPES[self.out_dtype],
                "head_dim": self.head_dim,
                "value_dim": self.value_dim,
                "quantized": self.quantized,
                "fast_softmax": self.fast_softmax,
                **self.features.options(forward=True),
                "queued": self.features.queued,
                **dataclasses.asdict(tiling),
            },
            threads=512 if has_second_producer else 384,
            shared_bytes=self.shared_bytes,
            definitions=[*(define_wgmma(*shape) for shape in sorted(shapes)), *(hook.source for hook in hooks)],
        )


@functools.lru_cache(maxsize=512)
def choose_variant(
    input_dtype: torch.dtype,
    head_dim: int,
    value_dim: int,
    features: Features = _PLAIN,
    fp8: bool = False,
    fast_softmax: bool = False,
    short_rows: bool = False,
    storage: torch.dtype | None = None,
    deep_ring: bool = False,
    half_output: bool = False,
    int8: bool = False,
) -> ForwardVariant:
    """`storage` is the dtype of a paged cache. Unless V is transposed, FP8 is widened to the queries' type or FP16."""
    out_dtype = output_dtype(input_dtype, half_output)
    if features.paged and input_dtype.itemsize == 1 and not features.transposes_v:
        input_dtype = torch.float16
    dtype = FP8 if fp8 else input_dtype
    quantized, step = int8 or fp8, 32 // dtype.itemsize
    head_dim = round_up(head_dim, ROTATED_CHANNELS if quantized else step)
    value_dim = round_up(value_dim, step)
    hook, bias_bytes = features.score_mod, features.bias.itemsize if features.bias else 0
    small_blocks = short_rows or bool(hook or bias_bytes) or features.dropout or features.transposes_v  # square panels
    heavy_hook = bool(hook and hook.heavy)
    needs = Needs(
        small_blocks,
        fast_softmax,
        features.masked,
        features.packed,
        heavy_hook,
        deep_ring,
        features.dropout,
        bias_bytes,
        quantized,
        features.transforms or features.dropout or features.masked or features.paged,
    )
    tiling = choose_tiling(dtype.itemsize, head_dim, value_dim, needs)
    fast_softmax = fast_softmax and tiling.emulated_eighths > 0
    storage = storage if features.paged and storage else dtype
    return ForwardVariant(dtype, storage, out_dtype, head_dim, value_dim, features, tiling, quantized, fast_softmax)
