"""The forward operation, and `attend`, through which every attention call reaches it."""

from collections.abc import Collection
from typing import Any

import torch

from .._base.checks import is_flag, reads_values
from .._base.descales import read_host_descales
from .._base.dtypes import FLOATS, FP8, output_dtype
from .._base.memory import overlaps_inputs
from .._base.operation import Planned
from .._base.plan import PlanBuilder, Results
from .._base.scaled_rows import LATENT, has_scaled_rows
from .._base.sharding import Axes
from .._base.signature import PLAIN_TYPES, Signature, changed
from .._base.sizes import MAX_SMALL_DIM
from .._base.spec import Spec, Tensors
from .._base.torch_private import is_any_autocast_enabled, is_intercepted
from .._hooks.masks import record_mask
from .._hooks.record import record
from .._operations.masks import PackedMask, is_block_mask, pack_mask
from .._operations.transpose import TransposedV
from .base import AttentionOperation
from .call import BIAS, Call
from .cpu.forward import attend_in_pytorch
from .gradients import BACKWARD, known_gradients
from .learned import LEARNED
from .planner import plan_attention
from .policies.visibility import check_window_type
from .problem import Problem, check_call, check_out
from .refill import Refills

_SCORE_MOD = Call._fields.index("score_mod")
_DIFFERENTIABLE = ("q", "k", "v", "sinks", "bias", "listed")


def attend(call: Call) -> Any:
    """Returns the output, or that and the LSE."""
    results = FORWARD.execute(taken_apart(call))
    return results if call.return_lse else results[0]


def taken_apart(call: Any) -> Call:
    """With only tensors and plain values in it."""
    window = call.window_size
    # A signature would not tell (1, 0) from (1.0, 0), and cannot hold a list.
    if not (type(window) is tuple and len(window) == 2 and type(window[0]) is int and type(window[1]) is int):
        check_window_type(window)
        call = changed(call, window_size=tuple(window))
    if call.score_mod is not None:
        values = list(call)  # quicker than `changed`
        values[_SCORE_MOD], values[-1] = record(call.score_mod, call.q)
        call = Call(*values)
    if call.mask is not None and not isinstance(call.mask, torch.Tensor):
        call = _with_mask_taken_apart(call, pack_mask(call.mask) if is_block_mask(call.mask) else call.mask)
    if type(call.v) is TransposedV and call.kind is None:
        call = changed(call, v=call.v._data, v_size=(call.v.shape[1], call.v.shape[3]))
    return call


def _with_mask_taken_apart(call: Call, mask: Any) -> Call:
    function = mask if callable(mask) else None
    if isinstance(mask, PackedMask):
        call = changed(call, mask=mask._bits, mask_cells=mask._cells, mask_shape=tuple(mask.shape))
        function = mask._function
    if function is None:
        return call
    text, listed = record_mask(function, call.q, call.listed)
    return changed(call, mask=None, mask_mod=text, listed=listed)


def autocast_inputs(*inputs: Any) -> tuple[Any, ...]:
    """Inputs that the kernels take as they are keep their dtype."""
    if not is_any_autocast_enabled() or not all(isinstance(x, torch.Tensor) and x.dtype in FLOATS for x in inputs):
        return inputs
    dtype, device_type = inputs[0].dtype, inputs[0].device.type
    if (dtype != torch.float32 and all(x.dtype == dtype for x in inputs)) or not torch.is_autocast_enabled(device_type):
        return inputs
    return tuple([x.to(torch.get_autocast_dtype(device_type)) for x in inputs])


def _autocast(call: Call) -> Call:
    if call.reads_cache():
        return call
    q, k, v = autocast_inputs(call.q, call.k, call.v)
    return call if q is call.q and k is call.k and v is call.v else changed(call, q=q, k=k, v=v)


def _without_out(call: Call) -> Call:
    return changed(call, out=None, half_output=call.wants_half_output())


def _v_lies_in_k(call: Call) -> bool:
    """Only the kernels for large heads gain from knowing."""
    k, v = call.k, call.v
    if is_intercepted() or not PLAIN_TYPES.issuperset((type(k), type(v))) or not k.is_cuda or k.ndim == 0:
        return False
    is_view = k.data_ptr() == v.data_ptr() and k.stride() == v.stride() and v.shape[-1] <= k.shape[-1]
    return is_view and k.shape[-1] > MAX_SMALL_DIM


def _reads_q_in_parts(call: Call) -> bool:
    """The kernels for a latent cache can, in 16 bits."""
    q, tail = call.q, call.q_tail
    is_latent = call.kind == "paged" and call.v_in_k and q.shape[-1] == call.v.shape[-1] == LATENT
    is_alike = tail is not None and (tail.shape[:-1], tail.dtype, tail.device) == (q.shape[:-1], q.dtype, q.device)
    return bool(is_latent and is_alike and q.is_cuda and q.itemsize == 2)


