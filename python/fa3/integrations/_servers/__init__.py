"""What stands in for FlashAttention in vLLM and SGLang. The modules named after a server import it."""

import os


def is_chosen() -> bool:
    return os.environ.get("FA3_SERVE", "") not in ("", "0")


def refuse_any(server: str, unsupported: dict[str, object]) -> None:
    """Raises if any of the named things is in use."""
    if names := [name for name, is_used in unsupported.items() if is_used]:
        raise NotImplementedError(
            f"fa3 cannot serve this in {server}: {'; '.join(names)}. Unset FA3_SERVE to use the server's own attention"
        )
