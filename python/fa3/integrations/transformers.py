"""Makes `attn_implementation="fa3"` available in Hugging Face transformers."""

import importlib.util

__all__ = ["register"]


def register() -> None:
    """Lets models take `attn_implementation="fa3"`. Call it before loading one; calling it again does no harm.

    Example:
        >>> fa3.integrations.transformers.register()
    """
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("fa3.integrations.transformers needs transformers 5: pip install transformers")
    from ._transformers import install

    install()
