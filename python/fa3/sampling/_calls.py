"""Checks a sampling call, draws its random numbers, and runs it: under torch.compile as an operator."""

from typing import Any

import torch

from .._checks import check_device, check_dtype, check_same_device, check_scale, check_tensor, is_integer, reads_values
from .._kernels.sampling import run_chain, run_filter
from ._cpu import chain_on_cpu, filter_on_cpu

TopK = int | torch.Tensor
TopP = float | torch.Tensor
NO_TOP_K, NO_TOP_P = 0, 1.0
_MOST_TOKENS, _MOST_ROWS = 2**24, 2**27
_DTYPES, _INTEGERS = (torch.float32, torch.bfloat16, torch.float16), (torch.int32, torch.int64)


def draw(probs: Any, top_k: Any, top_p: Any, generator: Any) -> torch.Tensor:
    settings = _check_filter(probs, top_k, top_p)
    uniforms = _uniforms(probs, generator)
    return (_filter_operator if torch.compiler.is_compiling() else _filter)(probs, *settings, uniforms)


def renormalize(probs: Any, top_k: Any, top_p: Any) -> torch.Tensor:
    settings = _check_filter(probs, top_k, top_p)
    return (_filter_operator if torch.compiler.is_compiling() else _filter)(probs, *settings, None)


def verify_chain(draft: Any, tokens: Any, target: Any, generator: Any) -> torch.Tensor:
    _check_probs("draft_probs", draft, ("batch", "n", "vocabulary"))
    _check_probs("target_probs", target, ("batch", "n + 1", "vocabulary"))
    check_tensor("draft_token_ids", tokens)
    batch, drafted, vocabulary = draft.shape
    for name, tensor, shape, dtypes in (
        ("draft_token_ids", tokens, (batch, drafted), _INTEGERS),
        ("target_probs", target, (batch, drafted + 1, vocabulary), (draft.dtype,)),
    ):
        check_same_device(name, tensor.device, draft.device, "draft_probs")
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name} has dtype {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be {shape} to match draft_probs")
    uniforms = _uniforms(target, generator)
    return (_chain_operator if torch.compiler.is_compiling() else _chain)(draft, tokens, target, uniforms)


def _check_probs(name: str, probs: Any, axes: tuple[str, ...]) -> None:
    check_tensor(name, probs)
    check_dtype(name, probs.dtype, _DTYPES)
    if probs.ndim != len(axes) or not 1 <= probs.shape[-1] <= _MOST_TOKENS or max(probs.shape) > _MOST_ROWS:
        raise ValueError(
            f"{name} has shape {tuple(probs.shape)}, but must be ({', '.join(axes)}), "
            f"with 1 to {_MOST_TOKENS} tokens and at most {_MOST_ROWS} rows"
        )
    check_device(name, probs.device)


def _check_filter(probs: Any, top_k: Any, top_p: Any) -> tuple[torch.Tensor | None, int, torch.Tensor | None, float]:
    """Each setting as a tensor or None, and as a number."""
    _check_probs("probs", probs, ("batch", "vocabulary"))
    top_ks = top_ps = None
    if isinstance(top_k, torch.Tensor):
        top_ks, top_k = _check_per_row("top_k", top_k, probs, _INTEGERS), NO_TOP_K
    elif not is_integer(top_k):
        raise TypeError(f"top_k must be an integer or a tensor, got {type(top_k).__name__}")
    if isinstance(top_p, torch.Tensor):
        top_ps, top_p = _check_per_row("top_p", top_p, probs, (*_DTYPES, torch.float64)), NO_TOP_P
    top_p = check_scale("top_p", top_p)
    _check_values("", top_k, top_p)
    return top_ks, min(int(top_k), _MOST_TOKENS), top_ps, top_p


def _check_per_row(name: str, setting: torch.Tensor, probs: torch.Tensor, dtypes: tuple[Any, ...]) -> torch.Tensor:
    check_tensor(name, setting)
    check_same_device(name, setting.device, probs.device, "probs")
    check_dtype(name, setting.dtype, dtypes)
    if setting.shape not in ((), (1,), probs.shape[:1]):
        raise ValueError(f"{name} has shape {tuple(setting.shape)}, but must be a scalar or (batch,) = ({len(probs)},)")
    return setting


def _check_values(place: str, top_k: int, top_p: float) -> None:
    if top_k < -1:
        raise ValueError(f"top_k{place} is {top_k}, but must be positive, or 0 or -1 to keep all tokens")
    if not 0 <= top_p <= 1:
        raise ValueError(f"top_p{place} is {top_p}, but must be from 0 to 1")


def _uniforms(probs: torch.Tensor, generator: Any) -> torch.Tensor:
    """One for each row, of 53 bits: with 24, the rarest tokens of a large vocabulary would never come."""
    if generator is None:
        return torch.rand(probs.shape[:-1], dtype=torch.float64, device=probs.device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {type(generator).__name__}")
    if generator.device.type != probs.device.type:
        raise ValueError(
            f"generator is on {generator.device}, but must be on the probabilities' device, {probs.device}"
        )
    return torch.rand(probs.shape[:-1], dtype=torch.float64, device=probs.device, generator=generator)


def _empty_result(probs: torch.Tensor, *rest: Any) -> torch.Tensor:
    return probs.new_empty(probs.shape) if rest[-1] is None else probs.new_empty(probs.shape[:1], dtype=torch.int32)


def _filter(
    probs: torch.Tensor,
    top_ks: torch.Tensor | None,
    top_k: int,
    top_ps: torch.Tensor | None,
    top_p: float,
    uniforms: torch.Tensor | None,
) -> torch.Tensor:
    batch = len(probs)
    if batch == 0:
        return _empty_result(probs, uniforms)
    ks: TopK = top_k if top_ks is None else top_ks.expand(batch).contiguous()
    ps: TopP = top_p if top_ps is None else top_ps.float().expand(batch).contiguous()
    if (top_ks is not None or top_ps is not None) and reads_values(probs):
        for row, values in enumerate(zip(*(torch.as_tensor(x).expand(batch).tolist() for x in (ks, ps)), strict=True)):
            _check_values(f"[{row}]", *values)
    return (run_filter if probs.is_cuda else filter_on_cpu)(probs, ks, ps, uniforms)


def _empty_chain(*tensors: torch.Tensor) -> torch.Tensor:
    return tensors[2].new_empty(tensors[2].shape[:2], dtype=torch.int32)


def _chain(draft: torch.Tensor, tokens: torch.Tensor, target: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    run = _empty_chain if len(target) == 0 else run_chain if target.is_cuda else chain_on_cpu
    return run(draft, tokens, target, uniforms.contiguous())


_filter_operator = torch.library.custom_op("fa3::filter_probs", _filter, mutates_args=())
_filter_operator.register_fake(_empty_result)
_chain_operator = torch.library.custom_op("fa3::verify_chain", _chain, mutates_args=())
_chain_operator.register_fake(_empty_chain)
