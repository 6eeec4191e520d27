"""Attention for CUDA tensors: chooses the kernel, and runs it after the passes that it needs."""

import torch

from ._kernels.common import FP8
from ._kernels.forward import FeatureInputs, Scales, run_forward
from ._kernels.forward_variant import PLAIN, Features, choose_variant
from ._kernels.pack_mask import MaskBits
from ._kernels.quantize import run_quantize
from ._kernels.tiles import has_short_rows
from ._kernels.transpose import new_transposed, run_transpose
from ._options import CAUSAL, FULL, Options
from ._score_mod.cpp import write_hook
from ._transposed_v import TransposedV

_CAUSAL = Features(causal=True)


def describe(options: Options, packing: int) -> tuple[Features, FeatureInputs | None]:
    """What is compiled into the kernel, and what it is passed."""
    if packing == 1 and (options is FULL or options is CAUSAL):
        return _CAUSAL if options.causal else PLAIN, None
    causal, window, softcap, sinks, mask, score_mod, ragged = options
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
    bits = MaskBits.of(mask._bits, mask._cells) if mask else None
    return features, FeatureInputs(
        packing, ragged, window, softcap, sinks, bits, score_mod.tensors if score_mod else ()
    )


def _has_short_rows(keys: int, options: Options) -> bool:
    keys = options.ragged.longest_keys if options.ragged else keys
    if options.window:
        return has_short_rows(min(keys, sum(options.window)), False)
    return has_short_rows(keys, options.causal)


def attend_on_gpu(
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
    (batch, queries, heads, head_dim), (_, keys, kv_heads, value_dim) = q.shape, v.shape
    packing = 1 if heads == kv_heads else options.packing(queries, heads // kv_heads)
    features, inputs = describe(options, packing)
    variant = choose_variant(q.dtype, head_dim, value_dim, features, fp8, fast_softmax, _has_short_rows(keys, options))
    if isinstance(v, TransposedV):
        values = v._data
    elif variant.quantized:
        if lse is None and features.sinks:  # a sink is weighed against the scores with K's mean put back
            lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
        centres_keys = not options.transforms_scores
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
