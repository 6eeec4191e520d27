"""The settings of a sampling call, whose first field has its rows. Each is a number, or one for each row."""

import math
from typing import Any

import torch

from .._base.checks import (
    check_dtype,
    check_same_device,
    check_scale,
    check_tensor,
    is_integer,
    reads_values,
    type_name,
)
from .._base.dtypes import FLOATS, INTEGERS
from .._base.spec import Spec

Count = int | torch.Tensor
Share = float | torch.Tensor
NO_TOP_K, NO_TOP_P = 0, 1.0
MOST_TOKENS = 2**24

_RANGES = {
    "top_k": (-1, math.inf, "positive, or 0 or -1 to keep all tokens"),
    "top_p": (0, 1, "from 0 to 1"),
    "min_p": (0, 1, "from 0 to 1"),
    "temperature": (0, math.inf, "positive, or 0 for the most likely token"),
}
_INTEGER_SETTINGS, _OPTIONAL_SETTINGS = ("top_k", "seed", "position"), ("seed", "position", "temperature")


def _settings_of(call: Any) -> dict[str, Any]:
    given = {name: getattr(call, name) for name in call._fields if name in _RANGES or name in _INTEGER_SETTINGS}
    return {name: value for name, value in given.items() if value is not None or name not in _OPTIONAL_SETTINGS}


def check_settings(call: Any, rows_name: str) -> Any:
    """Takes Specs for tensors. Returns the call with plain numbers."""
    return call._replace(**{name: _check(name, x, call[0], rows_name) for name, x in _settings_of(call).items()})


def _check(name: str, setting: Any, rows: Spec, rows_name: str) -> Any:
    if isinstance(setting, Spec) or name not in _RANGES:
        check_tensor(name, setting, differentiable=True)
        check_same_device(name, setting.device, rows.device, rows_name)
        check_dtype(name, setting.dtype, INTEGERS if name in _INTEGER_SETTINGS else (*FLOATS, torch.float64))
        if setting.shape not in ((), (1,), rows.shape[:1]):
            raise ValueError(
                f"{name} has shape {tuple(setting.shape)}, but must be a scalar or (batch,) = ({rows.shape[0]},)"
            )
        return setting
    if name == "top_k" and not is_integer(setting):
        raise TypeError(f"top_k must be an integer or a tensor, got {type_name(setting)}")
    number = min(int(setting), MOST_TOKENS) if name == "top_k" else check_scale(name, setting)
    _check_range(name, number)
    return number


def _check_range(name: str, value: float, place: str = "") -> None:
    least, most, wanted = _RANGES[name]
    if not least <= value <= most:
        raise ValueError(f"{name}{place} is {value}, but must be {wanted}")


def check_values_by_row(call: Any) -> None:
    if not reads_values(call[0]):
        return
    for name, setting in _settings_of(call).items():
        if name in _RANGES and isinstance(setting, torch.Tensor):
            for row, value in enumerate(setting.flatten().tolist()):
                _check_range(name, value, f"[{row}]")


def by_row(problem: Any, call: Any) -> Any:
    """The call with each setting as the kernels read it, for the CPU."""

    def tensor(name: str, checked: Any) -> torch.Tensor:
        dtype = torch.int64 if name in _INTEGER_SETTINGS else torch.float32
        value = getattr(call, name) if isinstance(checked, Spec) else checked
        return torch.as_tensor(value, dtype=dtype, device="cpu").expand(len(call[0]))

    return call._replace(**{name: tensor(name, checked) for name, checked in _settings_of(problem).items()})
