"""Decoding over a dense K and V meets a new length at every step. The last plan then serves, with new lengths in it."""

from collections import OrderedDict
from typing import Any

from .._base.operation import Planned, remember
from .._base.plan import LoadedPlan
from .._base.signature import FACTS, FIRST_FACT, Signature
from .._base.sizes import MAX_LENGTH
from .call import Call
from .choice import decodes_only, splits_decoding
from .kernels.decode import key_values
from .policies.visibility import simplest_window
from .problem import Problem

_K, _V = FIRST_FACT + FACTS, FIRST_FACT + 2 * FACTS  # where a signature has their shapes, and after those their strides


def _family(signature: Signature) -> tuple[Any, ...]:
    """The signature without the shapes and strides of K and V."""
    return signature[:_K] + signature[_K + 2 : _V] + signature[_V + 2 :]


def _grown(old: tuple[int, ...], shape: Any, strides: Any, heads_first: bool, itemsize: int) -> tuple[int, ...] | None:
    """The new length of K or V and its strides in bytes, if nothing else differs and it can be read in place."""
    (batch, tokens, heads, dim), (batch_stride, token_stride, head_stride, dim_stride) = shape, strides
    if heads_first:
        tokens, heads, token_stride, head_stride = heads, tokens, head_stride, token_stride
    if old != (batch, old[1], heads, dim) or dim_stride != 1:
        return None
    if (batch_stride | token_stride | head_stride) * itemsize % 16:
        return None
    return tokens, batch_stride * itemsize if batch > 1 else 0, token_stride * itemsize, head_stride * itemsize


class Refills:
    def __init__(self) -> None:
        self._by_family: OrderedDict[Any, Planned] = OrderedDict()

    def offer(self, signature: Signature, planned: Planned) -> None:
        """Keeps the plan if all that it does is to decode K and V where they lie."""
        problem: Problem = planned.problem
        is_simple = planned.plan and not (problem.sequences.listed or problem.visibility.mask or problem.out)
        if is_simple and decodes_only(problem) and problem.inputs.k.is_addressable and problem.inputs.v.is_addressable:
            remember(self._by_family, _family(signature), planned)

    def find(self, signature: Signature, call: Call) -> Planned | None:
        """None leaves the call to the checks and the planner, also if it is a bad one."""
        known = self._by_family.get(_family(signature))
        if known is None or len(signature[_K]) != 4 or len(signature[_V]) != 4:
            return None
        problem, plan, differentiable = known
        old, visibility, itemsize = problem.inputs, problem.visibility, problem.inputs.k.dtype.itemsize
        k = _grown(old.k.shape, signature[_K], signature[_K + 1], call.heads_first, itemsize)
        v = _grown(old.v.shape, signature[_V], signature[_V + 1], call.heads_first, itemsize)
        if k is None or v is None or not 0 < (keys := k[0]) == v[0] <= MAX_LENGTH:
            return None
        if simplest_window(call.window_size, call.causal, old.queries, keys) != visibility.window:
            return None
        if splits_decoding(visibility.most_keys_seen(keys)) != splits_decoding(visibility.most_keys_seen(old.keys)):
            return None
        assert plan is not None
        stages = (plan.stages[0].with_values(key_values(keys, k[1:], v[1:])),)
        # The problem keeps the old length. A run reads it only for ragged batches and for `out`.
        return Planned(problem, LoadedPlan(plan.buffers, stages, *plan[2:]), differentiable)

    def clear(self) -> None:
        self._by_family.clear()
