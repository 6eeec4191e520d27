"""Where each sequence's tokens are: in a dense batch, a ragged one, or a paged cache. See hopper/sequence.cuh."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._base.checks import check_flag, is_integer, type_name
from ..._base.offsets import check_longest, check_offset_pair, check_offset_tensor, check_offset_values
from ..._base.pages import check_pages, read_request, read_slots
from ..._base.plan import PlanBuilder
from ..._base.rows import Lengths, Pages
from ..._base.sizes import MAX_LENGTH
from ..._base.spec import Spec, Tensors, address_of
from ..inputs import Inputs

ANY_PARTS = 2**30
FIELDS = (("q_lengths", Lengths), ("k_lengths", Lengths), ("pages", Pages))
FirstKey = Callable[[int, int], int]  # that any query sees, in a sequence of so many queries and keys


@dataclass(frozen=True)
class SequenceSwitches:
    ragged: bool = False
    paged: bool = False


class Sequences(NamedTuple):
    count: int  # type: ignore[assignment]
    # Bounds on the lengths, where the call has any. In a ragged batch they may be wrong, so they only choose kernels.
    longest_queries: int | None
    longest_keys: int | None
    q_offsets: Spec | None = None
    k_offsets: Spec | None = None  # over a paged cache, each request's length
    page_table: Spec | None = None
    most_parts: int = ANY_PARTS  # that a request's keys may be split into
    batch_invariant: bool = False
    indices: Spec | None = None  # each sequence of a sparse call is one query, with this list of a cache's slots
    true_sizes: tuple[int, int] | None = None  # the tokens and the requests, in a problem that was enlarged

    @property
    def ragged(self) -> bool:
        return self.q_offsets is not None

    @property
    def paged(self) -> bool:
        return self.page_table is not None

    @property
    def sparse(self) -> bool:
        return self.indices is not None

    @property
    def reads_cache(self) -> bool:
        return self.paged or self.sparse

    @property
    def listed(self) -> bool:
        """Whether only the device knows the lengths."""
        return self.k_offsets is not None

    @property
    def ragged_count(self) -> int:
        return self.count if self.ragged else 0

    def switches(self) -> dict[str, Any]:
        return {"ragged": self.ragged, "paged": self.paged}

    def prepared(self, builder: PlanBuilder) -> "Sequences":
        if self.k_offsets is None:
            return self._replace(indices=builder.with_contiguous_rows(self.indices)) if self.indices else self
        return self._replace(
            q_offsets=self.q_offsets and builder.contiguous(self.q_offsets),
            k_offsets=builder.contiguous(self.k_offsets),
            page_table=self.page_table and builder.with_contiguous_rows(self.page_table),
        )

    def fill(self, params: Any, inputs: Inputs) -> None:
        queries, count = self.true_sizes or (inputs.queries, self.count)
        params.q_lengths = Lengths(address_of(self.q_offsets), queries, count)
        params.k_lengths = Lengths(address_of(self.k_offsets), inputs.keys, count)
        if table := self.page_table or self.indices:
            params.pages = Pages.of(table, *inputs.k.shape[:2])

    def check_covered(
        self, name: str, shape: tuple[int, ...], heads: int, broadcasts_tokens: bool = True
    ) -> tuple[int, ...]:
        """For a mask or a bias, whose four sizes it returns. Where lengths vary, it only has to cover the longest."""
        wanted = (self.count, heads, self.longest_queries, self.longest_keys)
        sizes = (1,) * (4 - len(shape)) + tuple(shape)
        for axis, (size, needed) in enumerate(zip(sizes, wanted, strict=False)):
            covers = self.listed and axis >= 2 and (1 if needed is None else needed) <= size <= MAX_LENGTH
            broadcasts = size == 1 and (axis < 2 or broadcasts_tokens)
            if len(sizes) > 4 or (size != needed and not covers and not broadcasts):
                named = ", ".join("longest" if each is None else str(each) for each in wanted)
                raise ValueError(
                    f"{name} has shape {shape}, but must broadcast to (batch, heads, seq_q, seq_k) = ({named})"
                )
        return sizes

    def check_values(self, inputs: Inputs, tensors: Tensors, first_key: FirstKey) -> dict[str, list[int]]:
        """Reads the offsets and the pages. Returns the lengths of queries and of keys, by their argument's name."""
        assert self.k_offsets is not None
        queries, keys = [inputs.queries] * self.count, self.k_offsets.bind(tensors).tolist()
        if self.q_offsets:
            queries = _check_side("q", self.q_offsets.bind(tensors).tolist(), inputs.queries, self.longest_queries)
        if self.page_table is None:
            return {"cu_seqlens_q": queries, "cu_seqlens_k": _check_side("k", keys, inputs.keys, self.longest_keys)}
        table = self.page_table.bind(tensors).tolist()
        for request, (entries, rows, length) in enumerate(zip(table, queries, keys, strict=True)):
            if not 0 <= length <= MAX_LENGTH:
                raise ValueError(f"request {request} has cache_seqlens {length}, but it must be from 0 to {MAX_LENGTH}")
            if rows:
                check_pages(inputs.k, request, entries, first_key(rows, length), length)
        return {"cu_seqlens_q": queries, "cache_seqlens": keys}

    def pieces(
        self, tensors: Tensors, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, first_key: FirstKey
    ) -> Iterator[tuple[slice, tuple[slice, slice], torch.Tensor, torch.Tensor]]:
        """For the CPU, the batch as dense problems: their sequences, where in Q their rows are, and their K and V."""
        whole = slice(None)
        if self.indices:
            for index, slots in enumerate(self.indices.bind(tensors)):
                yield (
                    (sequence := slice(index, index + 1)),
                    (sequence, whole),
                    read_slots(k, slots),
                    read_slots(v, slots),
                )
            return
        if self.k_offsets is None:
            yield slice(0, self.count), (whole, whole), k, v
            return
        q_offsets = self.q_offsets.bind(tensors).tolist() if self.q_offsets else None
        k_offsets = self.k_offsets.bind(tensors).tolist()
        for index in range(self.count):
            sequence = slice(index, index + 1)
            rows = (whole, slice(*q_offsets[index : index + 2])) if q_offsets else (sequence, whole)
            if q[rows].shape[1] == 0:
                continue
            if self.page_table:
                length = k_offsets[index]
                span = (self.page_table.bind(tensors)[index], first_key(q[rows].shape[1], length), length)
                yield sequence, rows, read_request(k, *span), read_request(v, *span)
            else:
                keys = slice(*k_offsets[index : index + 2])
                yield sequence, rows, k[:, keys], v[:, keys]


