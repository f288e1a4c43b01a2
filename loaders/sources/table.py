"""JSON Lines and JSON files -> values, with errors that name the file and line."""

from __future__ import annotations

import json
import logging
import os
from array import array
from typing import Any, Sequence

from loaders.checks import suggestion
from loaders.errors import DamagedContent, DatasetError
from loaders.sources.text import NOT_UNICODE, decode_text
from loaders.storage.files import read_file

log = logging.getLogger("loaders")

_MAX_TABLE_BYTES = 1 << 33
_ONE_OBJECT = "in JSON Lines, each line must be one {...} object"


class Table:
    """A JSON Lines file by column. Blank lines are not records, and a value that a record lacks is None."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.columns: dict[str, list[Any]] = {}
        self._line_numbers = array("q")
        for line_number, line in enumerate(_read_text(self.path).split("\n"), 1):
            if line.lstrip().startswith("["):
                raise DatasetError(f"{self.path}, line {line_number}: a list; {_ONE_OBJECT}")
            if line.strip():
                self._add(_parse(line, self.path, line_number), line_number)
        if not self.columns:
            raise DatasetError(f"{self.path} holds no records")

    def __len__(self) -> int:
        return len(self._line_numbers)

    def column(self, name: str) -> list[Any]:
        if name not in self.columns:
            raise DatasetError(
                f"{self.where(0)}: no column {name!r} here or below; "
                f"the columns are {list(self.columns)}{suggestion(name, self.columns)}"
            )
        return self.columns[name]

    def usual_column(self, usual: Sequence[str], argument: str) -> str | None:
        """The one column with a usual name, if there is one. `argument` is how the user would choose."""
        matches = [name for name in self.columns if name.strip().lower() in usual]
        if len(matches) > 1:
            raise DatasetError(f"{self.path}: any of the columns {matches} could be meant; choose with {argument}")
        if matches:
            log.info("%s: taking %s to be %r", self.path, argument, matches[0])
        return matches[0] if matches else None

    def where(self, record: int) -> str:
        return f"{self.path}, line {self._line_numbers[record]}"

    def _add(self, record: Any, line_number: int) -> None:
        if not isinstance(record, dict):
            raise DatasetError(f"{self.path}, line {line_number}: {_ONE_OBJECT}")
        for name in record:
            if name not in self.columns:
                self.columns[name] = [None] * len(self)
        for name, values in self.columns.items():
            values.append(record.get(name))
        self._line_numbers.append(line_number)


def read_json(path: str | os.PathLike[str]) -> Any:
    path = os.path.expanduser(path)
    return _parse(_read_text(path), path, 1)


def _read_text(path: str) -> str:
    if not os.path.isfile(path):
        raise DatasetError(f"{path} {'is not a file' if os.path.exists(path) else 'does not exist'}")
    try:
        text, legacy = decode_text(read_file(path, _MAX_TABLE_BYTES))
    except DamagedContent as damage:
        raise DatasetError(f"{path}: {damage}") from damage
    if legacy:
        log.warning(NOT_UNICODE, path)
    return text


def _parse(text: str, path: str, first_line: int) -> Any:
    try:
        return json.loads(text.lstrip("\ufeff"))  # joined files carry a byte-order mark at each seam
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DatasetError(f"{path}, line {line}: not valid JSON at character {error.colno}: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise DatasetError(f"{path}, line {first_line}: cannot be read as JSON: {error}") from error
