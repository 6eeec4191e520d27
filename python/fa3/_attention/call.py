"""An attention call as it was made: by name, and not yet checked."""

from typing import Any, Literal, NamedTuple

import torch

from .._base.descales import Descale
from .._base.dtypes import FP8_STORAGE

NO_WINDOW = (-1, -1)
BIAS = -1  # as `learned`


class Call(NamedTuple):
    """api.py passes the fields up to `causal_requests` by position. Those up to `out` are `forward`'s arguments."""

    q: torch.Tensor
    k: torch.Tensor  # or k_cache
    v: torch.Tensor
    causal: bool = False
    softmax_scale: float | None = None
    window_size: tuple[int, int] = NO_WINDOW
    softcap: float = 0.0
    sinks: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    score_mod: Any = None  # a function, until `attend` puts its tape here
    q_descale: Descale = None
    k_descale: Descale = None
    v_descale: Descale = None
    fp8: bool = False
    fast_softmax: bool = False
    deterministic: bool = False
    precise_gradients: bool = False
    return_lse: bool = False
    out: torch.Tensor | None = None

    # None is dense. A paged call with cu_seqlens_q is ragged too. A sparse one has its indices as `page_table`.
    kind: Literal["ragged", "paged", "sparse"] | None = None
    cu_seqlens_q: torch.Tensor | None = None
    cu_seqlens_k: torch.Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    page_table: torch.Tensor | None = None
    cache_seqlens: torch.Tensor | None = None
    num_splits: int = 0
    batch_invariant: bool = False

    causal_requests: torch.Tensor | None = None  # a paged call's `causal`, if that is a tensor
    int8: bool = False
    half_output: bool = False  # FP8 queries get an FP16 result, as they do with such an `out`
    bias: torch.Tensor | None = None
    dropout_p: float = 0.0
    dropout_seed: torch.Tensor | None = None  # drawn for each call that has dropout, and kept for its backward pass

    # For hosts, to which each transposed view would cost over a microsecond.
    heads_first: bool = False  # Q, K, V and the results are (batch, heads, seq, dim)
    keeps_strides: bool = False  # results lie in memory as the inputs do, and not as (batch, seq, heads, dim)

    # Only in a backward call, whose `out` is the forward call's result.
    lse: torch.Tensor | None = None
    dout: torch.Tensor | None = None
    dlse: torch.Tensor | None = None
    # Which of `listed` gets a gradient next. That takes the row terms, which the backward call then returns.
    learned: int | None = None
    delta: torch.Tensor | None = None

    # `attend` takes objects apart, since plans and operators know only tensors and plain values.
    mask_cells: torch.Tensor | None = None  # of a PackedMask, whose bits are then `mask`
    mask_mod: str | None = None  # the tape of a mask's function, which has no bits
    mask_shape: tuple[int, ...] | None = None
    v_size: tuple[int, int] | None = None  # the keys and the head dim of a TransposedV, whose data is then `v`
    v_in_k: bool | None = None  # whether V is a view of K's first channels, which no signature shows
    q_tail: torch.Tensor | None = None  # Q's channels past V's, which MLA has in a tensor of their own
    listed: tuple[torch.Tensor, ...] = ()  # what score_mod and mask_mod read

    def recomputes_row_terms(self) -> bool:
        """Whether the backward pass works out the LSE and delta anew. An LSE of 8-bit scores would not fit its own."""
        return bool(self.precise_gradients or self.fp8 or self.int8)

    def wants_half_output(self) -> bool:
        is_half = self.half_output or getattr(self.out, "dtype", None) == torch.float16
        return is_half and self.q.dtype in FP8_STORAGE

    def reads_cache(self) -> bool:
        return self.kind in ("paged", "sparse")

    def is_ragged(self) -> bool:
        return self.kind == "ragged" or self.cu_seqlens_q is not None