def check_lengths_covered(
    name: str, extent: tuple[int, ...], lengths: dict[str, list[int]], broadcasts: bool = True
) -> None:
    """`lengths` are from `Sequences.check_values`."""
    for (side, found), covered in zip(lengths.items(), extent, strict=True):
        for index, length in enumerate(found):
            if covered < length and (covered > 1 or not broadcasts):
                raise ValueError(f"sequence {index} of {side} has {length} tokens, but {name} covers only {covered}")


def _check_side(side: str, offsets: list[int], tokens: int, longest: int | None) -> list[int]:
    lengths = check_offset_values(f"cu_seqlens_{side}", offsets, side, tokens)
    for index, length in enumerate(lengths):
        if longest is not None and length > longest:
            raise ValueError(
                f"sequence {index} of cu_seqlens_{side} has {length} tokens, but max_seqlen_{side} is {longest}"
            )
    return lengths


def check_sequences(call: Any, inputs: Inputs) -> Sequences:
    if call.kind is None:
        return Sequences(inputs.batch, inputs.queries, inputs.keys)
    if call.kind == "sparse":
        return Sequences(inputs.batch, 1, inputs.keys, indices=call.page_table)
    offsets, longest = call.cu_seqlens_q, check_longest("max_seqlen_q", call.max_seqlen_q)
    if call.kind == "ragged":
        check_offset_pair(call.q, offsets, call.cu_seqlens_k)
        longest_keys = check_longest("max_seqlen_k", call.max_seqlen_k)
        return Sequences(offsets.shape[0] - 1, longest, longest_keys, offsets, call.cu_seqlens_k)
    count, invariant = call.page_table.shape[0], check_flag("batch_invariant", call.batch_invariant)
    if offsets is not None:
        check_offset_tensor("cu_seqlens_q", offsets, call.q, "q", count)
    if not is_integer(call.num_splits):
        raise TypeError(f"num_splits must be an integer, got {type_name(call.num_splits)}")
    if call.num_splits < 0:
        raise ValueError(f"num_splits must be positive, or 0 for automatic, got {call.num_splits}")
    parts = min(int(call.num_splits) or ANY_PARTS, ANY_PARTS)
    longest = inputs.queries if offsets is None else longest
    return Sequences(count, longest, None, offsets, call.cache_seqlens, call.page_table, parts, invariant)
