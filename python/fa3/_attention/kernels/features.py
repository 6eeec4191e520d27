"""The compile-time switches of the attention kernels: those of the policies, and the forward kernel's own."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ..._base.dtypes import CPP_TYPES
from ..._hooks.cpp import Hook
from ..policies import visibility, weights
from ..policies.scores import ScoreSwitches
from ..policies.sequences import SequenceSwitches

_FORWARD_ONLY = (
    *visibility.RUN_TIME,
    *weights.RUN_TIME,
    "packed",
    "split",
    "gathered",
    "transposes_v",
    "invariant",
    "unpaged",
)


@dataclass(frozen=True, kw_only=True)
class Features(weights.WeightSwitches, ScoreSwitches, SequenceSwitches, visibility.VisibilitySwitches):
    packed: bool = False  # several heads may share the rows of a tile; always, in a ragged batch
    split: bool = False  # tiles may be split along their keys; always, over a paged cache
    gathered: bool = False  # TMA cannot load the pages
    transposes_v: bool = False  # V is FP8 that comes as it is, with no pass before
    invariant: bool = False  # a tile's parts do not depend on the batch
    unpaged: bool = False  # K and V are a dense copy of the paged cache

    @property
    def listed(self) -> bool:
        """Whether only the device knows the lengths."""
        return self.ragged or self.paged

    @property
    def queued(self) -> bool:
        """Whether tiles are claimed at run time, because their costs have no closed form."""
        return self.windowed or self.listed or self.masked

    @property
    def hooks(self) -> tuple[Hook, ...]:
        return tuple(hook for hook in (self.score_mod, self.mask_mod) if hook)

    @property
    def names(self) -> str:
        implied = {
            "packed": self.listed or self.split,
            "split": self.paged,
            "masked": self.mask_mod,
            "bias": self.bias_in_squares,
        }
        present = (name for name, value in self._items() if value and not implied.get(name))
        return "".join(f" {name.replace('_', '-')}" for name in present)

    def options(self, forward: bool) -> dict[str, Any]:
        """For the C++ Config of the forward kernel, or of the others."""
        found = {name: value for name, value in self._items() if forward or name not in _FORWARD_ONLY}
        found["score_mod"] = "UserScoreMod" if self.score_mod else "void"
        found["bias"] = CPP_TYPES[self.bias] if self.bias else "void"
        return found | {"mask_mod": "UserMaskMod" if self.mask_mod else "void"}

    def _items(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in dataclasses.fields(self)]


def shared_features(switches: dict[str, Any]) -> Features:
    """Those that the decode and backward kernels are compiled for."""
    return Features(**{name: value for name, value in switches.items() if name not in _FORWARD_ONLY})


def name_dims(head_dim: int, value_dim: int) -> str:
    return str(head_dim) if head_dim == value_dim else f"{head_dim}/{value_dim}"
