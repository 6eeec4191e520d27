"""Attention over a sequence or a cache that is sharded across the ranks of a torch.distributed group."""

from ._ring import ring_attention, zigzag_indices
from ._states import all_reduce_states
from ._ulysses import ulysses_attention

__all__ = ["all_reduce_states", "ring_attention", "ulysses_attention", "zigzag_indices"]
