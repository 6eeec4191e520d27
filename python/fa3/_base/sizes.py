"""The limits on sizes, and rounding."""

MAX_LENGTH = 2**30
MAX_HEAD_DIM = 256


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
