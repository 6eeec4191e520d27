"""Makes other libraries run fa3's kernels. Importing this changes nothing in them."""

from . import torch, transformers

__all__ = ["torch", "transformers"]
