"""Compiles CUDA C++ with NVRTC, caches it and launches it. Knows nothing of attention."""
