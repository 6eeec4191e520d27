"""The problems that are timed."""

from dataclasses import dataclass

import torch

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
FP8 = torch.float8_e4m3fn
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": FP8}


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool

    def __str__(self) -> str:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        return f"{self.batch}x{self.length} h{heads} d{self.head_dim}{' causal' * self.causal}"

    @property
    def flops(self) -> float:
        return 4 * self.batch * self.length**2 * self.heads * self.head_dim / (2 if self.causal else 1)

    def least_bytes(self, dtype: torch.dtype) -> int:
        """Each input read once, and the 16-bit output written once."""
        per_channel = (self.heads + 2 * self.kv_heads) * dtype.itemsize + 2 * self.heads
        return self.batch * self.length * self.head_dim * per_channel

    def random_inputs(self, dtype: torch.dtype) -> Inputs:
        generator = torch.Generator("cuda").manual_seed(0)
        q, k, v = (
            torch.randn(self.batch, self.length, heads, self.head_dim, device="cuda", generator=generator).to(dtype)
            for heads in (self.heads, self.kv_heads, self.kv_heads)
        )
        return q, k, v


def usual_shape(length: int, head_dim: int, causal: bool) -> Shape:
    """About 16k tokens of 2,048 channels."""
    return Shape(max(round(16384 / length), 1), length, 2048 // head_dim, 2048 // head_dim, head_dim, causal)


STANDARD_LENGTHS = (512, 1024, 2048, 4224, 8448, 16896)


def _both_masks(*sizes: tuple[int, int, int, int, int]) -> list[Shape]:
    return [Shape(*size, causal) for causal in (False, True) for size in sizes]


def _standard_lengths(head_dim: int) -> list[Shape]:
    return [usual_shape(length, head_dim, causal) for causal in (False, True) for length in STANDARD_LENGTHS]


SUITES = {
    "standard": _standard_lengths(128) + _standard_lengths(256),
    # Shapes that the kernels were not tuned on: a small head dim, odd lengths, grouped heads and a video model.
    "general": [
        *_standard_lengths(64),
        *_both_masks((16, 1000, 16, 16, 128), (5, 3000, 16, 16, 128), (1, 12345, 16, 16, 128)),
        *_both_masks((8, 2048, 32, 8, 128), (2, 8448, 32, 8, 128)),
        Shape(1, 32760, 40, 40, 128, False),
    ],
}
