"""Attention for CPU tensors, in PyTorch. It means what the kernels mean, and is for tests, not for speed."""
