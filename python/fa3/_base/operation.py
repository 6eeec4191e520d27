"""The one path of every call: recognise it, check and plan it if it is new, and run it."""

import functools
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any, ClassVar, Generic, NamedTuple, NoReturn

import torch

from .autograd import apply_eagerly
from .checks import check_tensor
from .operators import Operator
from .plan import Gpu, LoadedPlan, Plan, PlanBuilder, Results
from .sharding import Axes
from .signature import PLAIN_TYPES, CallT, Form, Signature, note_fields, signature_of, specs_of
from .spec import Spec, Tensors
from .torch_private import is_intercepted, is_lazy

MOST_PLANS = 1024  # of each operation


class Planned(NamedTuple):
    problem: Any
    plan: LoadedPlan | None  # None on the CPU, and where there is nothing to launch
    differentiable: bool  # some input requires a gradient


class Operation(Generic[CallT]):
    """A subclass says what its calls mean, in the methods of the first section. `execute` makes one."""

    name: ClassVar[str]
    call_type: ClassVar[Any]  # a NamedTuple, in which the fields that may hold tensors are annotated so
    result_count: ClassVar[int] = 1
    written: ClassVar[tuple[str, ...]] = ()  # the fields that it changes in place
    has_gradients: ClassVar[bool] = False

    def check(self, call: CallT) -> Any:
        """Refuses a bad call, which has Specs for tensors. Returns the problem: what the methods below need of it."""
        raise NotImplementedError

    def plan(self, problem: Any, builder: PlanBuilder) -> tuple[Spec | None, ...] | None:
        """Writes the launches, and returns the results; or None if there is nothing to launch."""
        raise NotImplementedError

    def in_pytorch(self, problem: Any, call: CallT, tensors: Tensors) -> Results:
        """The CPU twin. It also gives the results where there is nothing to launch."""
        raise NotImplementedError

    def fake(self, call: CallT) -> Results:
        """Empty results. Sizes may be symbolic or unknown here, so it must not compare them."""
        raise NotImplementedError

    def run(self, planned: Planned, call: CallT, tensors: Tensors) -> Results:
        """Override it for what depends on values or on addresses, and so has to be looked at in every call."""
        return planned.plan.run(tensors) if planned.plan else self.in_pytorch(planned.problem, call, tensors)

    def tidied(self, call: CallT) -> CallT:
        """Another call to run in place of this one. It is asked only of calls that have no plan."""
        return call

    def differentiable_fields(self, call: CallT) -> Collection[str]:
        return ()

    def gradients(self, call: CallT, results: Results, grads: Results, needs: CallT) -> dict[str, Any]:
        """By field. The gradient of a result that was not used is None.

        In place of each tensor, `needs` tells whether its gradient is asked for.
        """
        raise NotImplementedError

    def quick_gradients(self, form: Form, settings: tuple[Any, ...], saved: Tensors, grads: Results) -> Results | None:
        """Those of its first three tensors, without assembling the call again; or None to leave it to `gradients`.

        `saved` has the call's tensors, and then its results.
        """
        return None

    def argument_name(self, call: CallT, field: str) -> str:
        """What the user knows a field as."""
        return field

    def axes(self, call: CallT) -> tuple[dict[str, Axes], tuple[Axes, ...]]:
        """Along which the fields and the results can be sharded. The first field's sharding is followed."""
        return {}, (Axes(),) * self.result_count

    def localized(self, call: CallT, shard: dict[str, int]) -> CallT:
        """Adjusts a call on shards. `shard` tells which of those along the "batch" and the "heads" they are."""
        return call

    def folds(self, call: CallT) -> bool:
        """Whether vmap may join its axis with the first of every tensor, and need not loop."""
        return False

    # The path itself.

    def __init__(self) -> None:
        note_fields(self.call_type)
        self._has_listed = self.call_type._fields[-1] == "listed"
        self.form_of = functools.lru_cache(maxsize=256)(functools.partial(Form, self.call_type))
        self._plans: OrderedDict[Signature, Planned] = OrderedDict()
        self.operator = Operator(self)
        OPERATIONS.append(self)

    def execute(self, call: CallT, below_dispatcher: bool = False) -> Results:
        """A caller that PyTorch's dispatcher has called says so: modes, subclasses and autograd have had their turn."""
        if not below_dispatcher and is_intercepted():
            return self.through_operator(call)
        arguments = call + call[-1] if self._has_listed and call[-1] else call
        form = self.form_of(*map(type, arguments))
        if not (form.is_plain or below_dispatcher):
            return self.through_operator(call)
        tensors, settings = form.tensors(arguments), form.settings(arguments)
        try:
            signature = signature_of(form, not below_dispatcher and torch.is_grad_enabled(), settings, tensors)
            planned = self._plans.get(signature)
        except (RuntimeError, TypeError):  # a tensor has no strides or no memory, or a setting cannot be hashed
            if below_dispatcher:
                raise
            return self.through_operator(call)
        if planned is None:
            planned = self.refilled(signature, call)
            if planned is None:
                if any(map(is_lazy, tensors)) and not below_dispatcher:
                    return self.through_operator(call)
                self._check_tensors(call, form.named(tensors), below_dispatcher)
                if (other := self.tidied(call)) is not call:
                    return self.execute(other, below_dispatcher)
                planned = self.plan_anew(signature, call, tensors)
            remember(self._plans, signature, planned)
        if planned.differentiable:
            return apply_eagerly(self, form, settings, planned, call, tensors)
        return self.run(planned, call, tensors)

    def through_operator(self, call: CallT) -> Results:
        return self.operator(call)

    def refilled(self, signature: Signature, call: CallT) -> Planned | None:
        """A plan that is made quickly from that of a similar call, if the operation knows how."""
        return None

    def plan_anew(self, signature: Signature, call: CallT, tensors: Tensors) -> Planned:
        form, grad_enabled, settings = signature[:3]
        specs = specs_of(tensors, grad_enabled)
        problem, plan = self.check(form.assemble(settings, specs)), None
        for name, tensor in form.named(tensors):
            if not tensor.data_ptr() and tensor.numel():
                raise ValueError(f"{self.argument_name(call, name)} has no memory: its storage was freed")
        if tensors[0].is_cuda:
            device = tensors[0].get_device()
            found = self.make_plan(problem, Gpu.at(device), specs)
            plan = found.load(device) if found else None
        return Planned(problem, plan, any(spec.requires_grad for spec in specs))

    def make_plan(self, problem: Any, gpu: Gpu, specs: list[Spec]) -> Plan | None:
        builder = PlanBuilder(gpu, specs)
        results = self.plan(problem, builder)
        return None if results is None else builder.finish(results)

    def take_apart(self, call: CallT) -> tuple[Form, tuple[Any, ...], tuple[Any, ...]]:
        """Its form, its settings and its tensors."""
        arguments = call + call[-1] if self._has_listed else call
        form = self.form_of(*map(type, arguments))
        return form, form.settings(arguments), form.tensors(arguments)

    def named_tensors(self, call: CallT) -> list[tuple[str, torch.Tensor]]:
        fields = zip(self.call_type._fields, call, strict=True)
        named = [(name, value) for name, value in fields if isinstance(value, torch.Tensor)]
        return named + [("listed", tensor) for tensor in call[-1]] if self._has_listed else named

    def check_tensors(self, call: CallT) -> None:
        """What a Spec does not show. torch.compile can follow it."""
        self._check_tensors(call, self.named_tensors(call), False)

    def _check_tensors(self, call: CallT, named: Iterable[tuple[str, torch.Tensor]], below_dispatcher: bool) -> None:
        differentiable = self.differentiable_fields(call)
        for name, tensor in named:
            check_tensor(self.argument_name(call, name), tensor, below_dispatcher or name in differentiable)

    def check_only(self, call: CallT) -> Any:
        """The checks that need no values, for tensors of any kind."""
        self.check_tensors(call)
        form, settings, tensors = self.take_apart(call)
        return self.check(form.assemble(settings, specs_of(tensors, torch.is_grad_enabled(), addressed=False)))

    def known_plan(self, form: Form, settings: tuple[Any, ...], tensors: Tensors, grad_enabled: bool) -> Planned | None:
        """For a call that was taken apart."""
        if not PLAIN_TYPES.issuperset(map(type, tensors)):
            return None
        try:
            return self._plans.get(signature_of(form, grad_enabled, settings, tensors))
        except (RuntimeError, TypeError):
            return None

    def check_ahead(self, call: CallT) -> None:
        """`check_only` for a call that is about to be made. It costs little if such a call was planned before."""
        if not self.known_plan(*self.take_apart(call), torch.is_grad_enabled()):
            self.check_only(self.tidied(call))

    def refuse(self, call: CallT, field: str) -> NoReturn:
        """For a call that an operator cannot take. Its own checks say best why."""
        self.check_only(call)
        raise TypeError(f"{self.argument_name(call, field)} cannot be {getattr(call, field)!r}")

    def forget_plans(self) -> None:
        self._plans.clear()


OPERATIONS: list[Operation[Any]] = []


def remember(cache: OrderedDict[Any, Any], key: Any, value: Any) -> None:
    """The oldest entry goes first, used or not: keeping track of use would cost every call."""
    cache[key] = value
    if len(cache) > MOST_PLANS:
        cache.popitem(last=False)
