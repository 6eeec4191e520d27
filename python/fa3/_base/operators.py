"""An operation as a torch.library operator, for whatever has to see it: torch.compile, tracers, modes and subclasses.

The schema follows from the call's fields. Each that may hold a tensor is an argument. Numbers go in two lists, so
that they can be symbolic, and a string says where they belong and what the flags are.
"""

import ast
import functools
import numbers
import typing
from typing import TYPE_CHECKING, Any

import torch

from .autograd import apply_transformed
from .checks import is_flag, is_integer
from .plan import Results
from .sharding import is_sharded, run_sharded
from .torch_private import is_transforming

if TYPE_CHECKING:
    from .operation import Operation

_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


class Operator:
    def __init__(self, operation: "Operation[Any]") -> None:
        hints = typing.get_type_hints(operation.call_type)
        self._operation, self._fields = operation, [name for name in hints if name != "listed"]
        self._has_listed = "listed" in hints
        self._required = [name for name in self._fields if hints[name] is torch.Tensor]
        self._tensor_fields = [
            name for name in self._fields if name in self._required or torch.Tensor in typing.get_args(hints[name])
        ]
        self._tensor_places = [self._fields.index(name) for name in self._tensor_fields]
        name, written = operation.name, operation.written
        operator = torch.library.custom_op(f"fa3::{name}", self._run, mutates_args=written, schema=self._schema())
        operator.register_fake(self._fake)
        operator.register_vmap(self._vmap)
        if operation.has_gradients:
            operator.register_autograd(self._backward, setup_context=self._save)
        self.packet = getattr(torch.ops.fa3, name)
        self._overload = self.packet.default

    def _schema(self) -> str:
        def declare(name: str) -> str:
            alias = f"({name}!)" if name in self._operation.written else ""
            return f"Tensor{alias}{'' if name in self._required else '?'} {name}"

        tensors, results = ", ".join(map(declare, self._tensor_fields)), ["Tensor"] * self._operation.result_count
        return (
            f"({tensors}, Tensor[] listed, SymInt[] integers, Scalar[] floats, str settings) -> ({', '.join(results)})"
        )

    def __call__(self, call: Any) -> Results:
        """torch.compile follows this. It looks at no size and no number, so most errors come when the graph runs."""
        operation = self._operation
        operation.check_tensors(call)
        if any(is_sharded(tensor) for _, tensor in operation.named_tensors(call)):
            return run_sharded(operation, call)
        if operation.has_gradients and not torch.compiler.is_compiling() and is_transforming():
            return apply_transformed(operation, call, self._dispatch)
        return self._dispatch(call)

    def _dispatch(self, call: Any) -> Results:
        results = self._overload(*self._flatten(call))
        return () if results is None else (results,) if isinstance(results, torch.Tensor) else tuple(results)

    def _flatten(self, call: Any) -> list[Any]:
        tensors: list[Any] = []
        lists: tuple[list[Any], list[Any]] = ([], [])
        settings = ""
        for name, tensor in self._operation.named_tensors(call):
            if tensor.device.type == "meta":  # the operator would run its fake kernel, and return empty memory
                self._operation.refuse(call, name)
        for place, name in enumerate(self._fields):
            value = call[place]
            is_argument = name in self._tensor_fields and isinstance(value, torch.Tensor)
            if name in self._tensor_fields:
                tensors.append(value if is_argument else None)
            if not is_argument and (value is not None or name in self._required):
                written = _write(value, lists)
                if written is None or name in self._required:
                    self._operation.refuse(call, name)
                settings += f"({place},{written}),"
        return [*tensors, list(call[-1]) if self._has_listed else [], *lists, f"({settings})"]

    def unflatten(self, arguments: tuple[Any, ...]) -> Any:
        values: list[Any] = [None] * len(self._fields)
        for place, tensor in zip(self._tensor_places, arguments, strict=False):
            values[place] = tensor
        listed, *lists, settings = arguments[-4:]
        for place, literal in _parse(settings):
            values[place] = _read(literal, lists)
        return self._operation.call_type._make([*values, tuple(listed)] if self._has_listed else values)

    def _run(self, *arguments: Any) -> Any:
        return _as_returned(self._operation(self.unflatten(arguments), True), arguments[0])

    def _fake(self, *arguments: Any) -> Any:
        call = self.unflatten(arguments)
        try:
            return _as_returned(self._operation.fake(call), arguments[0])
        except (IndexError, ValueError):  # a tensor has too many or too few axes
            self._operation.check_only(call)
            raise

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:-4], *inputs[-4], *output)
        ctx.settings = inputs[-3:]

    def _backward(self, ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        saved, count = ctx.saved_tensors, len(self._tensor_fields)
        listed, results = saved[count : -len(grads)], saved[-len(grads) :]
        found = self._operation.gradients(self.unflatten((*saved[:count], listed, *ctx.settings)), results, grads)
        # An empty list counts as a list of tensors.
        unused: Any = ([] if isinstance(each, list) and not each else None for each in ctx.settings)
        return *map(found.get, self._tensor_fields), list(found.get("listed", [None] * len(listed))), *unused

    def _vmap(self, info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        size, count = info.batch_size, len(self._tensor_fields)
        for name, axis in zip(self._tensor_fields, in_dims, strict=False):
            if name in self._operation.written and axis is None:
                raise ValueError(f"{name} is written, so vmap must map over it too")
        pairs = zip((*arguments[:count], *arguments[count]), (*in_dims[:count], *in_dims[count]), strict=True)
        stacks = [
            x if x is None else x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0) for x, axis in pairs
        ]

        def run(select: Any) -> Results:
            tensors = [None if stack is None else select(stack) for stack in stacks]
            return self._operation(self.unflatten((*tensors[:count], tensors[count:], *arguments[-3:])))

        if self._operation.folds(self.unflatten(arguments)) and all(x is None or x.ndim > 1 for x in stacks):
            leading = stacks[0].shape[:2]
            joined = _filled(run(lambda stack: stack.flatten(0, 1)), stacks[0])
            results = [x.unflatten(0, leading) if x.ndim > 1 else x.expand(size, -1) for x in joined]
        else:
            each = [_filled(run(lambda stack, at=at: stack[at]), stacks[0]) for at in range(size)]
            results = [torch.stack(parts) for parts in zip(*each, strict=True)]
        return _as_returned(tuple(results), stacks[0]), 0 if results else None


def _write(value: Any, lists: tuple[list[Any], list[Any]]) -> str | None:
    """A Python literal, in which `[i, j]` stands for `lists[i][j]`; or None for what has none."""
    if is_flag(value):
        return "True" if value else "False"
    if isinstance(value, str):
        return repr(value)
    if isinstance(value, tuple):
        parts = [_write(each, lists) for each in value]
        return None if None in parts else "(" + "".join([f"{part}," for part in parts]) + ")"
    if is_integer(value):
        # No argument tells integers apart beyond the 64 bits that an operator takes.
        lists[0].append(value if isinstance(value, torch.SymInt) else torch.sym_min(int(value), 2**62))
        return f"[0,{len(lists[0]) - 1}]"
    if isinstance(value, (float, numbers.Real, torch.SymFloat)):
        lists[1].append(value if isinstance(value, (float, torch.SymFloat)) else float(value))
        return f"[1,{len(lists[1]) - 1}]"
    return None


def _read(literal: Any, lists: list[list[Any]]) -> Any:
    if type(literal) is list:
        return lists[literal[0]][literal[1]]
    return tuple([_read(each, lists) for each in literal]) if type(literal) is tuple else literal


def _filled(results: Results, like: torch.Tensor) -> Results:
    """An operator cannot return None."""
    return tuple([like.new_empty(0) if result is None else result for result in results])


def _as_returned(results: Results, like: torch.Tensor) -> Any:
    results = _filled(results, like)
    return results if len(results) > 1 else results[0] if results else None
