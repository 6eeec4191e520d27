"""Upstream FlashAttention-3's interface: `from fa3 import compat as flash_attn_interface`."""

from ._attention import flash_attn_combine, flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func
from ._kvcache import flash_attn_with_kvcache, get_scheduler_metadata

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
