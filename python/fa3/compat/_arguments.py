"""Upstream's arguments in fa3's terms, and checks of those that fa3's own functions never see."""

from typing import Any

import torch

from .._attention.policies.visibility import check_window_type
from .._base.checks import check_same_device, check_tensor, is_integer, reads_values
from .._base.sizes import MAX_LENGTH
from .._base.torch_private import is_intercepted

_DESCALES = ("q_descale", "k_descale", "v_descale")


def shared_options(softmax_scale: Any, causal: Any, window_size: Any, softcap: Any) -> dict[str, Any]:
    if isinstance(window_size, torch.Tensor):
        window_size = window_size.tolist()
    elif isinstance(window_size, (tuple, list)):
        window_size = [as_length(side) for side in window_size]
    check_window_type(window_size)
    return {
        "softmax_scale": softmax_scale,
        "causal": as_flag(causal),
        "window_size": (max(window_size[0], -1), max(window_size[1], -1)),
        "softcap": 0.0 if isinstance(softcap, (int, float)) and softcap < 0 else softcap,
    }


def descale_options(inputs: tuple[Any, Any, Any], descales: tuple[Any, Any, Any]) -> dict[str, Any]:
    """Upstream ignores those of 16-bit tensors, and servers pass them whatever the cache's dtype."""
    given = zip(_DESCALES, inputs, descales, strict=True)
    return {name: descale for name, x, descale in given if descale is not None and not _is_wide(x)}


def _is_wide(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.itemsize > 1


def as_flag(value: Any) -> Any:
    """Upstream takes 0 and 1 too."""
    return bool(value) if is_integer(value) and value in (0, 1) else value


def as_length(value: Any) -> Any:
    """Upstream takes a tensor of one element too."""
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def check_chunk(chunk: Any) -> int:
    if not is_integer(chunk):
        raise TypeError(f"attention_chunk must be an integer, got {type(chunk).__name__}")
    if chunk < 0:
        raise ValueError(f"attention_chunk must be positive, or 0 for none, got {chunk}")
    return min(chunk, MAX_LENGTH)


def checks_values(tensor: torch.Tensor) -> bool:
    return not is_intercepted() and reads_values(tensor)


def check_per_sequence(name: str, values: Any, batch: int, device: torch.device) -> None:
    check_tensor(name, values)
    if values.dtype != torch.int32:
        raise TypeError(f"{name} has dtype {values.dtype}, but must be torch.int32")
    if values.shape != (batch,):
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but must be (batch,) = ({batch},)")
    check_same_device(name, values.device, device)


def check_like(
    name: str,
    tensor: Any,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    differentiable: bool = False,
) -> None:
    check_tensor(name, tensor, differentiable)
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise ValueError(
            f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}, but must be {dtype} of {tuple(shape)}"
        )
    check_same_device(name, tensor.device, device)


def check_range(name: str, values: torch.Tensor, most: torch.Tensor | int) -> None:
    if not checks_values(values):
        return
    bounds = most.tolist() if isinstance(most, torch.Tensor) else [most] * len(values)
    for index, (value, bound) in enumerate(zip(values.tolist(), bounds, strict=True)):
        if not 0 <= value <= bound:
            raise ValueError(f"{name}[{index}] is {value}, but must be from 0 to {bound}")


def descales_of_parts(options: dict[str, Any], owners: torch.Tensor, batch: int) -> dict[str, Any]:
    """For a batch whose sequences were cut into parts. `owners` has each part's sequence."""
    found = {}
    for name in _DESCALES:
        descale = options.get(name)
        if isinstance(descale, torch.Tensor) and descale.numel() > 1:
            if descale.ndim != 2 or len(descale) != batch:
                raise ValueError(
                    f"{name} has shape {tuple(descale.shape)}, but must be a scalar or (batch, kv_heads) "
                    f"with a batch of {batch}"
                )
            found[name] = descale[owners]
    return found


def even_offsets(batch: int, length: int, device: torch.device) -> torch.Tensor:
    return torch.arange(batch + 1, dtype=torch.int32, device=device) * length


def as_dense(results: tuple[torch.Tensor, torch.Tensor], q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The results of dense queries that were run as a ragged batch."""
    out, lse = results
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


def with_scratch(results: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Upstream returns its scratch memory after the output and the LSE."""
    return *results, results[1].new_empty(0), results[1].new_empty(0)
