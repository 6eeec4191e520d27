"""What the forward and the backward operation share: how their calls are named, sharded and mapped."""

from typing import Any

from .._base.operation import Operation
from .._base.plan import Results
from .._base.sharding import Axes
from .._base.signature import changed
from .._hooks.tape import shifted, with_host_scalars_read
from .call import Call
from .policies.scores import CAPTURED_NAME

_ROWS = ("q", "k", "v", "out", "dout")
_BY_HEAD = Axes(-2, -1)


class AttentionOperation(Operation[Call]):
    call_type = Call

    def argument_name(self, call: Call, field: str) -> str:
        if call.kind == "paged" and field in ("k", "v"):
            return f"{field}_cache"
        return CAPTURED_NAME if field == "listed" else field

    def tidied(self, call: Call) -> Call:
        if not call.listed or not getattr(call.q, "is_cuda", False):
            return call
        text, tensors = with_host_scalars_read(call.score_mod, call.listed)
        return call if len(tensors) == len(call.listed) else changed(call, score_mod=text, listed=tensors)

    def through_operator(self, call: Call) -> Results:
        """The operator knows only tokens first."""
        if not call.heads_first:
            return self.operator(call)
        swapped = {name: x.transpose(1, 2) for name, x in self.named_tensors(call) if name in _ROWS}
        results = self.operator(changed(call, heads_first=False, keeps_strides=False, **swapped))
        return tuple([x.transpose(1, 2) if x.ndim == 4 else x for x in results])

    def field_axes(self, call: Call) -> dict[str, Axes]:
        """A ragged batch can be sharded only by heads."""
        rows, lse = Axes(None if call.is_ragged() else -4, -2), Axes(None if call.is_ragged() else -3, -2)
        keys = rows if call.kind is None else Axes(None, -2)
        return {
            **dict.fromkeys(("q", "out", "dout"), rows),
            "k": keys,
            "v": keys if call.v_size is None else Axes(-4, -3),
            **dict.fromkeys(("q_descale", "k_descale", "v_descale"), _BY_HEAD),
            **dict.fromkeys(("lse", "dlse"), lse),
            "sinks": Axes(None, -1),
            "mask": Axes(-4, -3) if call.mask_cells is None else Axes(-5, -4),
            "mask_cells": Axes(-4, -3),
            "page_table": Axes(-2),
            "cache_seqlens": Axes(-1),
        }

    def localized(self, call: Call, shard: dict[str, int]) -> Call:
        changes: dict[str, Any] = {}
        if call.score_mod is not None:
            first_batch = 0 if call.is_ragged() else shard["batch"] * call.q.shape[0]
            changes["score_mod"] = shifted(call.score_mod, first_batch, shard["heads"] * call.q.shape[-2])
        if call.mask is not None and call.mask_shape is not None:
            changes["mask_shape"] = (*call.mask.shape[:2], *(1, 1, *call.mask_shape)[-2:])
        return changed(call, **changes)

    def folds(self, call: Call) -> bool:
        is_plain = call.kind is None and call.score_mod is None
        return is_plain and all(name in (*_ROWS, "lse", "dlse") for name, _ in self.named_tensors(call))
