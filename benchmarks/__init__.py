"""Benchmarks of fa3 against PyTorch, cuDNN and upstream FlashAttention-3. See docs/benchmarks.md."""
