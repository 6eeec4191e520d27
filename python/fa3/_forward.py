"""The forward pass over dense and ragged batches."""

from typing import Any

import torch

from ._attend import attend, gather_scales
from ._kernels.common import untraced
from ._kernels.rows import Ragged
from ._options import NO_WINDOW, check_options
from ._packed_mask import PackedMask
from ._ragged import check_offsets
from ._score_mod.trace import ScoreMod
from ._transposed_v import TransposedV
from ._validate import Descale, check_inputs, check_modes, check_out


def forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    mask: torch.Tensor | PackedMask | None = None,
    score_mod: ScoreMod | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    fp8: bool = False,
    fast_softmax: bool = False,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Any:
    """Computes `softmax(q @ k.T * softmax_scale) @ v` for every head.

    A score is scaled, soft-capped, passed through `score_mod` and masked, in that order.

    Args:
        q: `(batch, seq_q, heads, dim)` in BF16, FP16 or FP8 e4m3, with any strides. `dim` is at most 256.
        k, v: `(batch, seq_k, kv_heads, dim)` in q's dtype; `kv_heads` divides `heads`. `v` may have another `dim`,
            and in FP8 it may come from `transpose_v`.
        causal: query i sees the keys up to `i + seq_k - seq_q`.
        softmax_scale: `dim ** -0.5` by default.
        window_size: how many keys a query sees to the left and to the right of that one; -1 is all.
        softcap: if positive, a score becomes `softcap * tanh(score / softcap)`.
        sinks: `(heads,)` logits that join each row's denominator and have no value.
        mask: True where a key is visible; it broadcasts to `(batch, heads, seq_q, seq_k)`. Or a `pack_mask` result.
        score_mod: `score_mod(score, batch, head, q_index, kv_index)` gives the new score. It is compiled in.
        q_descale, k_descale, v_descale: what FP8 inputs are multiplied by: a float, or a float32 tensor that is a
            scalar or `(batch, kv_heads)`.
        fp8: quantise 16-bit inputs to FP8, with a rotation and centring that keep the error low.
        fast_softmax: in FP8, trade a little accuracy for speed with a cheaper exponential.
        return_lse: also return the natural log of each row's softmax denominator, float32 `(batch, heads, seq_q)`.
        out: where to write the output.

    Returns:
        The output, of q's shape with v's `dim` and in q's dtype (BF16 for FP8 inputs), or `(output, lse)`. A row that
        sees no key has output 0 and LSE -inf, or its sink.
    """
    options, descales = (causal, window_size, softcap, sinks, mask, score_mod), (q_descale, k_descale, v_descale)
    return untraced(_forward)(q, k, v, options, softmax_scale, descales, (fp8, fast_softmax, return_lse), out)


def forward_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    mask: torch.Tensor | PackedMask | None = None,
    score_mod: ScoreMod | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    fp8: bool = False,
    fast_softmax: bool = False,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Any:
    """`forward` on each of a batch of sequences that lie end to end. Their lengths are read on the device.

    Args:
        q, k, v: `(tokens, heads, dim)`.
        cu_seqlens_q, cu_seqlens_k: int32 `(batch + 1,)`. Sequence i has the tokens from offset i up to offset i + 1.
        max_seqlen_q, max_seqlen_k: optional bounds on the lengths. They only help to choose the kernel.

    The other arguments are `forward`'s. `mask` and `score_mod` count positions from each sequence's start, and the
    LSE is `(heads, tokens)`. Tokens of no sequence get output 0 and LSE -inf.
    """
    options, descales = (causal, window_size, softcap, sinks, mask, score_mod), (q_descale, k_descale, v_descale)
    offsets, longest, modes = (
        (cu_seqlens_q, cu_seqlens_k),
        (max_seqlen_q, max_seqlen_k),
        (fp8, fast_softmax, return_lse),
    )
    return untraced(_forward_varlen)(q, k, v, offsets, longest, mask, options, softmax_scale, descales, modes, out)


def _forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | TransposedV,
    options: tuple[Any, ...],
    softmax_scale: float | None,
    descales: tuple[Descale, Descale, Descale],
    modes: tuple[bool, bool, bool],
    out: torch.Tensor | None,
) -> Any:
    problem = check_inputs(q, k, v)
    batch, queries, keys, heads, _, _, value_dim, dtype, _, _, _ = problem
    fp8, fast_softmax, return_lse = modes
    check_modes(dtype, fp8, fast_softmax, return_lse)
    scales = gather_scales(softmax_scale, problem, descales, k, batch)
    if out is not None:
        check_out(out, q, value_dim)
    checked = check_options(q, (batch, heads, queries, keys), None, None, *options)
    out, lse = attend(problem, q, k, v, out, scales, checked, fp8, fast_softmax, return_lse)
    return out if lse is None else (out, lse)


def _forward_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: tuple[torch.Tensor, torch.Tensor],
    longest: tuple[int | None, int | None],
    mask: Any,
    options: tuple[Any, ...],
    softmax_scale: float | None,
    descales: tuple[Descale, Descale, Descale],
    modes: tuple[bool, bool, bool],
    out: torch.Tensor | None,
) -> Any:
    problem = check_inputs(q, k, v, ragged=True)
    check_modes(q.dtype, *modes)
    check_offsets(q, k, offsets, longest, mask)
    queries, keys = (most if hint is None else hint for hint, most in zip(longest, problem[1:3], strict=True))
    ragged = Ragged(offsets[0].contiguous(), offsets[1].contiguous(), queries, keys)
    scales = gather_scales(softmax_scale, problem, descales, k, ragged.sequences)
    if out is not None:
        check_out(out, q, problem.value_dim)
    checked = check_options(q, (ragged.sequences, problem.heads, *longest), ragged, None, *options)
    target = None if out is None else out.unsqueeze(0)
    result, lse = attend(problem, q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), target, scales, checked, *modes)
    out = result[0] if out is None else out
    return out if lse is None else (out, lse[0])
