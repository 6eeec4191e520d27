"""The options that decide which keys a query sees and what becomes of their scores, checked and in one form."""

from typing import Any, NamedTuple

import torch

from ._checks import MAX_LENGTH, check_flag, check_same_device, check_scale, check_tensor, is_integer
from ._kernels.rows import Paged, Ragged, choose_packing
from ._packed_mask import PackedMask, check_boolean_mask, mask_shape
from ._score_mod.steps import Traced
from ._score_mod.trace import trace

NO_WINDOW = (-1, -1)
_SOFTCAP_RANGE = (1e-12, 1e12)  # beyond these float32 cannot tell one cap from another, and its products would overflow


class Options(NamedTuple):
    causal: bool = False
    window: tuple[int, int] | None = None  # in place of `causal`; MAX_LENGTH is unbounded
    softcap: float = 0.0
    sinks: torch.Tensor | None = None
    mask: PackedMask | None = None
    score_mod: Traced | None = None
    ragged: Ragged | None = None
    paged: Paged | None = None

    @property
    def bounds(self) -> tuple[int, int]:
        """The window, which covers causal and full attention."""
        return self.window or (MAX_LENGTH, 0 if self.causal else MAX_LENGTH)

    def first_key(self, queries: int, keys: int) -> int:
        """That any query of a sequence sees."""
        return max(keys - queries - self.bounds[0], 0)

    @property
    def transforms_scores(self) -> bool:
        """If so, shifting all of a row's scores changes its weights."""
        return self.softcap > 0 or self.score_mod is not None

    @property
    def hides_everything(self) -> bool:
        """A ragged batch can have tokens, yet no sequence, or a mask of no size."""
        no_sequences = self.ragged is not None and self.ragged.sequences == 0
        return no_sequences or (self.mask is not None and self.mask._bits.numel() == 0)

    def packing(self, queries: int, group: int) -> int:
        mask_by_head = self.mask is not None and self.mask._bits.shape[1] > 1
        if self.paged and mask_by_head:  # whatever the batch, so that a request's bits need not depend on it
            return 1
        return choose_packing(queries, group, bool(self.ragged or self.paged), self.window is not None, mask_by_head)


FULL, CAUSAL = Options(), Options(causal=True)


def check_options(
    q: torch.Tensor,
    scores_shape: tuple[int, int, int | None, int | None],
    ragged: Ragged | None,
    paged: Paged | None,
    causal: Any,
    window_size: Any,
    softcap: Any,
    sinks: Any,
    mask: Any,
    score_mod: Any,
) -> Options:
    """`scores_shape` is (batch, heads, seq_q, seq_k). A ragged batch has its longest lengths there, or None."""
    check_flag("causal", causal)
    unchanged = window_size is NO_WINDOW and type(softcap) is float and softcap == 0
    if unchanged and sinks is None and mask is None and score_mod is None and ragged is None and paged is None:
        return CAUSAL if causal else FULL
    causal, window = _check_window(window_size, causal, (None, None) if ragged or paged else scores_shape[2:])
    softcap = _check_softcap(softcap)
    if sinks is not None:
        _check_sinks(sinks, q)
    if mask is not None:
        _check_mask(mask, scores_shape, bool(ragged or paged), q.device)
    traced = None if score_mod is None else trace(score_mod, q.device)
    # Only now that all is checked may anything be launched.
    sinks = None if sinks is None else sinks.float().contiguous()
    mask = PackedMask(mask) if isinstance(mask, torch.Tensor) else mask
    return Options(causal, window, softcap, sinks, mask, traced, ragged, paged)


def check_window_type(window_size: Any) -> None:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2 or not all(map(is_integer, window_size)):
        raise TypeError(f"window_size must be two integers, (left, right), got {window_size!r}")


def _check_window(
    window_size: Any, causal: bool, lengths: tuple[int | None, ...]
) -> tuple[bool, tuple[int, int] | None]:
    """A bound that hides nothing is dropped, so that the simpler kernel runs."""
    check_window_type(window_size)
    if min(window_size) < -1:
        raise ValueError(f"window_size is {tuple(window_size)}, but each bound must be at least 0, or -1 for none")
    left, right = (
        int(bound) if 0 <= bound < (MAX_LENGTH if length is None else length - 1) else MAX_LENGTH
        for bound, length in zip(window_size, reversed(lengths), strict=True)
    )
    right = 0 if causal else right
    if left == MAX_LENGTH and right in (0, MAX_LENGTH):
        return right == 0, None
    return False, (left, right)


def _check_softcap(softcap: Any) -> float:
    cap = check_scale("softcap", softcap)
    if cap < 0:
        raise ValueError(f"softcap must be positive, or 0 for none, got {softcap}")
    return cap and min(max(cap, _SOFTCAP_RANGE[0]), _SOFTCAP_RANGE[1])


def _check_sinks(sinks: Any, q: torch.Tensor) -> None:
    check_tensor("sinks", sinks)
    if not sinks.dtype.is_floating_point:
        raise TypeError(f"sinks has dtype {sinks.dtype}, but must have a floating-point one")
    if sinks.shape != (q.shape[-2],):
        raise ValueError(f"sinks has shape {tuple(sinks.shape)}, but must be (heads,) = ({q.shape[-2]},)")
    check_same_device("sinks", sinks.device, q.device)


def _check_mask(mask: Any, scores_shape: tuple[int | None, ...], ragged: bool, device: torch.device) -> None:
    if not isinstance(mask, PackedMask):
        check_boolean_mask(mask)
    check_same_device("mask", mask.device, device)
    for axis, (size, wanted) in enumerate(zip(mask_shape(mask), scores_shape, strict=True)):
        covers = ragged and axis >= 2 and size >= (1 if wanted is None else wanted)
        if size not in (1, wanted) and not covers:
            sizes = ", ".join("longest" if size is None else str(size) for size in scores_shape)
            raise ValueError(
                f"mask has shape {tuple(mask.shape)}, but must broadcast to (batch, heads, seq_q, seq_k) = ({sizes})"
            )
