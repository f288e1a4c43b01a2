"""Parses flags. Each subcommand describes its own in a table of name -> `Flag`."""

from __future__ import annotations

import argparse
import contextlib
import os
from functools import partial
from typing import Any, Callable, Collection, Mapping, NamedTuple, NoReturn, Sequence

from loaders.checks import number, suggestion, truth, whole_number
from loaders.errors import SettingError

_MOST_DIGITS = 20  # as many as the largest seed has
_POSITIONAL = ("dataset", "folders")

Parse = Callable[[str, str], Any]  # (name, text) -> value. It raises SettingError.


def word(name: str, text: str) -> str:
    """Takes any text as it is."""
    return text


def boolean(name: str, text: str) -> bool:
    """Parses a word such as true, no or 1."""
    if not text:
        raise SettingError(f"{name} is empty; it must be true or false")
    return truth(name, text)


def path(name: str, text: str) -> str:
    """Takes text that can be a path or a URL."""
    if not text:
        raise SettingError(f"{name} is empty; it must be a path")
    with contextlib.suppress(UnicodeError):
        if b"\0" not in os.fsencode(text):
            return text
    raise SettingError(f"{name} has a character that no path can hold: {text!r}")


def count(name: str, text: str, minimum: int = 1) -> int:
    """Parses a whole number."""
    if not text.isdecimal():
        return whole_number(name, text, minimum)  # It refuses any text, in the usual words.
    if len(text) > _MOST_DIGITS:
        raise SettingError(f"{name} must have at most {_MOST_DIGITS} digits, not {len(text):,}")
    return whole_number(name, int(text), minimum)


count_or_zero = partial(count, minimum=0)


def share(name: str, text: str) -> float:
    """Parses a number from 0 to 1."""
    try:
        return number(name, float(text), 0, 1)
    except ValueError:
        raise SettingError(f"{name} must be a number from 0 to 1, not {text!r}") from None


class Flag(NamedTuple):
    """One flag of a subcommand, or a positional argument."""

    help: str
    parse: Parse | None = word  # None for a switch, which takes no value
    default: Any = None
    options: Mapping[str, Any] = {}  # more arguments for argparse's `add_argument`


def spelled(name: str) -> str:
    """Returns a flag as it is typed, or a positional argument as the help shows it."""
    if name in _POSITIONAL:
        return name.upper()
    return "--" + name.replace("_", "-")


def parse_flags(arguments: Sequence[str], flags: Mapping[str, Flag], **about: str) -> dict[str, Any]:
    """Returns the values of the flags that were given. `about` has the command's `prog` and `description`."""
    parser = _Parser(allow_abbrev=False, **about)  # type: ignore[arg-type]
    for name, flag in flags.items():
        options = {"help": flag.help, "default": None, **flag.options}
        if flag.default:
            options["help"] += f" (default: {flag.default})".lower()
        if flag.parse:
            options["type"] = partial(_parse_for_argparse, flag.parse, spelled(name))
        else:
            options["action"] = "store_true"
        if flag.parse is boolean:
            options.update(nargs="?", const=True, metavar="BOOL")
        parser.add_argument(name if name in _POSITIONAL else spelled(name), **options)
    parsed, unknown = parser.parse_known_args(arguments)
    if unknown:
        known = [*map(spelled, flags), "cache", "check", "prepare", "train-tokenizer"]
        hint = suggestion(unknown[0].partition("=")[0], known)
        raise SettingError(f"unknown argument {unknown[0]!r}{hint}")
    return {name: value for name, value in vars(parsed).items() if value is not None}


def with_defaults(given: Mapping[str, Any], flags: Mapping[str, Flag]) -> argparse.Namespace:
    """Returns a value for every flag: the one that was given, or else its default."""
    return argparse.Namespace(**{name: given.get(name, flag.default) for name, flag in flags.items()})


def refuse_beside_loader(given: Mapping[str, Any], allowed: Collection[str]) -> None:
    """Refuses the flags that describe a loader, if `--loader` names one."""
    for name in given:
        if "loader" in given and name not in allowed:
            raise SettingError(f"--loader brings all of its own settings, so it takes no {spelled(name)}")


def _parse_for_argparse(parse: Parse, name: str, text: str) -> Any:
    """Parses a flag's value, and raises a refusal in the form that argparse passes on."""
    try:
        return parse(name, text)
    except SettingError as error:  # argparse would replace its message, as it does any ValueError's.
        raise argparse.ArgumentError(None, str(error)) from error


class _Parser(argparse.ArgumentParser):
    """Raises its errors, instead of printing them with the usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise SettingError(message)
