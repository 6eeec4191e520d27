"""Plans a forward call: its results, the chosen kernels, and the copies and passes that those need first."""

import functools
from collections.abc import Callable

import torch

from .._base.dtypes import FP8
from .._base.plan import PlanBuilder
from .._base.spec import Spec
from .._operations.transpose import plan_transpose
from .choice import choose
from .kernels.bias_squares import with_bias_in_squares
from .kernels.decode import launch_decode, plan_decode
from .kernels.forward import ForwardChoice, plan_forward
from .kernels.panels import PanelChoice, plan_panels
from .kernels.quantize import plan_quantize
from .kernels.short import plan_short
from .kernels.unpage import plan_unpage
from .problem import Problem
from .resize import enlarged


def plan_attention(problem: Problem, builder: PlanBuilder) -> tuple[Spec, Spec | None]:
    """Returns the output and the LSE."""
    inputs = problem.inputs
    shape, strides = inputs.layout.result(inputs.q, inputs.value_dim)
    result = problem.out or builder.new(shape, inputs.out_dtype, strides)
    lse = builder.new(problem.lse_shape, torch.float32) if problem.needs_lse else None
    out = builder.writable(inputs.layout.view(result))
    problem = enlarged(problem).prepared(builder)
    inputs = problem.inputs
    if inputs.q_tail:
        inputs = inputs._replace(q_tail=builder.readable(inputs.q_tail))
        problem = problem._replace(inputs=inputs)
    decode, forward, short = choose(problem, builder.gpu.multiprocessors)
    if decode or not problem.runs_in_panels:  # the panels make copies of their own
        k = builder.readable(inputs.k)
        v = k if inputs.v_in_k else builder.readable(inputs.v)
    if decode or short:
        readable = problem._replace(inputs=inputs._replace(q=builder.readable(inputs.q), k=k, v=v))
    if short:
        plan_short(readable, out, lse, builder)
    params, decoding = plan_decode(readable, decode, out, lse, builder) if decode else (None, [])
    beside = functools.partial(launch_decode, builder, params, [decoding.pop(0)]) if decode and forward else None
    if isinstance(forward, PanelChoice):
        plan_panels(problem, forward, out, lse, builder, beside)
    elif forward:
        # FP8 queries over a paged cache may be multiplied in 16 bits.
        q = builder.readable(inputs.q, inputs.dtype if forward.variant.quantized else forward.variant.dtype)
        problem = problem._replace(inputs=inputs._replace(q=q, k=k, v=v))
        _plan_passes_and_forward(problem, forward, out, lse, builder, beside)
    launch_decode(builder, params, decoding)
    return result, lse


def _plan_passes_and_forward(
    problem: Problem,
    choice: ForwardChoice,
    out: Spec,
    lse: Spec | None,
    builder: PlanBuilder,
    beside: Callable[[], None] | None,
) -> None:
    inputs, sequences, variant = problem.inputs, problem.sequences, choice.variant
    if choice.unpages:
        problem = plan_unpage(problem, variant.storage, choice.decode_queries, builder)
    elif variant.quantized:
        problem = plan_quantize(problem, variant.tiling.block_keys, builder)
    elif variant.dtype == FP8 and not inputs.transposed_v and not variant.features.transposes_v:
        values = plan_transpose(inputs.v, builder, builder.scratch, sequences.k_offsets)
        problem = problem._replace(inputs=inputs._replace(v=values, transposed_v=True))
    if variant.features.bias_in_squares:
        problem = with_bias_in_squares(problem, False, builder)
    plan_forward(problem, choice, out, lse, builder, beside)
