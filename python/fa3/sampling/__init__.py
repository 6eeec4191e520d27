"""Draws tokens from `(batch, vocabulary)` probabilities or logits, with no sort and no wait for the GPU.

Top-k keeps a token if fewer than `top_k` are more likely. Top-p then keeps it if those that are more likely have less
than `top_p` of what top-k kept. Min-p keeps it if it has at least `min_p` of the most likely token's probability. So
tokens that tie stay or go together, and the most likely always stay.

A row need not sum to 1. NaN and negative values count as 0, and a row with nothing else gives the token -1.
"""

import torch

from ._calls import DrawCall, draw, renormalize, verify_chain
from ._settings import NO_TOP_K, NO_TOP_P, Count, Share

__all__ = [
    "chain_speculative_sampling",
    "min_p_sampling_from_probs",
    "sampling_from_probs",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]


def sampling_from_probs(probs: torch.Tensor, *, generator: torch.Generator | None = None) -> torch.Tensor:
    """Draws from each row as it is.

    Args:
        probs: `(batch, vocabulary)` in float32, BF16 or FP16.
        generator: by default, that of the device.

    Returns:
        An int32 token for each row.

    Example:
        >>> probs = torch.randn(4, 1000, device="cuda").softmax(-1)
        >>> tokens = fa3.sampling.sampling_from_probs(probs)
    """
    return draw(DrawCall(probs), generator)


