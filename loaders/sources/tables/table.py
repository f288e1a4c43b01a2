"""Records, held by column, that remember where they came from."""

from __future__ import annotations

import copy
import itertools
import re
from array import array
from collections import ChainMap
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping, Sequence

from loaders.checks import suggestion
from loaders.errors import DatasetError, MissingColumn
from loaders.storage.paths import relative_path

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
        self.spelled: Collection[str] = ()  # single columns of which the same holds
        self.classes: Mapping[str, Sequence[str]] = {}  # column -> the names of its numbers
        self.embedded: Sequence[str] = ()  # columns that are known to hold files' bytes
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
        table.classes = self.classes
        table.columns = {name: [cells[record] for record in records] for name, cells in self.columns.items()}
        table._part_numbers.extend(self._part_numbers[record] for record in records)
        table._places.extend(self._places[record] for record in records)
        return table

    def without(self, records: Collection[int]) -> Table:
        return self.reordered([record for record in range(len(self)) if record not in records]) if records else self

    def with_columns(self, columns: Mapping[str, list[Any]]) -> Table:
        """A copy in which these are added or replaced."""
        table = copy.copy(self)
        table.columns = ChainMap(dict(columns), self.columns)  # type: ignore[assignment]
        return table

    def find(self, wanted: str) -> str | None:
        """The column's name as the file spells it."""
        matches = [wanted] if wanted in self.columns else self._named([plain_name(wanted)])
        return matches[0] if len(matches) == 1 else None

    def name(self, wanted: str) -> str:
        if (name := self.find(wanted)) is None:
            raise MissingColumn(
                f"{self.where(0)}: no column {wanted!r} here or below; "
                f"the columns are {list(self.columns)}{suggestion(wanted, self.columns)}"
            )
        return name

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
        paths = [relative_path(path, root) for path, _ in self._parts]
        return map(paths.__getitem__, self._part_numbers)

    def _named(self, plain_names: Sequence[str]) -> list[str]:
        return [name for name in self.columns if plain_name(name) in plain_names]


class LazyTable(Table):
    """Each column is read when it is first asked for. `where` gives a record's place."""

    def __init__(
        self, path: str, count: int, readers: Mapping[str, Callable[[], list[Any]]], where: Callable[[int], str]
    ) -> None:
        super().__init__(path)
        self.columns, self._count, self._where = _LazyColumns(readers), count, where  # type: ignore[assignment]

    def __len__(self) -> int:
        return self._count

    def where(self, record: int) -> str:
        return self._where(record)


class _LazyColumns(Mapping[str, Any]):
    def __init__(self, readers: Mapping[str, Callable[[], list[Any]]]) -> None:
        self._readers = readers
        self._read: dict[str, list[Any]] = {}

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self._read:
            self._read[name] = self._readers[name]()
        return self._read[name]

    def __contains__(self, name: Any) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
