"""Compares fa3 with eager attention in a tiny model of each architecture that transformers has.

Run `python -m architectures` in tests/ for all of them; the test suite runs a sample.
"""
