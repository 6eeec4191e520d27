"""The host side of each kernel: its variants, its parameters and its launcher. Inputs are already validated."""
