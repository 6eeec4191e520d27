"""The forward pass over dense and ragged batches."""

from typing import Any

import torch

from ._calls import Call, run_call, run_plain_call
from ._ops.arguments import needs_operator
from ._ops.attention import call_operator
from ._options import NO_WINDOW
from ._packed_mask import PackedMask
from ._score_mod.trace import ScoreMod
from ._transposed_v import TransposedV
from ._validate import Descale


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
    deterministic: bool = False,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Any:
    """Computes `softmax(q @ k.T * softmax_scale) @ v` for every head.

    A score is scaled, soft-capped, passed through `score_mod` and masked, in that order. Q, K, V in 16 bits and the
    sinks get gradients.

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
        deterministic: make the gradients the same on every run. The forward pass always is.
        return_lse: also return the natural log of each row's softmax denominator, float32 `(batch, heads, seq_q)`.
        out: where to write the output.

    Returns:
        The output, of q's shape with v's `dim` and in q's dtype (BF16 for FP8 inputs), or `(output, lse)`. A row that
        sees no key has output 0 and LSE -inf, or its sink.
    """
    options, descales = (causal, window_size, softcap, sinks, mask, score_mod), (q_descale, k_descale, v_descale)
    modes = (fp8, fast_softmax, deterministic, return_lse)
    # Most eager calls are plain, and their time on the host matters.
    plain = sinks is mask is score_mod is q_descale is k_descale is v_descale is out is None
    if plain and window_size is NO_WINDOW and _are_ordinary(q, k, v) and type(softcap) is float and softcap == 0:
        return run_plain_call(q, k, v, causal, softmax_scale, modes)
    return _dispatch(q, k, v, out, Call(options, softmax_scale, descales, modes))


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
    deterministic: bool = False,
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
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    modes = (fp8, fast_softmax, deterministic, return_lse)
    return _dispatch(q, k, v, out, Call(options, softmax_scale, descales, modes, offsets, longest))


def _are_ordinary(q: Any, k: Any, v: Any) -> bool:
    """Whether neither torch.compile, autocast nor autograd has a part in the call."""
    if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
        return False
    if not type(q) is type(k) is torch.Tensor or q.requires_grad or k.requires_grad:
        return False
    return not v.requires_grad if type(v) is torch.Tensor else type(v) is TransposedV


def _dispatch(q: Any, k: Any, v: Any, out: torch.Tensor | None, call: Call) -> Any:
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast_inputs(q, k, v)
    return (call_operator if needs_operator(q, k, v, call.options[3]) else run_call)(q, k, v, out, call)


def autocast_inputs(*inputs: Any) -> tuple[Any, ...]:
    """Inputs that the kernels take as they are keep their dtype."""
    if not all(
        isinstance(x, torch.Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16) for x in inputs
    ):
        return inputs
    dtype, device_type = inputs[0].dtype, inputs[0].device.type
    if (dtype != torch.float32 and all(x.dtype == dtype for x in inputs)) or not torch.is_autocast_enabled(device_type):
        return inputs
    return tuple(x.to(torch.get_autocast_dtype(device_type)) for x in inputs)
