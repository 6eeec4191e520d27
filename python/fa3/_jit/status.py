"""Turns the driver's status codes into exceptions."""

from typing import Any


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned after its status."""
    if result[0]:
        raise RuntimeError(f"a CUDA driver call in fa3 failed with {result[0].name}")
    return result[-1]
