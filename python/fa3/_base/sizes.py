"""The limits on sizes, and rounding."""

MAX_LENGTH = 2**30
MAX_KEY_DIM, MAX_VALUE_DIM = 576, 512  # with gradients, both are at most the latter
MAX_SMALL_DIM = 256  # above it, heads are large: they run in panels, and only in 16 bits


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
