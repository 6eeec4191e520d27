"""An operation as a torch.library operator, for whatever has to see it: torch.compile, tracers, modes and subclasses.

The schema follows from the call's fields, so a new option changes nothing here. Each field that may hold a tensor is an
argument. Numbers are arguments too, so that they can be symbolic. A string says where they belong, and has the rest.
"""

import ast
import functools
import numbers
import typing
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .autograd import apply_transformed
from .checks import is_flag, is_integer
from .plan import Results
from .sharding import is_sharded, run_sharded
from .torch_private import is_in_func_grad

if TYPE_CHECKING:
    from .operation import Operation

_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


class Operator:
    def __init__(self, operation: "Operation[Any]") -> None:
        hints = typing.get_type_hints(operation.call_type)
        kinds = {name: (hint, *typing.get_args(hint)) for name, hint in hints.items() if name != "listed"}
        self._operation, self._fields, self._has_listed = operation, list(kinds), "listed" in hints
        self._required = [name for name in kinds if hints[name] is torch.Tensor]
        self._tensor_fields = [name for name in kinds if torch.Tensor in kinds[name]]
        self._tensor_places = [self._fields.index(name) for name in self._tensor_fields]
        self._floats = sum(float in each for each in kinds.values())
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

        arguments = [*map(declare, self._tensor_fields), "Tensor[] listed", "str settings", "SymInt[] integers"]
        arguments += [f"Scalar float{index}" for index in range(self._floats)]
        return f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * self._operation.result_count)})"

    def __call__(self, call: Any) -> Results:
        """torch.compile follows this. It looks at no size and no number, so most errors come when the graph runs."""
        operation = self._operation
        operation.check_tensors(call)
        if any(is_sharded(tensor) for _, tensor in operation.named_tensors(call)):
            return run_sharded(operation, call)
        if operation.has_gradients and not torch.compiler.is_compiling() and is_in_func_grad():
            return apply_transformed(operation, call, lambda unwrapped: self._dispatch(self._flatten(unwrapped)))
        return self._dispatch(self._flatten(call))

    def _dispatch(self, arguments: list[Any]) -> Results:
        results = self._overload(*arguments)
        return () if results is None else (results,) if isinstance(results, torch.Tensor) else tuple(results)

    def _flatten(self, call: Any) -> list[Any]:
        for name, tensor in self._operation.named_tensors(call):
            if tensor.device.type == "meta":  # the operator would run its fake kernel, and return empty memory
                self._operation.refuse(call, name)
        tensors, found, settings = [], _Numbers([], []), ""
        for place, name in enumerate(self._fields):
            value = call[place]
            is_argument = name in self._tensor_fields and isinstance(value, torch.Tensor)
            if name in self._tensor_fields:
                tensors.append(value if is_argument else None)
            if not is_argument and (value is not None or name in self._required):
                written = _write(value, found)
                if written is None or name in self._required or len(found.floats) > self._floats:
                    self._operation.refuse(call, name)
                settings += f"({place},{written}),"
        floats = found.floats + [0.0] * (self._floats - len(found.floats))
        return [*tensors, list(call[-1]) if self._has_listed else [], f"({settings})", found.integers, *floats]

    def unflatten(self, arguments: tuple[Any, ...]) -> Any:
        values: list[Any] = [None] * len(self._fields)
        for place, tensor in zip(self._tensor_places, arguments, strict=False):
            values[place] = tensor
        listed, settings, integers, *floats = arguments[len(self._tensor_places) :]
        for place, literal in _parse(settings):
            values[place] = _read(literal, (integers, floats))
        return self._operation.call_type._make([*values, tuple(listed)] if self._has_listed else values)

    def _run(self, *arguments: Any) -> Any:
        return _as_returned(self._operation.execute(self.unflatten(arguments), True), arguments)

    def _fake(self, *arguments: Any) -> Any:
        call = self.unflatten(arguments)
        try:
            return _as_returned(self._operation.fake(call), arguments)
        except (IndexError, ValueError):  # a tensor has too many or too few axes
            self._operation.check_only(call)
            raise

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        count = len(self._tensor_fields)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:count], *inputs[count], *output)
        ctx.constants = inputs[count + 1 :]

    def _backward(self, ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        saved, count = ctx.saved_tensors, len(self._tensor_fields)
        listed, results = saved[count : -len(grads)], saved[-len(grads) :]
        needs = self.unflatten((*ctx.needs_input_grad[: count + 1], *ctx.constants))
        found = self._operation.gradients(
            self.unflatten((*saved[:count], listed, *ctx.constants)), results, grads, needs
        )
        # An empty list counts as a list of tensors.
        unused: Any = ([] if isinstance(each, list) and not each else None for each in ctx.constants)
        return *map(found.get, self._tensor_fields), list(found.get("listed", [None] * len(listed))), *unused

    def _vmap(self, info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        """Joins the mapped axis with the batch where the operation allows that, and otherwise loops."""
        size, count = info.batch_size, len(self._tensor_fields)
        for name, axis in zip(self._tensor_fields, in_dims, strict=False):
            if name in self._operation.written and axis is None:
                raise ValueError(f"{name} is written, so vmap must map over it too")
        pairs = zip((*arguments[:count], *arguments[count]), (*in_dims[:count], *in_dims[count]), strict=True)
        stacks = [
            None if x is None else x.expand(size, *x.shape) if at is None else x.movedim(at, 0) for x, at in pairs
        ]

        def run(select: Any) -> Results:
            tensors = [None if stack is None else select(stack) for stack in stacks]
            return self._dispatch([*tensors[:count], tensors[count:], *arguments[count + 1 :]])

        if self._operation.folds(self.unflatten(arguments)):
            joined, leading = run(lambda stack: stack.flatten(0, 1)), _first_tensor(stacks).shape[:2]
            results = [x.unflatten(0, leading) if x.ndim > 1 else x.expand(size, -1) for x in joined]
        else:
            each = [run(lambda stack, at=at: stack[at]) for at in range(size)]
            results = [torch.stack(parts) for parts in zip(*each, strict=True)]
        return _as_returned(tuple(results), arguments), 0 if results else None


class _Numbers(NamedTuple):
    integers: list[Any]
    floats: list[Any]


def _write(value: Any, found: _Numbers) -> str | None:
    """A Python literal, in which `[i, j]` stands for `found[i][j]`; or None for a value that has none."""
    if is_flag(value):
        return "True" if value else "False"
    if isinstance(value, str):
        return repr(value)
    if isinstance(value, tuple):
        parts = [_write(each, found) for each in value]
        return None if None in parts else "(" + "".join([f"{part}," for part in parts]) + ")"
    if is_integer(value) or (torch.jit.is_tracing() and getattr(value, "dtype", None) == torch.long):  # a traced size
        # An operator takes 64 bits, and a larger integer would mean the same.
        found.integers.append(
            value if isinstance(value, torch.SymInt) else min(value if type(value) is int else int(value), 2**62)
        )
        return f"[0,{len(found.integers) - 1}]"
    if isinstance(value, (float, numbers.Real, torch.SymFloat)):
        found.floats.append(value if isinstance(value, (float, torch.SymFloat)) else float(value))
        return f"[1,{len(found.floats) - 1}]"
    return None


def _read(literal: Any, found: tuple[list[Any], list[Any]]) -> Any:
    if type(literal) is list:
        return found[literal[0]][literal[1]]
    return tuple([_read(each, found) for each in literal]) if type(literal) is tuple else literal


def _first_tensor(arguments: Any) -> torch.Tensor:
    return next(each for each in arguments if isinstance(each, torch.Tensor))


def _as_returned(results: Results, arguments: tuple[Any, ...]) -> Any:
    """An operator cannot return None in place of a tensor."""
    filled = tuple([_first_tensor(arguments).new_empty(0) if result is None else result for result in results])
    return filled if len(filled) > 1 else filled[0] if filled else None
