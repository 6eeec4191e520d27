"""Attention for CUDA tensors: runs the chosen kernels after the passes that they need."""

import functools

import torch

from ._choice import Choice, Modes, choose
from ._jit.launch import multiprocessors
from ._kernels.call import FeatureInputs, Scales
from ._kernels.common import FP8
from ._kernels.decode import run_decode
from ._kernels.forward import run_forward
from ._kernels.pack_mask import MaskBits
from ._kernels.quantize import run_quantize
from ._kernels.transpose import new_transposed, run_transpose
from ._options import CAUSAL, FULL, Options
from ._transposed_v import TransposedV
from ._validate import Problem


def feature_inputs(options: Options) -> FeatureInputs:
    mask, hook = options.mask, options.score_mod
    bits, captured = MaskBits.of(mask._bits, mask._cells) if mask else None, hook.tensors if hook else ()
    return FeatureInputs(options.ragged, options.paged, options.bounds, options.softcap, options.sinks, bits, captured)


def _prepare(problem: Problem, options: Options, modes: Modes, device: int) -> tuple[Choice, FeatureInputs]:
    return choose(problem, options, modes, multiprocessors(device)), feature_inputs(options)


@functools.lru_cache(maxsize=512)
def _prepare_plain(problem: Problem, causal: bool, device: int, *modes: bool) -> tuple[Choice, FeatureInputs]:
    return _prepare(problem, Options(causal), Modes(*modes), device)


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
    values = v._data if isinstance(v, TransposedV) else v
    plain, transposed = options is FULL or options is CAUSAL, values is not v
    if plain:
        choice, inputs = _prepare_plain(problem, options is CAUSAL, q.get_device(), fp8, fast_softmax, transposed)
    else:
        choice, inputs = _prepare(problem, options, Modes(fp8, fast_softmax, transposed), q.get_device())
    if choice.decode:
        run_decode(choice.decode[0], (q, k, values, out), lse, scales, choice.decode[1], inputs)
    if not choice.forward:
        return
    variant, division = choice.forward
    if variant.quantized:
        # Sinks and parts are weighed against scores that have K's mean put back, which waits in the LSE.
        if lse is None and (variant.features.sinks or variant.features.split):
            lse = q.new_empty((problem.batch, problem.heads, problem.queries), dtype=torch.float32)
        q, k, q_descales, kv_descales, means, values = run_quantize(
            q, k, values, lse, scales.score, options.ragged, division.packing, not options.transforms_scores
        )
        scales = Scales(scales.score, 1.0, q_descales, kv_descales[..., 0], kv_descales[..., 1], means[:, :, 1])
    elif variant.dtype is not problem.dtype:
        q = q.to(variant.dtype)
    elif variant.dtype is FP8 and not transposed:
        source, values = values, new_transposed(v.shape, v.device, options.ragged)
        run_transpose(source, values, options.ragged)
    run_forward(
        variant, (q, k, values, out), lse, scales, division, None if plain and not variant.features.packed else inputs
    )
