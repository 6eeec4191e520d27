"""Decoding over a dense K and V meets a new length at every step. The last plan then serves, with new lengths in it."""

from collections import OrderedDict
from typing import Any

from .._base.operation import Planned, Signature, remember
from .._base.plan import LoadedPlan
from .._base.sizes import MAX_LENGTH
from .._base.spec import Spec
from .call import Call
from .choice import decodes_only, splits_decoding
from .kernels.decode import fill_keys
from .policies.visibility import simplest_window
from .problem import Problem

_K, _V = 4, 5  # the places of their facts in a signature


def _family(signature: Signature) -> tuple[Any, ...]:
    """The signature without the shapes and strides of K and V."""
    return *signature[:_K], signature[_K][2:], signature[_V][2:], *signature[_V + 1 :]


def _grown(spec: Spec, facts: tuple[Any, ...], heads_first: bool) -> Spec | None:
    """The new K or V, if only its length and its strides differ, and the kernel can read it in place."""
    (batch, tokens, heads, dim), (batch_stride, token_stride, head_stride, dim_stride) = facts[:2]
    if heads_first:
        tokens, heads, token_stride, head_stride = heads, tokens, head_stride, token_stride
    if spec.shape != (batch, spec.shape[1], heads, dim):
        return None
    grown = Spec((batch, tokens, heads, dim), (batch_stride, token_stride, head_stride, dim_stride), *spec[2:])
    return grown if grown.is_addressable else None


class Refills:
    def __init__(self) -> None:
        self._by_family: OrderedDict[Any, Planned] = OrderedDict()

    def offer(self, signature: Signature, planned: Planned) -> None:
        """Keeps the plan if all that it does is to decode K and V where they lie."""
        problem: Problem = planned.problem
        inputs = problem.inputs
        is_simple = not (problem.sequences.listed or problem.visibility.mask or problem.out)
        in_place = planned.plan and inputs.k.is_addressable and inputs.v.is_addressable
        if is_simple and in_place and decodes_only(problem):
            remember(self._by_family, _family(signature), planned)

    def find(self, signature: Signature, call: Call) -> Planned | None:
        """None leaves the call to the checks and the planner, also if it is a bad one."""
        known = self._by_family.get(_family(signature)) if len(signature) > _V else None
        if known is None or len(signature[_K][0]) != 4 or len(signature[_V][0]) != 4:
            return None
        problem, plan, differentiable = known
        old, visibility = problem.inputs, problem.visibility
        k, v = _grown(old.k, signature[_K], call.heads_first), _grown(old.v, signature[_V], call.heads_first)
        if k is None or v is None or not 0 < (keys := k.shape[1]) == v.shape[1] <= MAX_LENGTH:
            return None
        if simplest_window(call.window_size, call.causal, old.queries, keys) != visibility.window:
            return None
        if splits_decoding(visibility.most_keys_seen(keys)) != splits_decoding(visibility.most_keys_seen(old.keys)):
            return None
        assert plan is not None
        stages = (plan.stages[0].refilled(fill_keys, k, v, keys),)
        # The problem keeps the old length. A run reads it only for ragged batches and for `out`.
        return Planned(problem, LoadedPlan(plan.buffers, stages, *plan[2:]), differentiable)

    def clear(self) -> None:
        self._by_family.clear()
