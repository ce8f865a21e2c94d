"""Argument checks that raise `InputError`."""

import math
from contextlib import suppress
from numbers import Integral, Real

from cptrl.errors import InputError


def validate_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> None:
    """Raise unless `value` is an integer from `minimum` to `maximum`."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and minimum <= int(value) <= maximum):  # type: ignore[call-overload]
        raise InputError(f"{name} must be a whole number {_format_range(minimum, maximum, value)}")


def validate_number(name: str, value: object, minimum: float, maximum: float = math.inf) -> None:
    """Raise unless `value` is a finite number from `minimum` to `maximum`."""
    number = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):  # an integer of hundreds of digits
            number = float(value)
    if not (math.isfinite(number) and minimum <= number <= maximum):
        raise InputError(f"{name} must be a number {_format_range(minimum, maximum, value)}")


def validate_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def _format_range(minimum: float, maximum: float, value: object) -> str:
    bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    return f"{bounds}, not {value!r}."
