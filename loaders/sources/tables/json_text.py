"""Parses JSON, with errors that name the file and line."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np

from loaders.errors import DamagedContent, DatasetError
from loaders.storage.files import read_file
from loaders.storage.paths import exists, full_path, is_file
from loaders.storage.text import decode_text

MAX_JSON_BYTES = 1 << 31
MAX_NESTING = 100
_DECODER = json.JSONDecoder()
_CHUNK = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.zeros(256, np.int32)  # by byte
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


class SeveralValues(DatasetError):
    """More follows the first value, as in JSON Lines."""


def read_json(path: str | os.PathLike[str], encoding: str | None = None) -> Any:
    """Returns the one value that a file holds."""
    path = existing_file(path)
    try:
        text = decode_text(read_file(path, MAX_JSON_BYTES), encoding)
    except DamagedContent as damage:
        raise DatasetError(f"{path}: {damage}") from damage
    return parse_json(text, path, 1)


def read_json_or_lines(path: str, encoding: str | None = None) -> Any:
    """Returns what `read_json` does, or None for a file that is JSON Lines in all but name."""
    try:
        return read_json(path, encoding)
    except SeveralValues:
        return None


def existing_file(path: str | os.PathLike[str]) -> str:
    """Returns a file's full path, or raises an error that says why there is no such file."""
    full = full_path(path)
    if not is_file(full):
        problem = "is not a file" if exists(full) else "does not exist"
        raise DatasetError(f"{os.fspath(path)} {problem}")
    return full


def parse_json(text: str, path: str, first_line: int) -> Any:
    """Returns the value of a text that starts at this line of a file."""
    # Python's own guard depends on the script's recursion limit, and past that the process crashes.
    may_be_deep = len(text) > MAX_NESTING and text.count("[") + text.count("{") > MAX_NESTING
    if may_be_deep and _nests_too_deep(text):
        raise DatasetError(f"{path}, line {first_line}: nested deeper than the limit of {MAX_NESTING} levels")
    try:
        if text.startswith("{") and text.endswith("}\n"):  # For a short line, json.loads takes twice as long.
            value, end = _DECODER.raw_decode(text)
            if end == len(text) - 1:
                return value
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + text.count("\n", 0, min(error.pos, len(text.rstrip())))
        kind = SeveralValues if error.msg == "Extra data" else DatasetError
        raise kind(f"{path}, line {line}: not valid JSON: {error.msg}, at {text[error.pos :][:30]!r}") from error
    except ValueError as error:  # a number of thousands of digits
        raise DatasetError(f"{path}, line {first_line}: cannot be read as JSON: {error}") from error


def _nests_too_deep(text: str) -> bool:
    """Whether more than `MAX_NESTING` brackets are ever open at once, not counting those in strings."""
    text = text.replace("\\\\", "").replace('\\"', "")  # Each quote that is left opens or closes a string.
    depth = quotes = 0  # at the end of the chunk before
    for start in range(0, len(text), _CHUNK):
        chunk = text[start : start + _CHUNK].encode("ascii", "ignore")
        marks = np.frombuffer(chunk.translate(None, _NOT_STRUCTURE), np.uint8)
        if not len(marks):
            continue
        quote_counts = quotes + np.cumsum(marks == ord('"'))
        is_in_string = quote_counts % 2 == 1
        depths = depth + np.cumsum(np.where(is_in_string, 0, _DEPTH_CHANGE[marks]))
        if depths.max() > MAX_NESTING:
            return True
        depth = depths[-1]
        quotes = quote_counts[-1]
    return False
