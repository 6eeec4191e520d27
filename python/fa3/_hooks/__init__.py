"""From a score_mod in Python to a tape of what it does, to typed steps, and from those to C++ or to PyTorch calls."""
