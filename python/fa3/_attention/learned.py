"""The operation that differentiates the bias, or one tensor that the hook reads. It follows the backward operation."""

from typing import Any, NamedTuple

import torch

from .._base.operation import Planned
from .._base.plan import PlanBuilder, Results
from .._base.signature import changed
from .._base.spec import Spec, Tensors
from .._hooks.bound import CAPTURED_NAME
from .._hooks.tape import is_host_scalar
from .call import BIAS, Call
from .cpu.learned import learned_gradient_in_pytorch
from .gradients import Backward
from .kernels.learned import INTEGER_UNIT, LearnedPlanner
from .problem import Problem, check_call


class LearnedProblem(NamedTuple):
    forward: Problem
    dout: Spec
    lse: Spec
    delta: Spec
    number: int | None  # among the hook's tensors; or BIAS; or None for a tensor that only the mask reads


def _learned(call: Any) -> Any:
    return call.bias if call.learned == BIAS else call.listed[call.learned]


class Learned(Backward):
    name, result_count = "attention_learned_gradient", 1

    def tidied(self, call: Any) -> Call:
        tidy = super().tidied(call)
        if tidy is call or call.learned == BIAS:
            return tidy
        if is_host_scalar(_learned(call)):
            raise ValueError(f"{CAPTURED_NAME} requires a gradient, so it must be on q's device, {call.q.device}")
        return changed(tidy, learned=call.learned - sum(map(is_host_scalar, call.listed[: call.learned])))

    def check(self, call: Any) -> Any:
        problem = check_call(changed(call, out=None))
        number: int | None = BIAS
        if call.learned != BIAS:
            captured = problem.scores.hook.captured if problem.scores.hook else ()
            number = captured.index(_learned(call)) if _learned(call) in captured else None
        dout = problem.inputs.layout.view(call.dout)
        return LearnedProblem(problem, dout, call.lse.with_axes(3), call.delta.with_axes(3), number)

    def plan(self, problem: Any, builder: PlanBuilder) -> tuple[Spec | None, ...] | None:
        forward, dout, lse, delta, number = problem
        if forward.is_empty or number is None:
            return None
        forward = forward.prepared(builder)
        planner = LearnedPlanner(forward, dout, lse, delta, builder)
        return (planner.of_bias(), None) if number == BIAS else planner.of_captured(forward.scores.hook, number)

    def run(self, planned: Planned, call: Call, tensors: Tensors) -> Results:
        (forward, *upstream, number), plan, _ = planned
        like = _learned(call)
        if plan:
            sums, largest = plan.run(tensors)
            if largest is not None:
                sums = sums * (largest.double() / INTEGER_UNIT)
            if number == BIAS and sums.numel() != like.numel():
                sums = sums.sum_to_size(forward.scores.bias.shape)
        else:
            sums = like.new_zeros(like.shape, dtype=torch.float32)
            if not forward.is_empty and number is not None:
                dout, lse, delta = (x.bind(tensors) for x in upstream)
                learned_gradient_in_pytorch(forward, tensors, dout, lse, delta, number, sums)
        return (sums.view(like.shape).to(like.dtype),)

    def fake(self, call: Call) -> Results:
        return (_learned(call).new_empty(_learned(call).shape),)


LEARNED = Learned()
