"""Some calls differ from a planned one only in numbers that the kernels read. They get a copy of its plan, with those.

Decoding over a dense K and V meets a new length at every step, and each layer of a model may have descales of its own.
Such a copy keeps the old Problem, of which a run on the GPU reads neither the scales nor a dense batch's length.
"""

from collections import OrderedDict
from typing import Any

from .._base.descales import known_factor
from .._base.operation import Planned, remember
from .._base.plan import LoadedPlan
from .._base.signature import FACTS, FIRST_FACT, Signature, changed
from .._base.sizes import MAX_LENGTH
from .call import Call
from .choice import decode_limits_passed, decodes_only
from .kernels.params import VARIABLES
from .kernels.short import SHORT_TOKENS, has_many_streams
from .policies.scores import known_scale
from .policies.visibility import simplest_window
from .problem import Problem
from .resize import family_of, is_resizable, resized

_K, _V = FIRST_FACT + FACTS, FIRST_FACT + 2 * FACTS  # where a signature has their shapes, and after those their strides
_SCALES = ("softmax_scale", "q_descale", "k_descale", "v_descale")


class Refills:
    def __init__(self) -> None:
        self._by_family: OrderedDict[Signature, Planned] = OrderedDict()
        self.by_size: OrderedDict[Signature, Planned] = OrderedDict()  # see resize.py

    def offer(self, signature: Signature, call: Call, planned: Planned) -> None:
        weights = planned.problem.weights
        # The quantiser reads the scale too, and dropout has a share in V's.
        if planned.plan and not weights.quantizes and not weights.dropout:
            remember(self._by_family, _without_scales(signature, call), planned)
            self._offer_to_grow(signature, planned)
            self._offer_to_resize(family_of(signature, call), planned)

    def _offer_to_resize(self, family: Signature | None, planned: Planned) -> None:
        if family and is_resizable(planned):
            remember(self.by_size, family, planned)

    def _offer_to_grow(self, signature: Signature, planned: Planned) -> None:
        problem: Problem = planned.problem
        is_simple = not (problem.sequences.listed or problem.visibility.masked or problem.scores.bias or problem.out)
        grows = is_simple and decodes_only(problem) and _may_grow(problem, problem.inputs.keys)
        if grows and problem.inputs.k.is_addressable and problem.inputs.v.is_addressable:
            remember(self._by_family, _without_keys(signature), planned)

    def find(self, signature: Signature, call: Call) -> Planned | None:
        """None leaves the call to the checks and the planner, also if it is a bad one."""
        if (family := family_of(signature, call)) and (known := self.by_size.get(family)):
            return resized(known, signature, call)
        if (known := self._by_family.get(_without_keys(signature))) and (values := _key_values(known, signature, call)):
            return _refilled(known, len(VARIABLES), values)
        if known := self._by_family.get(_without_scales(signature, call)):
            scales = known_scale(call, known.problem.inputs.head_dim), known_factor("v_descale", call.v_descale)
            refilled = _refilled(known, 0, scales)
            self._offer_to_grow(signature, refilled)
            self._offer_to_resize(family, refilled)
            return refilled
        return None

    def clear(self) -> None:
        self._by_family.clear()
        self.by_size.clear()


def _may_grow(problem: Problem, keys: int) -> bool:
    """Many short sequences have a kernel of their own, whose grid follows their length."""
    return keys > SHORT_TOKENS or not has_many_streams(problem)


def _refilled(known: Planned, first: int, values: tuple[Any, ...]) -> Planned:
    problem, plan, differentiable = known
    assert plan is not None
    stages = tuple([stage.with_values(first, values) if stage.has_variables else stage for stage in plan.stages])
    return Planned(problem, LoadedPlan(plan.buffers, stages, *plan[2:]), differentiable)


def _without_keys(signature: Signature) -> Signature:
    return signature[:_K] + signature[_K + 2 : _V] + signature[_V + 2 :]


def _without_scales(signature: Signature, call: Call) -> Signature:
    form, grad_enabled = signature[:2]
    return form, grad_enabled, form.settings(changed(call, **dict.fromkeys(_SCALES))), *signature[FIRST_FACT:]


def _key_values(known: Planned, signature: Signature, call: Call) -> tuple[int, ...] | None:
    """For the decode kernel's KEY_FIELDS, if K and V have only grown or shrunk and the planner would choose alike."""
    if len(signature[_K]) != 4 or len(signature[_V]) != 4:
        return None
    old, visibility = known.problem.inputs, known.problem.visibility
    k = _grown(old.k.shape, signature[_K], signature[_K + 1], call.heads_first, old.k.dtype.itemsize)
    v = _grown(old.v.shape, signature[_V], signature[_V + 1], call.heads_first, old.k.dtype.itemsize)
    if k is None or v is None or not 0 < (keys := k[0]) == v[0] <= MAX_LENGTH or not _may_grow(known.problem, keys):
        return None
    if simplest_window(call.window_size, call.causal, old.queries, keys) != visibility.window:
        return None
    seen = visibility.most_keys_seen
    if decode_limits_passed(seen(keys)) != decode_limits_passed(seen(old.keys)):
        return None
    return k + v[1:]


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
