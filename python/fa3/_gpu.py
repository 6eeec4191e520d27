"""Attention for CUDA tensors: chooses the kernel, and runs it after the passes that it needs."""

import functools

import torch

from ._kernels.common import FP8
from ._kernels.forward import FeatureInputs, Scales, run_forward
from ._kernels.forward_variant import Features, ForwardVariant, choose_variant
from ._kernels.pack_mask import MaskBits
from ._kernels.quantize import run_quantize
from ._kernels.tiles import has_short_rows
from ._kernels.transpose import new_transposed, run_transpose
from ._options import CAUSAL, FULL, Options
from ._score_mod.cpp import write_hook
from ._transposed_v import TransposedV
from ._validate import Problem


def _choose(problem: Problem, options: Options, fp8: bool, fast_softmax: bool) -> tuple[ForwardVariant, FeatureInputs]:
    """The kernel, and what its features are passed."""
    causal, window, softcap, sinks, mask, score_mod, ragged = options
    packing = options.packing(problem.queries, problem.heads // problem.kv_heads)
    features = Features(
        causal=causal,
        windowed=window is not None,
        ragged=ragged is not None,
        packed=ragged is not None or packing > 1,
        softcap=softcap > 0,
        sinks=sinks is not None,
        masked=mask is not None,
        score_mod=write_hook(score_mod.steps) if score_mod else None,
    )
    keys = ragged.longest_keys if ragged else problem.keys
    short_rows = has_short_rows(min(keys, sum(window)) if window else keys, causal)
    variant = choose_variant(
        problem.dtype, problem.head_dim, problem.value_dim, features, fp8, fast_softmax, short_rows
    )
    bits, captured = MaskBits.of(mask._bits, mask._cells) if mask else None, score_mod.tensors if score_mod else ()
    return variant, FeatureInputs(packing, ragged, window, softcap, sinks, bits, captured)


@functools.lru_cache(maxsize=512)
def _choose_plain(
    problem: Problem, causal: bool, fp8: bool, fast_softmax: bool
) -> tuple[ForwardVariant, FeatureInputs | None]:
    variant, inputs = _choose(problem, Options(causal), fp8, fast_softmax)
    return variant, inputs if variant.features.packed else None


def attend_on_gpu(
    problem: Problem,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    scales: Scales,
    options: Options,
    fp8: bool,
    fast_softmax: bool,
) -> None:
    if options is FULL or options is CAUSAL:
        variant, inputs = _choose_plain(problem, options is CAUSAL, fp8, fast_softmax)
    else:
        variant, inputs = _choose(problem, options, fp8, fast_softmax)
    if isinstance(v, TransposedV):
        values = v._data
    elif variant.quantized:
        if lse is None and variant.features.sinks:  # a sink is weighed against the scores with K's mean put back
            lse = q.new_empty((problem.batch, problem.heads, problem.queries), dtype=torch.float32)
        packing, centres_keys = inputs.packing if inputs else 1, not options.transforms_scores
        q, k, q_descales, kv_descales, means, values = run_quantize(
            q, k, v, lse, scales.score, options.ragged, packing, centres_keys
        )
        scales = Scales(scales.score, 1.0, q_descales, kv_descales[..., 0], kv_descales[..., 1], means[:, :, 1])
    elif variant.dtype is FP8:
        values = new_transposed(v.shape, v.device, options.ragged)
        run_transpose(v, values, options.ragged)
    else:
        values = v
    run_forward(variant, q, k, values, out, lse, scales, inputs)
