"""The SGLang plug-in. With FA3_SERVE=1 in a server's environment, its "fa3" back end calls these kernels."""

from ._servers import is_chosen
from ._servers.sglang_backend import stand_in

__all__ = ["register"]


def register() -> None:
    """SGLang calls this through an entry point, in each of its processes. Without FA3_SERVE=1 it does nothing.

    Returns:
        Nothing.

    Example:
        >>> fa3.integrations.sglang.register()
    """
    if not is_chosen():
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # A back end of a new name would be refused wherever SGLang lists its own, as in speculative decoding.
    backend = "sglang.srt.layers.attention.flashattention_backend.FlashAttentionBackend"
    HookRegistry.register(f"{backend}.__init__", stand_in, HookType.AFTER)
