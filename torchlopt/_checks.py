"""Checks of arguments, shared so that every message reads alike."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any


def check_count(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> None:
    """Refuse anything but an integer in [minimum, maximum]."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or value < minimum or (maximum is not None and value > maximum):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be an integer {bounds}, got {value!r}.")


def check_sizes(name: str, sizes: Any) -> None:
    """Refuse anything but a list of layer widths."""
    if not isinstance(sizes, Sequence):
        raise TypeError(f"{name} must be a list of widths, such as [32], got {sizes!r}.")
    for size in sizes:
        check_count(f"Each of {name}", size)


def check_finite(name: str, value: Any) -> None:
    """Refuse anything but a finite real number."""
    if not isinstance(value, Real) or isinstance(value, bool) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")


def check_not_negative(name: str, value: Any) -> None:
    """Refuse anything but a finite number of 0 or more."""
    check_finite(name, value)
    if value < 0:
        raise ValueError(f"{name} must be 0 or more, got {value!r}.")


def check_positive(name: str, value: Any) -> None:
    """Refuse anything but a finite number above 0."""
    check_finite(name, value)
    if value <= 0:
        raise ValueError(f"{name} must be above 0, got {value!r}.")


def check_decay(name: str, value: Any) -> None:
    """Refuse a moving average's decay outside [0, 1)."""
    check_finite(name, value)
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be in [0, 1), got {value!r}. To average over n steps, pass 1 - 1/n.")
