"""Draws tokens from `(batch, vocabulary)` probabilities, with no sort and no wait for the GPU.

Top-k keeps a token if fewer than `top_k` are more likely. Top-p then keeps it if those that are more likely have less
than `top_p` of what top-k kept. So tokens that tie stay or go together, and the most likely always stay.

A row need not sum to 1. NaN and negative values count as 0, and a row with nothing else gives the token -1.
"""

import torch

from ._calls import NO_TOP_K, NO_TOP_P, TopK, TopP, draw, renormalize, verify_chain

__all__ = [
    "chain_speculative_sampling",
    "sampling_from_probs",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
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
    return draw(probs, NO_TOP_K, NO_TOP_P, generator)


def top_k_sampling_from_probs(
    probs: torch.Tensor, top_k: TopK, *, generator: torch.Generator | None = None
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
    return draw(probs, top_k, NO_TOP_P, generator)


def top_p_sampling_from_probs(
    probs: torch.Tensor, top_p: TopP, *, generator: torch.Generator | None = None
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
    return draw(probs, NO_TOP_K, top_p, generator)


def top_k_top_p_sampling_from_probs(
    probs: torch.Tensor, top_k: TopK, top_p: TopP, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Applies top-k, renormalises, applies top-p, and draws.

    Args:
        probs: `(batch, vocabulary)` in float32, BF16 or FP16.
        top_k: an integer, or a tensor of one for each row. 0 and -1 keep all tokens.
        top_p: a float from 0 to 1, or a tensor of one for each row.
        generator: by default, that of the device.

    Returns:
        An int32 token for each row.

    Example:
        >>> probs = torch.randn(4, 1000, device="cuda").softmax(-1)
        >>> tokens = fa3.sampling.top_k_top_p_sampling_from_probs(probs, 50, 0.9)
    """
    return draw(probs, top_k, top_p, generator)


def top_k_renorm_probs(probs: torch.Tensor, top_k: TopK) -> torch.Tensor:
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


def top_p_renorm_probs(probs: torch.Tensor, top_p: TopP) -> torch.Tensor:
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
