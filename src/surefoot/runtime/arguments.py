"""Checks a count that a caller passes."""

import operator
from typing import Any


def whole_number(what: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a whole number, not {value!r}.") from None
    if isinstance(value, bool):
        raise TypeError(f"{what} must be a whole number, not {value!r}.")
    if not least <= number < 1 << 63:
        raise ValueError(f"{what} must be at least {least} and below 2**63, not {number}.")
    return number
