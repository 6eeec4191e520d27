"""Makes other libraries run fa3's kernels. Importing this changes nothing in them."""

from . import diffusers, sglang, torch, transformers, vllm
from ._flex import flex_attention

__all__ = ["diffusers", "flex_attention", "sglang", "torch", "transformers", "vllm"]
