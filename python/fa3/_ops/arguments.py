"""The options of a call as an operator's arguments, and back. Only their types are checked here."""

from typing import Any

import torch

from .._checks import check_flag, check_same_device, check_scale, check_tensor
from .._kernels.common import output_dtype
from .._options import NO_WINDOW, check_window_type
from .._packed_mask import PackedMask, check_boolean_mask, restore_mask
from .._score_mod.record import Recorded, record
from .._score_mod.trace import trace
from .._validate import check_out

SCHEMA = (
    "Tensor? sinks, Tensor? mask, Tensor? mask_cells, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, "
    "Tensor[] captured, str score_mod, SymInt[] mask_shape, bool causal, SymInt left, SymInt right, float softcap, "
    "float? softmax_scale, float? q_factor, float? k_factor, float? v_factor"
)
COUNT, TENSORS = 17, 6  # the tensors come first, and then the list of them


def needs_operator(*tensors: Any) -> bool:
    if torch.compiler.is_compiling():
        return True
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def _check_value(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    """A meta tensor would make the operator run its fake kernel, so devices cannot wait until it runs."""
    check_tensor(name, tensor)
    if tensor.device.type != "cpu":
        check_same_device(name, tensor.device, device)


def split_descales(names: tuple[str, ...], descales: tuple[Any, ...], device: torch.device) -> list[Any]:
    """Each as a tensor or None, and then each as a float or None."""
    tensors, factors = [], []
    for name, descale in zip(names, descales, strict=True):
        is_tensor = isinstance(descale, torch.Tensor)
        if is_tensor:
            _check_value(name, descale, device)
        tensors.append(descale if is_tensor else None)
        factors.append(None if is_tensor or descale is None else check_scale(name, descale))
    return [*tensors, *factors]


def flatten(
    options: tuple[Any, ...], softmax_scale: Any, descales: tuple[Any, ...], device: torch.device
) -> tuple[Any, ...]:
    causal, window_size, softcap, sinks, mask, score_mod = options
    check_flag("causal", causal)
    check_window_type(window_size)
    if sinks is not None:
        check_tensor("sinks", sinks, differentiable=True)
        check_same_device("sinks", sinks.device, device)
    cells: torch.Tensor | None = None
    mask_shape = []
    if isinstance(mask, PackedMask):
        cells, mask_shape, mask = mask._cells, list(mask.shape), mask._bits
    elif mask is not None:
        check_boolean_mask(mask)
    if mask is not None:
        check_same_device("mask", mask.device, device)
    descaling = split_descales(("q_descale", "k_descale", "v_descale"), descales, device)
    hook = Recorded("", []) if score_mod is None else _record(score_mod, device)
    scale = None if softmax_scale is None else check_scale("softmax_scale", softmax_scale)
    numbers = (*window_size, check_scale("softcap", softcap), scale, *descaling[3:])
    return (sinks, mask, cells, *descaling[:3], hook.tensors, hook.text, mask_shape, causal, *numbers)


def _record(score_mod: Any, device: torch.device) -> Recorded:
    try:
        recorded = record(score_mod, device)
    except Exception:
        trace(score_mod, device)  # which explains it better
        raise
    for tensor in recorded.tensors:
        _check_value("a tensor in score_mod", tensor, device)
    return recorded


def unflatten(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], float | None, tuple[Any, Any, Any]]:
    sinks, mask, cells, *tensors, captured, text, mask_shape, causal, left, right, softcap, scale = arguments[:-3]
    q, k, v = (factor if tensor is None else tensor for tensor, factor in zip(tensors, arguments[-3:], strict=True))
    mask = mask if cells is None else restore_mask(mask, cells, mask_shape)
    window_size = NO_WINDOW if (left, right) == NO_WINDOW else (left, right)
    return (causal, window_size, softcap, sinks, mask, Recorded(text, captured) if text else None), scale, (q, k, v)


def empty_results(q: torch.Tensor, value_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE of dense or ragged queries."""
    out = q.new_empty((*q.shape[:-1], value_dim), dtype=output_dtype(q.dtype))
    return out, q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)


def deliver(results: tuple[torch.Tensor, torch.Tensor], q: torch.Tensor, out: Any, return_lse: bool) -> Any:
    if out is not None:
        check_out(out, q, results[0].shape[-1])
        results = out.copy_(results[0]), results[1]
    return results if return_lse else results[0]
