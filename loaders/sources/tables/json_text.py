"""JSON text -> values, with errors that name the file and line."""

from __future__ import annotations

import json
import os
from typing import Any

import numpy as np

from loaders.errors import DamagedContent, DatasetError
from loaders.storage.files import decode_text, read_file
from loaders.storage.paths import exists, full_path, is_file

MAX_JSON_BYTES = 1 << 31
MAX_NESTING = 100
_DECODER = json.JSONDecoder()
_CHUNK = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int32)


class SeveralValues(DatasetError):
    """More follows the first value, as in JSON Lines."""


def read_json(path: str | os.PathLike[str], encoding: str | None = None) -> Any:
    path = existing_file(path)
    try:
        text = decode_text(read_file(path, MAX_JSON_BYTES), encoding)
    except DamagedContent as damage:
        raise DatasetError(f"{path}: {damage}") from damage
    return parse_json(text, path, 1)


def read_json_or_lines(path: str, encoding: str | None = None) -> Any:
    """None for a file that is JSON Lines in all but name."""
    try:
        return read_json(path, encoding)
    except SeveralValues:
        return None


def existing_file(path: str | os.PathLike[str]) -> str:
    found = full_path(path)
    if not is_file(found):
        raise DatasetError(f"{os.fspath(path)} {'is not a file' if exists(found) else 'does not exist'}")
    return found


def parse_json(text: str, path: str, first_line: int) -> Any:
    # Python's own guard depends on the script's recursion limit, and past that the process crashes.
    if len(text) > MAX_NESTING and text.count("[") + text.count("{") > MAX_NESTING and _nests_too_deep(text):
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
    text, depth, quotes = text.replace("\\\\", "").replace('\\"', ""), 0, 0
    for start in range(0, len(text), _CHUNK):
        marks = np.frombuffer(
            text[start : start + _CHUNK].encode("ascii", "ignore").translate(None, _NOT_STRUCTURE), "B"
        )
        if len(marks):
            quote_counts = quotes + np.cumsum(marks == ord('"'))
            depths = depth + np.cumsum(_DEPTH_CHANGE[marks] * (quote_counts % 2 == 0))
            if depths.max() > MAX_NESTING:
                return True
            depth, quotes = depths[-1], quote_counts[-1]
    return False
