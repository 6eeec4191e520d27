"""Every implementation that is timed, behind one interface."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fa3

from . import cudnn_fp8
from .shapes import FP8, Inputs
from .timing import Call


class Entry(NamedTuple):
    call: Call
    output_scale: float = 1.0  # by which the output comes multiplied


class Contender(NamedTuple):
    prepare: Callable[[Inputs, bool, float], Entry]  # from the inputs, causal and the softmax scale
    tolerance: float  # of the relative error; past it the output counts as wrong


def _ours(inputs: Inputs, causal: bool, scale: float, transposed: bool = False, **options: Any) -> Entry:
    q, k, v = inputs
    values = fa3.transpose_v(v) if transposed else v
    return Entry(lambda: fa3.forward(q, k, values, causal=causal, softmax_scale=scale, **options))


def _plain(inputs: Inputs, causal: bool, scale: float) -> Entry:
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], dim=1) for tensor in (k, v))
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1) if causal else None

    def call() -> torch.Tensor:
        scores = (q * scale) @ k.mT
        if hidden is not None:
            scores.masked_fill_(hidden, -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2)

    return Entry(call)


def _sdpa(inputs: Inputs, causal: bool, scale: float, backend: SDPBackend) -> Entry:
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    grouped = q.shape[1] != k.shape[1]

    def call() -> torch.Tensor:
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped
            )
        return out.transpose(1, 2)

    return Entry(call)


def _cudnn_fp8(inputs: Inputs, causal: bool, scale: float) -> Entry:
    output_scale = cudnn_fp8.output_scale(inputs[2])
    try:
        return Entry(cudnn_fp8.prepare(inputs, causal, scale, output_scale), output_scale)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("not installed (pip install nvidia-cudnn-frontend)") from error


def upstream_interface() -> Any:
    """A build from upstream's source, or else the forward-only wheel."""
    for name in ("flash_attn_interface", "fa3_fwd_interface"):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(name)
    raise ModuleNotFoundError("not installed (pip install fa3-fwd)")


def _upstream(inputs: Inputs, causal: bool, scale: float) -> Entry:
    return Entry(functools.partial(upstream_interface().flash_attn_func, *inputs, causal=causal, softmax_scale=scale))


def contenders(dtype: torch.dtype, peers_only: bool = False) -> dict[str, Contender]:
    """Names that start with "fa3" are ours. `peers_only` leaves out the slow baselines."""
    if dtype == FP8:
        return {
            "fa3": Contender(functools.partial(_ours, transposed=True), 0.03),
            "fa3+transpose": Contender(_ours, 0.03),
            "fa3-fast": Contender(functools.partial(_ours, transposed=True, fast_softmax=True), 0.04),
            "cudnn": Contender(_cudnn_fp8, 0.08),
            "upstream": Contender(_upstream, 0.08),
        }
    tolerance = 0.005 if dtype == torch.bfloat16 else 0.001
    field = {
        "fa3": Contender(_ours, tolerance),
        "fa3-int8": Contender(functools.partial(_ours, int8=True), 0.02),  # these errors include rounding the inputs
        "fa3-fp8": Contender(functools.partial(_ours, fp8=True), 0.045),
        "cudnn": Contender(functools.partial(_sdpa, backend=SDPBackend.CUDNN_ATTENTION), tolerance),
        "upstream": Contender(_upstream, tolerance),
    }
    if not peers_only:
        field["sdpa-flash"] = Contender(functools.partial(_sdpa, backend=SDPBackend.FLASH_ATTENTION), tolerance)
        field["pytorch"] = Contender(_plain, 4 * tolerance)  # it rounds the scores too
    return field
