"""Validates the numeric values of `attack.options`."""

import math


def check_integer(name: str, value: int, minimum: int = 1) -> None:
    """Raise `ValueError` unless `value` is an integer of at least `minimum`."""
    if type(value) is not int or value < minimum:
        raise ValueError(f"{name} = {value!r} must be an integer of at least {minimum}")


def check_number(name: str, value: float, maximum: float = math.inf) -> None:
    """Raise `ValueError` unless `value` is a finite number from 0 to `maximum`."""
    if type(value) not in (int, float) or not (math.isfinite(value) and 0 <= value <= maximum):
        bounds = "of at least 0" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise ValueError(f"{name} = {value!r} must be a finite number {bounds}")
