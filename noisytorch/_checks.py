"""Turn the numbers that users give into plain ones, or say what is wrong."""

import math
import operator
from collections.abc import Collection
from typing import Any

MOST_DRAWS = 1_000_000  # Chips, or calls of a metric. They are made one after another.


def as_float(name: str, value: Any) -> float:
    """Return `value` as a float, or raise unless it is one number."""
    try:
        if isinstance(value, str | bytes | bool):
            raise TypeError
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a single number, but is {value!r}.") from None


def is_several(value: object) -> bool:
    """Whether `value` is a list, a tuple or an array, and not one number."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def check_level(name: str, value: object) -> float:
    """Return `value` as a float, or raise unless it is one finite number that is at least 0."""
    if not 0 <= (level := as_float(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, but is {level}.")
    return level


def check_positive(name: str, value: object) -> float:
    """Return `value` as a float, or raise unless it is one finite number above 0."""
    if not 0 < (number := as_float(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite and above 0, but is {number}.")
    return number


def check_numbers(name: str, values: object, count: int) -> tuple[float, ...]:
    """Return `values` as a tuple, or raise unless they are this many finite numbers."""
    if not isinstance(values, Collection) or len(values) != count:
        raise TypeError(f"{name} must be {count} numbers, but is {values!r}.")
    return tuple(check_number(name, value) for value in values)


def check_flag(name: str, value: object) -> bool:
    """Return `value` as a bool, or raise unless it is one. The text "false" would be true."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def check_number(name: str, value: object) -> float:
    """Return `value` as a float, or raise unless it is one finite number of either sign."""
    if not math.isfinite(number := as_float(name, value)):
        raise ValueError(f"{name} must be finite, but is {number}.")
    return number


def check_count(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """Return `value` as an int, or raise unless it is a whole number from `least` to `most`."""
    try:
        if isinstance(value, bool):
            raise TypeError
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}.") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, but is {count}.")
    if count > most:
        raise ValueError(f"{name} must be at most {most:,}, but is {count:,}.")
    return count


def check_bits(name: str, bits: object) -> int | None:
    """Return a converter's width, or None for no converter."""
    if bits is None:
        return None
    if (width := check_count(name, bits, 1)) > 64:
        raise ValueError(f"{name} must be at most 64, but is {bits}. Use None for no rounding.")
    return width


def check_activation(activation: object) -> None:
    """Raise unless it is None, a function or a module."""
    if isinstance(activation, type) or not (activation is None or callable(activation)):
        raise TypeError(
            "activation must be a function or a module, such as torch.tanh or nn.ReLU(), but is "
            f"{activation!r}."
        )
