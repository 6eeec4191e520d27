"""The backward operation. Its call is the forward call, with that one's results and their gradients."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from .._base.operation import Planned
from .._base.plan import PlanBuilder, Results
from .._base.signature import Form, changed, picker
from .._base.spec import Spec, Tensors
from .._base.torch_private import is_intercepted
from .base import AttentionOperation
from .call import Call
from .cpu.backward import differentiate_in_pytorch
from .kernels.backward import Upstream, plan_backward
from .policies.weights import sinks_gradient
from .problem import Problem, check_call, check_differentiable


class BackwardProblem(NamedTuple):
    forward: Problem
    upstream: Upstream
    returns_row_terms: bool


class Backward(AttentionOperation):
    """Its results are the gradients of Q, K, V and the sinks; and if asked for, a recomputed LSE and the delta."""

    name, result_count, has_gradients = "attention_backward", 6, True

    def execute(self, call: Call, below_dispatcher: bool = False) -> Results:
        # Where a graph of the backward pass is being built, the operator's node refuses to be differentiated.
        if not below_dispatcher and torch.is_grad_enabled():
            return self.through_operator(call)
        if torch.are_deterministic_algorithms_enabled():
            call = changed(call, deterministic=True)
        return super().execute(call, below_dispatcher)

    def check(self, call: Any) -> BackwardProblem:
        problem = check_call(changed(call, out=None))
        check_differentiable(problem.inputs, call.learned is not None)
        view, lse, dlse = problem.inputs.layout.view, call.lse.with_axes(3), call.dlse and call.dlse.with_axes(3)
        return BackwardProblem(problem, Upstream(view(call.dout), view(call.out), lse, dlse), call.learned is not None)

    def plan(self, problem: BackwardProblem, builder: PlanBuilder) -> tuple[Spec | None, ...] | None:
        (forward, upstream, returns_row_terms), layout = problem, problem.forward.inputs.layout
        if forward.is_empty:
            return None
        layouts = (layout.result(spec, spec.shape[3]) for spec in forward.inputs[:3])
        gradients = [builder.new(shape, forward.inputs.dtype, strides) for shape, strides in layouts]
        wanted = returns_row_terms and forward.recomputes_row_terms, returns_row_terms or forward.weights.sinks
        lse, delta = (builder.new(forward.lse_shape, torch.float32) if each else None for each in wanted)
        plan_backward(forward.prepared(builder), upstream, [*map(layout.view, gradients)], lse, delta, builder)
        return *gradients, lse, delta

    def run(self, planned: Planned, call: Call, tensors: Tensors) -> Results:
        (forward, upstream, returns_row_terms), plan, _ = planned
        if plan:
            *gradients, lse, delta = plan.run(tensors)
        else:
            *gradients, lse, delta = differentiate_in_pytorch(
                forward, tensors, *(x and x.bind(tensors) for x in upstream)
            )
        dsinks = None if call.sinks is None else sinks_gradient(call.sinks, upstream.lse.bind(tensors), delta)
        if not returns_row_terms:
            return *gradients, dsinks, None, None
        return *gradients, dsinks, lse if forward.recomputes_row_terms else None, delta

    def fake(self, call: Call) -> Results:
        rows = None if call.learned is None else call.lse
        likes = call.q, call.k, call.v, call.sinks, rows if call.recomputes_row_terms() else None, rows
        return tuple([None if x is None else x.new_empty(x.shape) for x in likes])

    def differentiable_fields(self, call: Call) -> Collection[str]:
        return self.call_type._fields

    def gradients(self, call: Call, results: Results, grads: Results, needs: Call) -> dict[str, Any]:
        raise NotImplementedError(
            "fa3's attention has no second derivative: its backward pass cannot be differentiated"
        )


BACKWARD = Backward()


@functools.lru_cache(maxsize=256)
def _backward_form(form: Form) -> tuple[Form, Callable[[Tensors], Tensors]]:
    """For a forward call's form: that of its backward call, and what picks that one's tensors from the forward call's,
    its results and dO."""
    added = [Call._fields.index(name) for name in ("out", "lse", "dout")]
    places = [place for place, kind in enumerate(form.types) if issubclass(kind, torch.Tensor)] + added
    types = (torch.Tensor if place in added else kind for place, kind in enumerate(form.types))
    return BACKWARD.form_of(*types), picker([places.index(place) for place in sorted(places)])


def known_gradients(form: Form, settings: tuple[Any, ...], saved: Tensors, grads: Results) -> Results | None:
    """dQ, dK and dV, if the backward call is an ordinary one that has a plan. Most of a small step is host time."""
    dout, dlse = grads
    if dout is None or dlse is not None or is_intercepted() or torch.is_grad_enabled():
        return None
    own_form, pick = _backward_form(form)
    tensors = pick((*saved, dout))
    planned = BACKWARD.known_plan(own_form, settings, tensors, False)
    if not planned or not planned.plan or torch.are_deterministic_algorithms_enabled():
        return None
    return planned.plan.run(tensors)[:3]
