"""Tools beside the kernels: what `python -m fa3` runs, and the formulas that count FLOPs."""
