"""Argument checks whose messages give the name, the bad value and what is allowed."""

from __future__ import annotations

import difflib
import math
import numbers
from typing import Any, Iterable

from loaders.errors import SettingError


def whole_number(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or value < minimum or (maximum is not None and value > maximum):
        allowed = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise SettingError(f"{name} must be a whole number {allowed}, not {value!r}")
    return int(value)


def interval(name: str, value: Any) -> tuple[float, float]:
    try:
        low, high = (float(end) for end in value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        raise SettingError(f"{name} must be two numbers, (low, high), not {value!r}")
    return low, high


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    choices = list(choices)
    if value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}, not {value!r}{suggestion(value, choices)}")
    return str(value)


def suggestion(word: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
