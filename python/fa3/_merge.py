"""Attention over the union of disjoint sets of keys, from its results on each."""

from collections.abc import Sequence
from typing import Any

import torch

from ._checks import MAX_LENGTH, check_device, check_dtype, check_same_device, check_tensor
from ._kernels.merge import MOST_SOURCES, run_merge
from ._ops.arguments import needs_operator

Parts = torch.Tensor | Sequence[torch.Tensor]
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def merge_states(outs: Parts, lses: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges what `forward` or `forward_varlen` returned for the same queries and different keys.

    Args:
        outs: outputs in BF16, FP16 or float32, as a list or stacked along a new first dimension.
        lses: their float32 LSEs, likewise. Where one is -inf, that part of the row is ignored, whatever it holds.

    Returns:
        The output and the LSE, in the shapes and dtypes of one part.
    """
    outs, lses = _as_stacks("outs", outs), _as_stacks("lses", lses)
    check_fit(outs, lses)
    if len(outs) != len(lses):
        outs, lses = ([part[None] for stack in stacks for part in stack] for stacks in (outs, lses))
    return (_merge_operator if needs_operator(*outs, *lses) else _merge)(outs, lses)


def _merge(outs: list[torch.Tensor], lses: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    if len(outs) > MOST_SOURCES or not outs[0].is_cuda:
        outs, lses = ([torch.cat(stacks)] if len(stacks) > 1 else stacks for stacks in (outs, lses))
    shape, lse_shape = outs[0].shape[1:], lses[0].shape[1:]
    if shape.numel() == 0:
        return outs[0].new_empty(shape), lses[0].new_empty(lse_shape)
    if not outs[0].is_cuda:
        return _merge_on_cpu(outs[0], lses[0])
    if len(shape) == 3:
        outs, lses = ([stack.unsqueeze(1) for stack in stacks] for stacks in (outs, lses))
    out, lse = run_merge(outs, lses)
    return out[..., : shape[-1]].contiguous().view(shape), lse.view(lse_shape)


def _save(ctx: Any, inputs: tuple[list[torch.Tensor], list[torch.Tensor]], output: tuple[torch.Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[0], *inputs[1])


def _merge_backward(ctx: Any, dout: torch.Tensor, dlse: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    out, lse, *parts = ctx.saved_tensors
    douts, dlses = [], []
    for part, part_lse in zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True):
        present = part_lse != -torch.inf
        weights = (part_lse - lse).exp().where(present, 0)
        douts.append((weights.mT[..., None] * dout).to(part.dtype))
        dlses.append((weights * (((part.float() - out) * dout).sum(-1).mT + dlse)).where(present, 0))
    return douts, dlses


_merge_operator = torch.library.custom_op("fa3::merge_states", _merge, mutates_args=())
_merge_operator.register_fake(lambda *stacks: tuple(each[0].new_empty(each[0].shape[1:]) for each in stacks))
_merge_operator.register_autograd(_merge_backward, setup_context=_save)


def _as_stacks(name: str, parts: Any) -> list[torch.Tensor]:
    if not isinstance(parts, (torch.Tensor, list, tuple)):
        raise TypeError(f"{name} must be a list of tensors or a stacked tensor, got {type(parts).__name__}")
    if isinstance(parts, torch.Tensor):
        check_tensor(name, parts, differentiable=True)
        stacks = [parts]
    else:
        for index, part in enumerate(parts):
            check_tensor(f"{name}[{index}]", part, differentiable=True)
            if (found := (part.shape, part.dtype, part.device)) != (
                first := (parts[0].shape, parts[0].dtype, parts[0].device)
            ):
                raise ValueError(f"{name}[{index}] has {found}, but must have {name}[0]'s {first}")
        stacks = [part.unsqueeze(0) for part in parts]
    if not stacks or stacks[0].ndim == 0 or len(stacks[0]) == 0:
        raise ValueError(f"{name} has no parts, but must have at least one")
    return stacks


def check_fit(outs: list[torch.Tensor], lses: list[torch.Tensor]) -> None:
    out, lse = outs[0], lses[0]
    if out.ndim not in (4, 5) or out.shape[-1] == 0 or max(out.shape) > MAX_LENGTH:
        raise ValueError(
            f"outs has parts of shape {tuple(out.shape[1:])}, but they must be (batch, seq, heads, dim) "
            "or (tokens, heads, dim)"
        )
    check_dtype("outs", out.dtype, _DTYPES)
    if lse.dtype != torch.float32:
        raise TypeError(f"lses has dtype {lse.dtype}, but must be torch.float32")
    *batch, tokens, heads, _ = out.shape[1:]
    found, wanted = (len(lses) * len(lse), *lse.shape[1:]), (len(outs) * len(out), *batch, heads, tokens)
    if found != wanted:
        raise ValueError(f"lses has parts and shape {found}, but must have {wanted} to match outs")
    check_same_device("lses", lse.device, out.device, "outs")
    check_device("outs", out.device)


def _merge_on_cpu(outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    weights, empty = lses.softmax(0).mT[..., None], (lses == -torch.inf).mT[..., None]
    return torch.where(empty, 0, weights * outs).sum(0).to(outs.dtype).contiguous(), lses.logsumexp(0).contiguous()
