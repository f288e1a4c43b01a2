"""Parses flags, for every subcommand."""

from __future__ import annotations

import argparse
from typing import Any, Callable, NoReturn, Sequence

from loaders.checks import number, suggestion, truth, whole_number
from loaders.errors import SettingError

RAY_HELP = "work on this Ray cluster, or `auto` for the one that is running"

Parse = Callable[[str, str], Any]  # (name, text) -> value


def boolean(name: str, text: str) -> bool:
    if not text:
        raise SettingError(f"{name} must be true or false, not {text!r}")
    return truth(name, text)


def path(name: str, text: str) -> str:
    if not text:
        raise SettingError(f"{name} is empty; it must be a path")
    return text


def at_least(minimum: int) -> Parse:
    return lambda name, text: whole_number(name, int(text) if text.isdecimal() else text, minimum)


def share(name: str, text: str) -> float:
    try:
        return number(name, float(text), 0, 1)
    except ValueError:
        raise SettingError(f"{name} must be a number from 0 to 1, not {text!r}") from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """Fails with one line, and suggests the nearest flag or command."""

    def __init__(self, **details: Any) -> None:
        super().__init__(allow_abbrev=False, **details)

    def error(self, message: str) -> NoReturn:
        raise SettingError(message)

    def parse_all(self, arguments: Sequence[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(arguments)
        if unknown:
            known = [*map(flag, vars(parsed)), "check", "prepare", "train-tokenizer"]
            self.error(f"unknown argument {unknown[0]!r}{suggestion(unknown[0].partition('=')[0], known)}")
        return parsed
