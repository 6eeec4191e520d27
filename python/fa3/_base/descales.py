"""What FP8 values are multiplied by: a float, or a float32 tensor that is a scalar or (batch, kv_heads)."""

from typing import Any, NamedTuple

import torch

from .checks import check_same_device, check_scale
from .dtypes import FP8, FP8_STORAGE
from .spec import Spec

Descale = float | torch.Tensor | None


class Factors(NamedTuple):
    """A descale as the part that the host knows, and the part that only the device can read."""

    known: float = 1.0
    tensor: Spec | None = None

    def by_head(self, tensors: tuple[torch.Tensor, ...], sequences: int, kv_heads: int) -> torch.Tensor:
        """For the CPU."""
        known = torch.full((sequences, kv_heads), self.known, dtype=torch.float32, device="cpu")
        return known if self.tensor is None else known * self.tensor.bind(tensors)


NO_DESCALE = Factors()


def known_factor(name: str, descale: Any) -> float:
    return 1.0 if descale is None or isinstance(descale, (Spec, torch.Tensor)) else check_scale(name, descale)


def check_descale(name: str, descale: Any, k: Spec, sequences: int) -> Factors:
    if descale is None:
        return NO_DESCALE
    if k.dtype not in FP8_STORAGE:
        raise ValueError(f"{name} is only for {FP8} inputs, but they are {k.dtype}")
    if not isinstance(descale, Spec):
        return Factors(check_scale(name, descale))
    if descale.dtype != torch.float32:
        raise TypeError(f"{name} has dtype {descale.dtype}, but must be torch.float32")
    per_head = (sequences, k.shape[-2])
    if descale.numel() != 1 and descale.shape != per_head:
        raise ValueError(
            f"{name} has shape {tuple(descale.shape)}, but must be a scalar or (batch, kv_heads) = {per_head}"
        )
    check_same_device(name, descale.device, k.device, "k")
    return Factors(1.0, descale.viewed((), ()) if descale.numel() == 1 else descale)


def read_host_descales(call: Any, names: tuple[str, ...]) -> dict[str, float]:
    """Those of a call's descales that are scalars on the CPU, which no kernel could read, as floats."""
    found = ((name, getattr(call, name)) for name in names)
    return {
        name: x.item()
        for name, x in found
        if isinstance(x, torch.Tensor) and x.is_cpu and x.numel() == 1 and x.dtype == torch.float32
    }