def top_k_sampling_from_probs(
    probs: torch.Tensor, top_k: Count, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Draws from each row's `top_k` likeliest tokens.

    Args:
        probs: `(batch, vocabulary)` in float32, BF16 or FP16.
        top_k: an integer, or a tensor of one for each row. 0 and -1 keep all tokens.
        generator: by default, that of the device.

    Returns:
        An int32 token for each row.

    Example:
        >>> probs = torch.randn(4, 1000, device="cuda").softmax(-1)
        >>> tokens = fa3.sampling.top_k_sampling_from_probs(probs, 50)
    """
    return draw(DrawCall(probs, top_k), generator)


def top_p_sampling_from_probs(
    probs: torch.Tensor, top_p: Share, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Draws from the likeliest tokens that make up `top_p` of each row.

    Args:
        probs: `(batch, vocabulary)` in float32, BF16 or FP16.
        top_p: a float from 0 to 1, or a tensor of one for each row.
        generator: by default, that of the device.

    Returns:
        An int32 token for each row.

    Example:
        >>> probs = torch.randn(4, 1000, device="cuda").softmax(-1)
        >>> tokens = fa3.sampling.top_p_sampling_from_probs(probs, 0.9)
    """
    return draw(DrawCall(probs, top_p=top_p), generator)


def min_p_sampling_from_probs(
    probs: torch.Tensor, min_p: Share, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Draws from the tokens that have at least `min_p` of their row's largest probability.

    Args:
        probs: `(batch, vocabulary)` in float32, BF16 or FP16.
        min_p: a float from 0 to 1, or a tensor of one for each row.
        generator: by default, that of the device.

    Returns:
        An int32 token for each row.

    Example:
        >>> probs = torch.randn(4, 1000, device="cuda").softmax(-1)
        >>> tokens = fa3.sampling.min_p_sampling_from_probs(probs, 0.05)
    """
    return draw(DrawCall(probs, min_p=min_p), generator)


def top_k_top_p_sampling_from_probs(
    probs: torch.Tensor,
    top_k: Count,
    top_p: Share,
    *,
    min_p: Share = 0.0,
    filter_apply_order: str = "top_k_first",
    seed: torch.Tensor | None = None,
    position: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Applies top-k, renormalises, applies top-p and min-p, and draws.

    Args:
        probs: `(batch, vocabulary)` in float32, BF16 or FP16.
        top_k: an integer, or a tensor of one for each row. 0 and -1 keep all tokens.
        top_p: a float from 0 to 1, or a tensor of one for each row.
        min_p: likewise.
        filter_apply_order: with "joint", top-p is a share of the whole row, and not of what top-k kept.
        seed: an int32 or int64 tensor of one for each row. A row's token then follows from that row alone.
        position: likewise, and only with `seed`. Each position of a seed has random numbers of its own.
        generator: by default, that of the device. Not together with `seed`.

    Returns:
        An int32 token for each row.

    Example:
        >>> probs = torch.randn(4, 1000, device="cuda").softmax(-1)
        >>> tokens = fa3.sampling.top_k_top_p_sampling_from_probs(probs, 50, 0.9)
    """
    return draw(DrawCall(probs, top_k, top_p, min_p, filter_apply_order, seed, position), generator)


def top_k_top_p_sampling_from_logits(
    logits: torch.Tensor,
    top_k: Count = NO_TOP_K,
    top_p: Share = NO_TOP_P,
    *,
    temperature: float | torch.Tensor = 1.0,
    min_p: Share = 0.0,
    filter_apply_order: str = "top_k_first",
    seed: torch.Tensor | None = None,
    position: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Draws from `softmax(logits / temperature)` as `top_k_top_p_sampling_from_probs` would, in one kernel.

    Args:
        logits: `(batch, vocabulary)` in float32, BF16 or FP16. NaN counts as minus infinity.
        top_k: an integer, or a tensor of one for each row. 0 and -1 keep all tokens.
        top_p: a float from 0 to 1, or a tensor of one for each row.
        temperature: a float, or a tensor of one for each row. 0 takes the first of the largest logits.
        min_p: as `top_p`.
        filter_apply_order: with "joint", top-p is a share of the whole row, and not of what top-k kept.
        seed: an int32 or int64 tensor of one for each row. A row's token then follows from that row alone.
        position: likewise, and only with `seed`. Each position of a seed has random numbers of its own.
        generator: by default, that of the device. Not together with `seed`.

    Returns:
        An int32 token for each row.

    Example:
        >>> logits, temperature = torch.randn(2, 1000, device="cuda"), torch.tensor([0.0, 0.7], device="cuda")
        >>> tokens = fa3.sampling.top_k_top_p_sampling_from_logits(logits, 50, 0.9, temperature=temperature)
    """
    if temperature is None:
        raise TypeError("temperature must be a float or a tensor, got None")
    return draw(DrawCall(logits, top_k, top_p, min_p, filter_apply_order, seed, position, temperature), generator)


def top_k_renorm_probs(probs: torch.Tensor, top_k: Count) -> torch.Tensor:
    """What `top_k_sampling_from_probs` draws from.

    Args:
        probs: `(batch, vocabulary)` in float32, BF16 or FP16.
        top_k: an integer, or a tensor of one for each row. 0 and -1 keep all tokens.

    Returns:
        The distribution, in the shape and dtype of `probs`.

    Example:
        >>> probs = torch.randn(4, 1000, device="cuda").softmax(-1)
        >>> kept = fa3.sampling.top_k_renorm_probs(probs, 50)
    """
    return renormalize(probs, top_k, NO_TOP_P)


def top_p_renorm_probs(probs: torch.Tensor, top_p: Share) -> torch.Tensor:
    """What `top_p_sampling_from_probs` draws from.

    Args:
        probs: `(batch, vocabulary)` in float32, BF16 or FP16.
        top_p: a float from 0 to 1, or a tensor of one for each row.

    Returns:
        The distribution, in the shape and dtype of `probs`.

    Example:
        >>> probs = torch.randn(4, 1000, device="cuda").softmax(-1)
        >>> kept = fa3.sampling.top_p_renorm_probs(probs, 0.9)
    """
    return renormalize(probs, NO_TOP_K, top_p)


def chain_speculative_sampling(
    draft_probs: torch.Tensor,
    draft_token_ids: torch.Tensor,
    target_probs: torch.Tensor,
    *,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Verifies each request's `n` drafted tokens, so that the result follows the target's distribution.

    Args:
        draft_probs: `(batch, n, vocabulary)`, with rows that sum to 1.
        draft_token_ids: int32 or int64 `(batch, n)`. One outside the vocabulary, such as -1, ends the draft there.
        target_probs: `(batch, n + 1, vocabulary)`, likewise.
        generator: by default, that of the device.

    Returns:
        int32 `(batch, n + 1)`: the tokens accepted while `u * draft < target`, one more, and then -1. That one is drawn
        from `max(target - draft, 0)` after a rejection, and from the target after the draft's end.

    Example:
        >>> draft, target = (torch.randn(4, n, 1000, device="cuda").softmax(-1) for n in (3, 4))
        >>> tokens = fa3.sampling.chain_speculative_sampling(draft, draft.argmax(-1), target)
    """
    return verify_chain(draft_probs, draft_token_ids, target_probs, generator)
