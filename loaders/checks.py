"""Argument checks whose messages give the name, the bad value and what is allowed."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import re
from typing import Any, Iterable

from loaders.errors import SettingError

_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", ""), False),
}

# Past these limits a value is a slip, which would take all memory or hours.
MAX_SIDE = 1 << 15
MAX_ROWS = 1 << 24
MAX_TEXT_LEN = 1 << 20
MAX_RANKS = 1 << 20
MAX_WORKERS = 1 << 12
MAX_STEPS = 10**10

_LONGEST_SHOWN = 80


def whole_number(
    name: str, value: Any, minimum: int = 1, maximum: int | None = None, *, limit: int | None = None
) -> int:
    """Returns a valid whole number. A `limit` is a maximum so high that other errors need not mention it."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or value < minimum or (maximum is not None and value > maximum):
        allowed = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise SettingError(f"{name} must be a whole number {allowed}, not {_shown(value)}")
    if limit is not None and value > limit:
        raise SettingError(f"{name} must be at most {limit:,}, not {_shown(value)}")
    return int(value)


def side(name: str, value: Any) -> int:
    if whole_number(name, value) > MAX_SIDE:
        raise SettingError(f"{name} is a side in pixels, not an area, and at most {MAX_SIDE:,}; it is {_shown(value)}")
    return int(value)


def number(name: str, value: Any, minimum: float, maximum: float = math.inf) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and _is_finite(value)
    if not is_number or not minimum <= value <= maximum:
        allowed = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise SettingError(f"{name} must be a number {allowed}, not {_shown(value)}")
    return float(value)


def share(name: str, value: Any) -> float:
    return number(name, value, 0, 1)


def string(name: str, value: Any) -> str:
    instance(name, value, str, "text")
    return str(value)


def byte_count(name: str, value: Any) -> int:
    text = value if isinstance(value, str) else _shown(value) if isinstance(value, int) else str(value)
    found = re.fullmatch(r"(\d{1,40}(?:\.\d+)?(?:e\+?\d\d?)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        raise SettingError(
            f'{name} must be a number of bytes, or a size such as "200GB" or "1.5TiB", not {_shown(value)}'
        )
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"{name} must be True or False, not {value!r}")
    return value


def truth(name: str, value: Any) -> bool:
    """For a switch that takes any value. A word counts as what it says, so "false" is not true."""
    if isinstance(value, str) and value.strip().lower() not in _WORDS:
        raise SettingError(f"{name} must be true or false, not {value!r}")
    return _WORDS[value.strip().lower()] if isinstance(value, str) else bool(value)


def image_size(name: str, value: Any) -> tuple[int, int]:
    sides = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sides) != 2:
        raise SettingError(f"{name} must be a side or (height, width), not {value!r}")
    return side(name, sides[0]), side(name, sides[1])


def instance(name: str, value: Any, kind: Any, wanted: str = "") -> None:
    """The message gives only the value's type, since the value may hold a secret."""
    if not isinstance(value, kind):
        raise SettingError(f"{name} must be {wanted or f'a loaders.{kind.__name__}'}, not {type(value).__name__}")


def interval(name: str, value: Any) -> tuple[float, float]:
    try:
        low, high = (float(end) for end in value)
    except (TypeError, ValueError, OverflowError):
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        raise SettingError(f"{name} must be two numbers, (low, high), not {value!r}")
    return low, high


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    choices = list(choices)
    if value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}, not {value!r}{suggestion(value, choices)}")
    return str(value)


def non_defaults(settings: Any) -> str | None:
    """The fields of a dataclass that the user changed, as they would be typed."""
    values = ((field, getattr(settings, field.name)) for field in dataclasses.fields(settings))
    return " ".join(f"{field.name}={value!r}" for field, value in values if value != field.default) or None


def suggestion(word: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # It is a whole number that no float holds.
        return False


def _shown(value: Any) -> str:
    """Python refuses to spell a number of thousands of digits."""
    if isinstance(value, int) and abs(value) >= 10**_LONGEST_SHOWN:
        return f"a number of over {_LONGEST_SHOWN} digits"
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
