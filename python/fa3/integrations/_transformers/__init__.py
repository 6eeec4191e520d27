"""fa3 inside transformers, whose eager attention says what is right. Only `register` imports this package."""

import functools

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from .attention import attention
from .batching import keeping_fa3
from .calls import noting_calls
from .loading import NAME, NAMES, checking_models
from .masks import make_mask


@functools.cache
def install() -> None:
    for name in NAMES:
        AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(NAME, make_mask)
    # The registries have no place for these three. Each leaves a model with another implementation as it was.
    for owner, method, wrap in (
        (PreTrainedModel, "__call__", noting_calls),
        (PreTrainedModel, "get_correct_attn_implementation", checking_models),
        (ContinuousBatchingManager, "switch_to_cb_friendly_attn", keeping_fa3),
    ):
        setattr(owner, method, wrap(getattr(owner, method)))
