"""Turns a Python score_mod into steps, and those into C++ or PyTorch calls."""