def _with_whole_q(call: Call) -> Call:
    return call if call.q_tail is None else changed(call, q=torch.cat((call.q, call.q_tail), -1), q_tail=None)


class Forward(AttentionOperation):
    name, result_count, has_gradients = "attention", 2, True

    def __init__(self) -> None:
        super().__init__()
        self.refills = Refills()

    def check(self, call: Call) -> Problem:
        return check_call(call)

    def plan(self, problem: Problem, builder: PlanBuilder) -> tuple[Spec | None, ...] | None:
        return None if problem.is_empty else plan_attention(problem, builder)

    def run(self, planned: Planned, call: Call, tensors: Tensors) -> Results:
        problem, plan, _ = planned
        if call.kind is not None and call.kind != "sparse" and reads_values(call.q):
            is_shared = plan and call.kind == "paged"  # its Problem may be that of a batch of another size
            (self.check_only(call) if is_shared else problem).check_values(tensors)
        if call.out is None:
            return plan.run(tensors) if plan else attend_in_pytorch(problem, tensors)
        if plan and not overlaps_inputs(tensors, (problem.out.number,), plan.spans):
            torch.autograd.graph.increment_version(call.out)
            return plan.run(tensors)
        out, *others = self.execute(_without_out(call), True) if plan else attend_in_pytorch(problem, tensors)
        return call.out.copy_(out), *others

    def tidied(self, call: Call) -> Call:
        call = _autocast(call)
        if not call.v_in_k and _v_lies_in_k(call):
            call = changed(call, v_in_k=True)
        if call.q_tail is not None and not _reads_q_in_parts(call):
            call = _with_whole_q(call)
        descales = read_host_descales(call, ("q_descale", "k_descale", "v_descale"))
        return super().tidied(changed(call, **descales) if descales else call)

    def through_operator(self, call: Call) -> Results:
        """The operator changes no tensor, and always gives the LSE, which a backward pass may need."""
        call = _autocast(_with_whole_q(call))
        self.check_tensors(call)
        if not is_flag(call.return_lse):
            self.refuse(call, "return_lse")
        out, *others = super().through_operator(changed(_without_out(call), return_lse=True))
        if call.out is None:
            return out, *others
        check_out(call.out, call.q, out.shape[-1], out.requires_grad)
        return call.out.copy_(out), *others

    def fake(self, call: Call) -> Results:
        q, value_dim = call.q, call.v.shape[-1] if call.v_size is None else call.v_size[1]
        value_dim = LATENT if call.reads_cache() and has_scaled_rows(call.v) else value_dim
        *batch, queries, heads, _ = q.shape
        if len(batch) != (0 if call.is_ragged() else 1):
            raise ValueError("q has the wrong number of axes")
        out = q.new_empty((*batch, queries, heads, value_dim), dtype=output_dtype(q.dtype, call.half_output))
        return out, q.new_empty((*batch, heads, queries), dtype=torch.float32)

    def differentiable_fields(self, call: Call) -> Collection[str]:
        return () if call.reads_cache() or getattr(call.q, "dtype", None) == FP8 else _DIFFERENTIABLE

    def gradients(self, call: Call, results: Results, grads: Results, needs: Call) -> dict[str, Any]:
        (out, lse), (dout, dlse) = results, grads
        dout = torch.zeros_like(out) if dout is None else dout
        learns = needs.bias or any(needs.listed)
        call = changed(call, out=out, lse=lse, dout=dout, dlse=dlse, learned=BIAS if learns else None)
        dq, dk, dv, dsinks, exact_lse, delta = BACKWARD.execute(call)
        found = {"q": dq, "k": dk, "v": dv, "sinks": None if call.sinks is None else dsinks}
        if learns:
            call = changed(call, lse=exact_lse if call.recomputes_row_terms() else lse, delta=delta)
            found["bias"], *found["listed"] = (
                LEARNED.execute(changed(call, learned=number))[0] if needed else None
                for number, needed in enumerate((needs.bias, *needs.listed), BIAS)
            )
        return found

    quick_gradients = staticmethod(known_gradients)

    def axes(self, call: Call) -> tuple[dict[str, Axes], tuple[Axes, ...]]:
        axes = self.field_axes(call)
        return axes, (axes["out"], axes["lse"])

    def refilled(self, signature: Signature, call: Call) -> Planned | None:
        return self.refills.find(signature, call)

    def plan_anew(self, signature: Signature, call: Call, tensors: Tensors) -> Planned:
        planned = super().plan_anew(signature, call, tensors)
        self.refills.offer(signature, call, planned)
        return planned

    def forget_plans(self) -> None:
        super().forget_plans()
        self.refills.clear()


FORWARD = Forward()
