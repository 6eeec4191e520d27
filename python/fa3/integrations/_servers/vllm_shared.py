"""What the back ends for vLLM have in common."""

from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config_or_none

from . import refuse_any

_FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class Refusing:
    """Comes before one of vLLM's back ends. Where that is found unfit, vLLM would quietly take another."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8_CACHES]

    @classmethod
    def validate_configuration(cls, *arguments: Any, **options: Any) -> list[str]:
        reasons = super().validate_configuration(*arguments, **options)  # type: ignore[misc]
        config = get_current_vllm_config_or_none()
        refuse_any("vLLM", dict.fromkeys(reasons, True) | (_unsupported(config) if config else {}))
        return reasons

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return kv_cache_dtype is None or kv_cache_dtype in cls.supported_kv_cache_dtypes

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major == 9

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False

    @classmethod
    def supports_combination(cls, *_: Any, **__: Any) -> None:
        return None


def _unsupported(config: Any) -> dict[str, object]:
    return {
        "decode context parallelism": config.parallel_config.decode_context_parallel_size > 1,
        "a reference sliding window (R-SWA)": config.model_config and config.model_config.rswa_window is not None,
    }


class ReadingFp8:
    """Comes before one of vLLM's implementations, which would refuse the caches that its own kernels lack."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        *arguments: Any,
        **options: Any,
    ) -> None:
        self._cache_dtype = _FP8_CACHES.get(kv_cache_dtype)
        odd_rows = self._cache_dtype and head_size % 16  # each call would copy the cache
        refuse_any("vLLM", {"ALiBi": alibi_slopes is not None, f"an FP8 cache of head dim {head_size}": odd_rows})
        base: Any = super()
        base.__init__(num_heads, head_size, scale, num_kv_heads, None, sliding_window, "auto", *arguments, **options)
        self.kv_cache_dtype, self.supports_quant_query_input = kv_cache_dtype, False
        self.batch_invariant_enabled: bool = envs.VLLM_BATCH_INVARIANT
