"""What stands in for a mask inside a transformers model."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from ..._attention.call import NO_WINDOW
from ..._base.torch_private import map_tensors, may_change_or_view, tensor_without_memory
from .packing import Packing


@dataclasses.dataclass(slots=True)  # a frozen one takes microseconds to make, in every layer
class Pattern:
    """Which keys are seen, in memory that is linear in the length. Under `torch.compile` it is the mask itself."""

    keys: int  # a static cache has more slots
    causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    mask: torch.Tensor | None = None
    packing: Packing | None = None
    awaits_positions: bool = False  # the model's arguments were not seen, so the first layer looks at its own
    additive: torch.Tensor | None = None  # the mask that this stands for, once the model has asked for its values
    is_outdated: bool = False  # the model may have written to that

    ndim: ClassVar[int] = 4  # which tells transformers that it is ready for use

    @property
    def hides_nothing(self) -> bool:
        return not self.causal and self.window == NO_WINDOW and self.mask is None and self.packing is None


class LazyMask(torch.Tensor):
    """Eager attention's additive mask, which is only made if the model computes with it. fa3 reads the pattern."""

    pattern: Pattern
    make: Callable[[], torch.Tensor]
    __torch_function__: Any = torch.nn.Parameter.__torch_function__  # which is none

    @staticmethod
    def of(pattern: Pattern, make: Callable[[], torch.Tensor], shape: tuple[int, ...], **options: Any) -> "LazyMask":
        mask = tensor_without_memory(LazyMask, shape, **options)
        mask.pattern, mask.make = pattern, make
        return mask

    def made(self) -> torch.Tensor:
        if self.pattern.additive is None:
            self.pattern.additive = self.make()
        return self.pattern.additive

    def __deepcopy__(self, _: Any) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):  # as checkpointing does
            (mask,) = args
            return cls.of(mask.pattern, mask.make, mask.shape, dtype=mask.dtype, device=mask.device)

        def unwrapped(mask: LazyMask) -> torch.Tensor:
            mask.pattern.is_outdated |= may_change_or_view(operator)
            return mask.made()

        args, kwargs = map_tensors(cls, unwrapped, (args, kwargs or {}))
        return operator(*args, **kwargs)
