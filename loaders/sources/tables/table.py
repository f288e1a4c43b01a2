"""Records, held by column, that remember where they came from."""

from __future__ import annotations

import itertools
import os
import re
from array import array
from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence

from loaders.checks import suggestion
from loaders.errors import DatasetError

MAX_COLUMNS = 1000
_BLOCK_RECORDS = 256


def plain_name(column: str) -> str:
    """Letter case, spaces and hyphens do not tell columns apart."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


class Table:
    """A value that a record lacks is None. `unit` is what messages count in: "line", "row" and so on."""

    def __init__(self, path: str, unit: str = "line") -> None:
        self.path = path
        self.columns: dict[str, list[Any]] = {}
        self.notes: list[str] = []
        self.holds_only_text = False  # as a CSV file does, where a number is only spelled
        self._parts = [(path, unit)]
        self._part_numbers, self._places = array("i"), array("q")

    def __len__(self) -> int:
        return len(self._places)

    def filled(self, records: Iterable[tuple[Any, int]]) -> Table:
        """Adds records, each with its place in the file. It goes by columns, which is several times as fast."""
        rest = iter(records)
        while block := list(itertools.islice(rest, _BLOCK_RECORDS)):
            self._add(*zip(*block))
        return self

    def _add(self, records: Sequence[Any], places: Sequence[int]) -> None:
        first = len(self)
        self._part_numbers.extend([len(self._parts) - 1] * len(records))
        self._places.extend(places)
        for number, record in enumerate(records, first):
            if not isinstance(record, (dict, Mapping)):
                raise DatasetError(f"{self.where(number)}: each record must be one {{...}} object, not {record!r:.80}")
            for name in () if record.keys() <= self.columns.keys() else record:
                if name not in self.columns:
                    self.columns[name] = [None] * first
                if len(self.columns) > MAX_COLUMNS or not isinstance(name, str):
                    raise DatasetError(f"{self.where(number)}: columns must be named by strings, at most {MAX_COLUMNS}")
        for name, values in self.columns.items():
            values += [record.get(name) for record in records]

    def checked(self) -> Table:
        if not self.columns:
            raise DatasetError(f"{self.path} holds no records")
        return self

    @classmethod
    def joined(cls, tables: Sequence[Table]) -> Table:
        whole = tables[0]
        for table in tables[1:]:
            whole._parts += table._parts
            whole.notes += table.notes
            records = (dict(zip(table.columns, cells)) for cells in zip(*table.columns.values()))
            whole.filled(zip(records, table._places))
        return whole

    def reordered(self, records: Sequence[int]) -> Table:
        table = Table(self.path)
        table.notes, table._parts, table.holds_only_text = self.notes, self._parts, self.holds_only_text
        table.columns = {name: [cells[record] for record in records] for name, cells in self.columns.items()}
        table._part_numbers.extend(self._part_numbers[record] for record in records)
        table._places.extend(self._places[record] for record in records)
        return table

    def without(self, records: Collection[int]) -> Table:
        return self.reordered([record for record in range(len(self)) if record not in records]) if records else self

    def name(self, wanted: str) -> str:
        """The column's name as the file spells it."""
        matches = [wanted] if wanted in self.columns else self._named([plain_name(wanted)])
        if len(matches) != 1:
            raise DatasetError(
                f"{self.where(0)}: no column {wanted!r} here or below; "
                f"the columns are {list(self.columns)}{suggestion(wanted, self.columns)}"
            )
        return matches[0]

    def column(self, wanted: str) -> list[Any]:
        return self.columns[self.name(wanted)]

    def usual_column(self, usual: Sequence[str], argument: str) -> str | None:
        """The one column with a usual name, if there is one. `argument` is how the user would choose."""
        matches = self._named(usual)
        if len(matches) > 1:
            raise DatasetError(f"{self.path}: any of the columns {matches} could be meant; choose with {argument}")
        return matches[0] if matches else None

    def where(self, record: int) -> str:
        path, unit = self._parts[self._part_numbers[record]]
        return f"{path}, {unit} {self._places[record]}"

    def parts_by_record(self, root: str) -> Iterator[str]:
        """Each record's file, relative to `root`."""
        paths = [os.path.relpath(path, root) for path, _ in self._parts]
        return map(paths.__getitem__, self._part_numbers)

    def _named(self, plain_names: Sequence[str]) -> list[str]:
        return [name for name in self.columns if plain_name(name) in plain_names]
