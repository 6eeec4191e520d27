"""Upstream FlashAttention-3's interface: `from fa3 import compat as flash_attn_interface`."""

from . import flash_attn
from ._aliases import install_as_flash_attn
from ._attention import flash_attn_combine, flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func
from ._kvcache import flash_attn_with_kvcache, get_scheduler_metadata
from ._passes import _flash_attn_backward, _flash_attn_forward

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "install_as_flash_attn",
]
