"""Takes a call apart into its tensors and its settings, so that it can be recognised when it comes again.

A call is a NamedTuple. If its last field is named `listed`, that is a tuple of further tensors.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .._jit.launch import placeholder
from .._jit.tensor_map import ALIGNMENT
from .spec import Spec

CallT = TypeVar("CallT", bound=tuple[Any, ...])
PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
_PLACES: dict[type, dict[str, int]] = {}  # of each kind of call's fields
Signature = tuple[Any, ...]
FIRST_FACT, FACTS = 3, 7  # where a signature's facts about tensors start, and how many each has


def note_fields(call_type: Any) -> None:
    _PLACES[call_type] = {name: place for place, name in enumerate(call_type._fields)}


def changed(call: CallT, **changes: Any) -> CallT:
    """As `_replace`, which is slower and which older versions of torch.compile cannot follow."""
    values, places = list(call), _PLACES[type(call)]
    for name in changes:
        values[places[name]] = changes[name]
    return type(call)(*values)


def signature_of(
    form: "Form | None", grad_enabled: bool, settings: tuple[Any, ...], tensors: Sequence[Any]
) -> Signature:
    """All that a plan may depend on. It is flat because that is quickest to hash and to compare."""
    facts = [form, grad_enabled, settings]
    for x in tensors:
        # The last two also tell apart tensors whose memory does not hold their values.
        alignment = address % ALIGNMENT if (address := x.data_ptr()) else None
        facts += x.shape, x.stride(), x.dtype, x.device, x.requires_grad, alignment, x.is_neg()
    return tuple(facts)


def specs_of(tensors: Sequence[torch.Tensor], grad_enabled: bool, addressed: bool = True) -> list[Spec]:
    """Without `addressed` they need have no memory."""
    specs = []
    for number, x in enumerate(tensors):
        misalignment, requires_grad = x.data_ptr() % ALIGNMENT if addressed else 0, x.requires_grad and grad_enabled
        specs.append(
            Spec(tuple(x.shape), x.stride(), x.dtype, x.device, placeholder(number), misalignment, requires_grad)
        )
    return specs


def picker(places: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """An itemgetter that always gives a tuple."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1 or None) if places else slice(0))


class Form:
    """What follows from the types of a call's arguments: which are tensors, which are settings, and which are absent.

    Equal settings of different types, such as 1 and True, belong to different forms.
    """

    __slots__ = ("_call_type", "_fields", "_first_listed", "is_plain", "names", "settings", "tensors", "types")

    def __init__(self, call_type: Any, *types: type) -> None:
        """`types` are those of the call's fields, and then of its listed tensors."""
        count = len(call_type._fields) - (call_type._fields[-1] == "listed")
        tensors = [place for place, kind in enumerate(types) if issubclass(kind, (torch.Tensor, Spec))]
        settings = [place for place in range(count) if place not in tensors and types[place] is not type(None)]
        self.tensors, self.settings = picker(tensors), picker(settings)
        self.types, self.is_plain = types, all(types[place] in PLAIN_TYPES for place in tensors)
        order = [*settings, *tensors]
        self._call_type, self.names = call_type, [call_type._fields[place] for place in tensors if place < count]
        self._first_listed = len(self.names) if count < len(call_type._fields) else None
        self._fields = picker([order.index(place) if place in order else -1 for place in range(count)])

    def assemble(self, settings: tuple[Any, ...], tensors: Sequence[Any]) -> Any:
        """The call with these tensors, or Specs, in place of its own."""
        fields = self._fields((*settings, *tensors, None))
        if self._first_listed is not None:
            fields += (tuple(tensors[self._first_listed :]),)
        return tuple.__new__(self._call_type, fields)

    def named(self, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        return zip(itertools.chain(self.names, itertools.repeat("listed")), tensors, strict=False)

    def in_order(self, by_name: dict[str, Any], count: int) -> list[Any]:
        """A value or None for each of `count` tensors."""
        found = [*map(by_name.get, self.names), *by_name.get("listed", ())]
        return found + [None] * (count - len(found))
