"""What stands in for a mask inside a transformers model."""

import dataclasses
from typing import ClassVar

import torch

from .._attention.call import NO_WINDOW
from ._packed_sequences import Packing


@dataclasses.dataclass(slots=True)  # a frozen one takes microseconds to make, in every layer
class Pattern:
    """Which keys are seen. It goes through the model in place of a mask, in memory that is linear in the length."""

    keys: int  # a static cache has more slots
    causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    mask: torch.Tensor | None = None
    packing: Packing | None = None

    ndim: ClassVar[int] = 4  # which tells transformers that it is ready for use
