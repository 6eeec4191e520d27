"""The forward operation with a third result: each row's largest visible score."""

from typing import Any

import torch

from .._base.checks import check_flag
from .._base.plan import PlanBuilder, Results
from .._base.sharding import Axes
from .._base.signature import Form
from .._base.spec import Spec, Tensors
from .call import Call
from .gradients import known_gradients
from .planner import plan_attention
from .problem import Problem
from .run import Forward, attend, taken_apart


class ForwardWithMaxima(Forward):
    name, result_count = "attention_with_maxima", 3

    def check(self, call: Call) -> Problem:
        problem = super().check(call)
        # The kernel finds a row's maximum beside its LSE.
        return problem._replace(weights=problem.weights._replace(tracks_maxima=True), needs_lse=True)

    def plan(self, problem: Problem, builder: PlanBuilder) -> tuple[Spec | None, ...] | None:
        if problem.is_empty:
            return None
        maxima = builder.new(problem.lse_shape, torch.float32)
        return *plan_attention(problem._replace(weights=problem.weights._replace(maxima=maxima)), builder), maxima

    def fake(self, call: Call) -> Results:
        out, lse = super().fake(call)
        return out, lse, torch.empty_like(lse)

    def gradients(self, call: Call, results: Results, grads: Results, needs: Call) -> dict[str, Any]:
        return super().gradients(call, results[:2], grads[:2], needs)

    @staticmethod
    def quick_gradients(form: Form, settings: tuple[Any, ...], saved: Tensors, grads: Results) -> Results | None:
        return known_gradients(form, settings, saved[:-1], grads[:2])

    def axes(self, call: Call) -> tuple[dict[str, Axes], tuple[Axes, ...]]:
        fields, (out, lse) = super().axes(call)
        return fields, (out, lse, lse)


WITH_MAXIMA = ForwardWithMaxima()


def attend_with_max_logit(call: Call, wanted: Any) -> Any:
    if not check_flag("return_max_logit", wanted):
        return attend(call)
    out, lse, maxima = WITH_MAXIMA.execute(taken_apart(call))
    by_head = maxima.detach().transpose(0, -2).flatten(1)
    max_logit = by_head.amax(1) if by_head.shape[1] else by_head.new_full(by_head.shape[:1], -torch.inf)
    return (out, lse, max_logit) if call.return_lse else (out, max_logit)
