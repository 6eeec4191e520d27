"""flash-attn 2's helpers between padded and ragged batches. Those that find the tokens wait for the GPU."""

import torch

from ..._base.checks import check_tensor

__all__ = [
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """The rows at `indices`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: torch.Tensor, indices: torch.Tensor, first_axis_dim: int) -> torch.Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    """Undoes `unpad_input`: `(tokens, ...)` becomes `(batch, seqlen, ...)`, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """Drops the padding of `(batch, seq, ...)`. The tokens of `unused_mask` stay, but do not count as used.

    Returns:
        The tokens, their indices in `batch * seq`, the sequences' offsets, the longest, and each one's used tokens.
    """
    kept = used = _check_rows("attention_mask", attention_mask, hidden_states) != 0
    if unused_mask is not None:
        kept = used | (_check_rows("unused_mask", unused_mask, hidden_states) != 0)
    return *_ragged(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: torch.Tensor, attention_mask_in_length: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    """For rows that hold several sequences, whose lengths stand first in each row of the mask, followed by zeros.

    Returns:
        The first four results of `unpad_input`.
    """
    lengths = _check_rows("attention_mask_in_length", attention_mask_in_length, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _ragged(hidden_states, kept, lengths[lengths != 0])


def _check_rows(name: str, mask: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    check_tensor("hidden_states", states, differentiable=True)
    check_tensor(name, mask)
    if mask.ndim != 2 or mask.shape != states.shape[:2]:
        raise ValueError(f"{name} has shape {tuple(mask.shape)}, but must be (batch, seq) = {tuple(states.shape[:2])}")
    return mask


def _ragged(
    states: torch.Tensor, kept: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    (indices,), lengths = kept.flatten().nonzero(as_tuple=True), torch.nn.functional.pad(lengths, (1, 0))
    return index_first_axis(states.flatten(0, 1), indices), indices, lengths.cumsum(0).int(), int(lengths.max())
