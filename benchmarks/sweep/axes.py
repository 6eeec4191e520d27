"""The sweeps. Each panel has curves, and each curve a case for every value of the size that it varies."""

from collections.abc import Callable, Iterable

import torch

from ..field.cases import Case, dense, encoder, paged
from ..shapes import FP8

Curve = dict[int, Case]
_CACHES = {"BF16": torch.bfloat16, "FP8": FP8}


def _rising(first: int, last: int, steps_to_double: int = 3) -> list[int]:
    values = (round(first * 2 ** (step / steps_to_double)) for step in range(steps_to_double * last.bit_length()))
    return sorted({value for value in values if value <= last})


def _curve(values: Iterable[int], case: Callable[..., Case], *fixed: object) -> Curve:
    return {value: case(value, *fixed) for value in sorted(set(values))}


def _by_length(length: int, dim: int, causal: bool) -> Case:
    return dense("", max(round(2**22 / dim / length), 1), length, 16, 16, dim, causal=causal)


def _short(length: int, dim: int) -> Case:
    return encoder("", 2**23 // dim // length, length, 8, dim)


def _decode(batch: int, storage: torch.dtype) -> Case:
    return paged("", batch, 1, 2048, (32, 8, 128), storage=storage)


def _by_queries(queries: int, storage: torch.dtype) -> Case:
    return paged("", 32, queries, 4096, (32, 8, 128), storage=storage)


def _by_head_dim(dim: int, causal: bool) -> Case:
    return dense("", 8, 2048, 16, 16, dim, causal=causal)


_LENGTHS = (*_rising(8, 8192), 65, 129, 257)  # the last three are one more than tiles hold
PANELS: dict[str, dict[str, Curve]] = {
    "length": {
        "head dim 64": _curve(_LENGTHS, _by_length, 64, False),
        "head dim 128, causal": _curve(_LENGTHS, _by_length, 128, True),
    },
    "batch": {
        "1k causal tokens": _curve(range(1, 13), lambda batch: dense("", batch, 1024, 32, 8, 128)),
        **{f"decode, {name}": _curve(_rising(4, 256, 2), _decode, dtype) for name, dtype in _CACHES.items()},
    },
    "group": {
        "2k causal tokens": _curve(range(1, 17), lambda group: dense("", 8, 2048, 4 * group, 4, 128)),
        "decode": _curve(range(1, 21), lambda group: paged("", 64, 1, 4096, (4 * group, 4, 128))),
    },
    "head dim": {
        "2k tokens": _curve(range(32, 257, 8), _by_head_dim, False),
    },
    "window": {
        "16k tokens": _curve(_rising(16, 8192, 2), lambda keys: dense("", 1, 16384, 32, 8, 128, window=keys)),
    },
    "queries on 4k keys": {
        f"{name} cache": _curve((*_rising(1, 1024, 2), 5, 17, 33), _by_queries, dtype)
        for name, dtype in _CACHES.items()
    },
}
SHORT = {dim: _curve((8, 16, 24, 33, 49, 64, 65, 80, 97, 128), _short, dim) for dim in (32, 48, 64, 80, 96, 128)}
