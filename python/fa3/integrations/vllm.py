"""The vLLM plug-in. With FA3_SERVE=1 in a server's environment, fa3 takes the place of its FlashAttention back ends."""

from ._servers import is_chosen

__all__ = ["register"]


def register() -> None:
    """vLLM calls this through an entry point, in each of its processes. Without FA3_SERVE=1 it does nothing.

    Returns:
        Nothing.

    Example:
        >>> fa3.integrations.vllm.register()
    """
    if not is_chosen():
        return
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # Under the names of those that they replace, since much of vLLM asks for a back end's name.
    package = f"{__package__}._servers"
    register_backend(AttentionBackendEnum.FLASH_ATTN, f"{package}.vllm_paged.Backend")
    register_backend(AttentionBackendEnum.FLASH_ATTN_MLA, f"{package}.vllm_mla.Backend")
    register_mla_prefill_backend(MLAPrefillBackendEnum.FLASH_ATTN, f"{package}.vllm_mla.Prefill")
