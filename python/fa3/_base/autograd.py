"""Gradients in eager mode and under torch.func. Graphs get theirs from the operators, by the same `gradients`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .plan import Results
from .signature import Form
from .torch_private import quick_apply

if TYPE_CHECKING:
    from .operation import Operation

Run = Callable[[tuple[torch.Tensor, ...]], Results]


class _Recipe:
    """A call without its tensors, which only `save_for_backward` may keep. torch.func would look inside a tuple."""

    __slots__ = ("form", "operation", "settings")

    def __init__(self, operation: "Operation[Any]", form: Form, settings: tuple[Any, ...]) -> None:
        self.operation, self.form, self.settings = operation, form, settings


class Fa3Function(torch.autograd.Function):
    generate_vmap_rule = True  # which runs both passes under vmap, where the operators' own rule applies

    @staticmethod
    def forward(_recipe: _Recipe, run: Run, *tensors: torch.Tensor) -> Results:
        return run(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        ctx.recipe = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[2:], *output)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Results:
        recipe, saved = ctx.recipe, ctx.saved_tensors
        count = len(saved) - len(grads)
        found = recipe.operation.gradients(recipe.form.assemble(recipe.settings, saved[:count]), saved[count:], grads)
        return None, None, *recipe.form.in_order(found, count)


_apply = quick_apply(Fa3Function)


def apply_eagerly(
    operation: "Operation[Any]", form: Form, settings: tuple[Any, ...], run: Run, tensors: tuple[torch.Tensor, ...]
) -> Results:
    return _apply(_Recipe(operation, form, settings), run, *tensors)


def apply_transformed(operation: "Operation[Any]", call: Any, run: Callable[[Any], Results]) -> Results:
    """torch.func refuses an operator's own autograd. It unwraps the tensors, so `run` gets a call with those."""
    form, settings, tensors = operation.take_apart(call)
    return Fa3Function.apply(
        _Recipe(operation, form, settings), lambda own: run(form.assemble(settings, own)), *tensors
    )
