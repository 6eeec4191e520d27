"""What the forward and the backward operation share: how their calls are named, sharded and mapped."""

from typing import Any

from .._base.operation import Operation
from .._base.plan import Results
from .._base.sharding import Axes
from .._base.signature import changed
from .._hooks.bound import CAPTURED_NAME
from .._hooks.tape import shifted, with_host_scalars_read
from .call import Call

_ROWS = ("q", "k", "v", "out", "dout")
_BY_HEAD = Axes(-2, -1)


def _tapes(call: Call) -> list[tuple[str, str]]:
    return [(name, text) for name, text in (("score_mod", call.score_mod), ("mask_mod", call.mask_mod)) if text]


class AttentionOperation(Operation[Call]):
    call_type = Call

    def argument_name(self, call: Call, field: str) -> str:
        if call.reads_cache() and field in ("k", "v"):
            return f"{field}_cache"
        if call.kind == "sparse" and field == "page_table":
            return "indices"
        if field == "causal_requests":
            return "causal"
        if field == "listed":
            return CAPTURED_NAME if call.mask_mod is None else f"{CAPTURED_NAME} or mask"
        return field

    def tidied(self, call: Call) -> Call:
        if not call.listed or not getattr(call.q, "is_cuda", False):
            return call
        changes: dict[str, Any] = {}
        for name, text in _tapes(call):
            changes[name], changes["listed"] = with_host_scalars_read(text, call.listed)
        return call if len(changes["listed"]) == len(call.listed) else changed(call, **changes)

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
            **dict.fromkeys(("lse", "dlse", "delta"), lse),
            "sinks": Axes(None, -1),
            "mask": Axes(-4, -3) if call.mask_cells is None else Axes(-5, -4),
            **dict.fromkeys(("mask_cells", "bias"), Axes(-4, -3)),
            "page_table": Axes(-2),
            **dict.fromkeys(("cache_seqlens", "causal_requests"), Axes(-1)),
        }

    def localized(self, call: Call, shard: dict[str, int]) -> Call:
        changes: dict[str, Any] = {}
        first_batch = 0 if call.is_ragged() else shard["batch"] * call.q.shape[0]
        first_head = shard["heads"] * call.q.shape[-2]
        for name, text in _tapes(call):
            changes[name] = shifted(text, first_batch, first_head)
        if call.dropout_seed is not None:
            # The kernel adds the head to the seed's lower half, and the batch to its upper.
            lower = (call.dropout_seed + first_head) % 2**32
            changes["dropout_seed"] = ((call.dropout_seed >> 32) + first_batch) * 2**32 + lower
        if call.mask_cells is not None and call.mask_shape is not None:
            changes["mask_shape"] = (*call.mask_cells.shape[:2], *(1, 1, *call.mask_shape)[-2:])
        return changed(call, **changes)

    def folds(self, call: Call) -> bool:
        is_plain = call.kind is None and not _tapes(call)
        return is_plain and all(name in (*_ROWS, "lse", "dlse") for name, _ in self.named_tensors(call))
