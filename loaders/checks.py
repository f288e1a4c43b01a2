"""Argument checks whose messages give the name, the bad value and what is allowed."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import math
import numbers
import re
from typing import Any, Iterable

from loaders.errors import SettingError

_TRUTH_OF_WORD = {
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
_BYTE_COUNT = re.compile(r"(?P<amount>\d{1,40}(?:\.\d+)?(?:e\+?\d\d?)?) ?(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?")
_POWER_OF_PREFIX = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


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
    """Returns a valid height or width, in pixels."""
    if whole_number(name, value) > MAX_SIDE:
        raise SettingError(f"{name} is a side in pixels, not an area, and at most {MAX_SIDE:,}; it is {_shown(value)}")
    return int(value)


def number(name: str, value: Any, minimum: float, maximum: float = math.inf) -> float:
    """Returns a finite number from `minimum` to `maximum`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and _is_finite(value)
    if not is_number or not minimum <= value <= maximum:
        allowed = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise SettingError(f"{name} must be a number {allowed}, not {_shown(value)}")
    return float(value)


def share(name: str, value: Any) -> float:
    """Returns a number from 0 to 1."""
    return number(name, value, 0, 1)


def string(name: str, value: Any) -> str:
    instance(name, value, str, "text")
    return str(value)


def byte_count(name: str, value: Any) -> int:
    """Returns a number of bytes, which may be given as text such as "200GB"."""
    text = value
    if not isinstance(value, str):
        text = _shown(value) if isinstance(value, int) else str(value)
    match = _BYTE_COUNT.fullmatch(text.strip().lower())
    if not match:
        raise SettingError(
            f'{name} must be a number of bytes, or a size such as "200GB" or "1.5TiB", not {_shown(value)}'
        )
    base = 1024 if match["binary"] else 1000
    return int(float(match["amount"]) * base ** _POWER_OF_PREFIX[match["prefix"]])


def switch(name: str, value: Any) -> bool:
    """Returns a value that is True or False, and refuses any other."""
    if not isinstance(value, bool):
        raise SettingError(f"{name} must be True or False, not {value!r}")
    return value


def truth(name: str, value: Any) -> bool:
    """Returns any value's truth. A word counts as what it says, so "false" is not true."""
    if not isinstance(value, str):
        return bool(value)
    word = value.strip().lower()
    if word not in _TRUTH_OF_WORD:
        raise SettingError(f"{name} must be true or false, not {value!r}")
    return _TRUTH_OF_WORD[word]


def image_size(name: str, value: Any) -> tuple[int, int]:
    """Returns (height, width), from such a pair or from the side of a square."""
    sides = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sides) != 2:
        raise SettingError(f"{name} must be a side or (height, width), not {value!r}")
    return side(name, sides[0]), side(name, sides[1])


def instance(name: str, value: Any, kind: Any, wanted: str = "") -> None:
    """Refuses a value that is not of a type. `wanted` describes that type, unless it is a class of this package.

    The message gives only the value's type, since the value may hold a secret.
    """
    if not isinstance(value, kind):
        wanted = wanted or f"a loaders.{kind.__name__}"
        raise SettingError(f"{name} must be {wanted}, not {type(value).__name__}")


def interval(name: str, value: Any) -> tuple[float, float]:
    """Returns (low, high), which are finite and in order."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        low, high = map(float, value)
        if -math.inf < low <= high < math.inf:
            return low, high
    raise SettingError(f"{name} must be two numbers, (low, high), not {value!r}")


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    """Returns a value that is among the choices."""
    choices = list(choices)
    if value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}, not {value!r}{suggestion(value, choices)}")
    return str(value)


def non_defaults(settings: Any) -> str | None:
    """Returns the fields of a dataclass that the user changed, as they would be typed, or None if there are none."""
    changed = []
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value != field.default:
            changed.append(f"{field.name}={value!r}")
    return " ".join(changed) or None


def suggestion(word: object, known: Iterable[str]) -> str:
    """Returns the end of a message, which names the known word that a misspelled one is close to, or ""."""
    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # It is a whole number that no float holds.
        return False


def _shown(value: Any) -> str:
    """Returns a value as a message shows it, cut short."""
    if isinstance(value, int) and abs(value) >= 10**_LONGEST_SHOWN:  # Python refuses to spell thousands of digits.
        return f"a number of over {_LONGEST_SHOWN} digits"
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
