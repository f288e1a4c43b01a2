"""Parses flags, for every subcommand."""

from __future__ import annotations

import argparse
import os
from typing import Any, Callable, Iterable, NoReturn, Sequence

from loaders.checks import number, suggestion, truth, whole_number
from loaders.errors import SettingError

RAY_HELP = "work on this Ray cluster, or `auto` for the one that is running"
_MOST_DIGITS = 20  # as many as the largest seed has

Parse = Callable[[str, str], Any]  # (name, text) -> value


def boolean(name: str, text: str) -> bool:
    if not text:
        raise SettingError(f"{name} must be true or false, not {text!r}")
    return truth(name, text)


def path(name: str, text: str) -> str:
    if not text:
        raise SettingError(f"{name} is empty; it must be a path")
    try:
        is_possible = b"\0" not in os.fsencode(text)
    except UnicodeError:
        is_possible = False
    if not is_possible:
        raise SettingError(f"{name} has a character that no path can hold: {text!r}")
    return text


def at_least(minimum: int) -> Parse:
    def parse(name: str, text: str) -> int:
        if text.isdecimal() and len(text) > _MOST_DIGITS:
            raise SettingError(f"{name} must have at most {_MOST_DIGITS} digits, not {len(text):,}")
        return whole_number(name, int(text) if text.isdecimal() else text, minimum)

    return parse


def share(name: str, text: str) -> float:
    try:
        return number(name, float(text), 0, 1)
    except ValueError:
        raise SettingError(f"{name} must be a number from 0 to 1, not {text!r}") from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_loader_flag(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--loader", metavar="MODULE:FUNCTION", help=f"a function that returns your Loader, {purpose}")


def refuse_beside_loader(given: Iterable[str], allowed: Sequence[str]) -> None:
    for name in given:
        if name not in allowed:
            shown = "DATASET" if name == "dataset" else flag(name)
            raise SettingError(f"--loader brings all of its own settings, so it takes no {shown}")


class Parser(argparse.ArgumentParser):
    """Fails with one line, and suggests the nearest flag or command."""

    def __init__(self, **details: Any) -> None:
        super().__init__(allow_abbrev=False, **details)

    def error(self, message: str) -> NoReturn:
        raise SettingError(message)

    def given(self, parsed: argparse.Namespace) -> list[str]:
        """The names of the flags that are not at their defaults."""
        return [name for name, value in vars(parsed).items() if value != self.get_default(name)]

    def parse_all(self, arguments: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(arguments)
        if unknown:
            known = [*map(flag, vars(parsed)), "cache", "check", "prepare", "train-tokenizer"]
            self.error(f"unknown argument {unknown[0]!r}{suggestion(unknown[0].partition('=')[0], known)}")
        return parsed
