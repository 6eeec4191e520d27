"""Gradients in eager mode and under torch.func. Graphs get theirs from the operators, by the same `gradients`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .plan import Results
from .signature import Form
from .torch_private import quick_apply

if TYPE_CHECKING:
    from .operation import Operation, Planned


class _Recipe:
    """A call without its tensors, which only `save_for_backward` may keep. torch.func would look inside a tuple."""

    __slots__ = ("form", "operation", "settings")

    def __init__(self, operation: "Operation[Any]", form: Form, settings: tuple[Any, ...]) -> None:
        self.operation, self.form, self.settings = operation, form, settings


def _keep(ctx: Any, recipe: _Recipe, tensors: tuple[torch.Tensor, ...], results: Results) -> None:
    ctx.recipe = recipe
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *results)


def _backward(ctx: Any, *grads: torch.Tensor | None) -> Results:
    recipe, saved = ctx.recipe, ctx.saved_tensors
    operation, form, settings, count = recipe.operation, recipe.form, recipe.settings, len(saved) - len(grads)
    needs = ctx.needs_input_grad[2:]
    if not any(needs[3:]) and (found := operation.quick_gradients(form, settings, saved, grads)):
        return None, None, *found, *(None,) * (count - len(found))
    by_name = operation.gradients(
        form.assemble(settings, saved[:count]), saved[count:], grads, form.assemble(settings, needs)
    )
    return None, None, *form.in_order(by_name, count)


class Fa3Eager(torch.autograd.Function):
    """It has no `setup_context`, which would add more host time than a whole call takes."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, work: tuple["Planned", Any], *tensors: torch.Tensor) -> Results:
        results = recipe.operation.run(*work, tensors)
        _keep(ctx, recipe, tensors, results)
        return results

    backward = staticmethod(_backward)


class Fa3Transformed(torch.autograd.Function):
    generate_vmap_rule = True  # which runs both passes under vmap, where the operators' own rule applies

    @staticmethod
    def forward(recipe: _Recipe, run: Callable[[Any], Results], *tensors: torch.Tensor) -> Results:
        return run(recipe.form.assemble(recipe.settings, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        _keep(ctx, inputs[0], inputs[2:], output)

    backward = staticmethod(_backward)


_apply = quick_apply(Fa3Eager)


def apply_eagerly(
    operation: "Operation[Any]", form: Form, settings: tuple[Any, ...], planned: "Planned", call: Any, tensors: Results
) -> Results:
    return _apply(_Recipe(operation, form, settings), (planned, call), *tensors)


def apply_transformed(operation: "Operation[Any]", call: Any, run: Callable[[Any], Results]) -> Results:
    """torch.func refuses an operator's own autograd. It unwraps the tensors, so `run` gets a call with those."""
    form, settings, tensors = operation.take_apart(call)
    return Fa3Transformed.apply(_Recipe(operation, form, settings), run, *tensors)
