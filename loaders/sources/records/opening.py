"""Records -> an index. If they only name files, it is the index that a manifest would give."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Any, Mapping

import numpy as np
import xxhash

from loaders import system
from loaders.errors import DamagedContent, DatasetError, SettingError
from loaders.extras import import_extra
from loaders.sources.caption_choice import text_column
from loaders.sources.index import SLOT_MARK, Index
from loaders.sources.layouts.records import (
    USUAL_FILE_COLUMNS,
    column_notes,
    index_records,
    spread_lists,
)
from loaders.sources.listing import IMAGE_EXTENSIONS
from loaders.sources.records.readers import Content, RecordReader, reader_of
from loaders.sources.request import Request
from loaders.sources.tables.table import Table
from loaders.storage.files import MAX_IMAGE_BYTES, read_file
from loaders.storage.paths import full_path, is_file

_USUAL_CONTENT_COLUMNS = ("image", "img", "picture", "photo", *sorted(IMAGE_EXTENSIONS))


@dataclasses.dataclass(frozen=True)
class RecordIndex(Index):
    """Its paths are only names. `columns` says where each entry's cells are."""

    reader: Any = None
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    base: str = ""  # where relative paths start
    is_loose = False
    keys_last = False

    def locate(self, path: str) -> str:
        return f"{self.root}, {path!r}"

    def read(self, sample: int, name: str) -> Any:
        entry, _, number = name.partition(SLOT_MARK)
        cell = self.reader.cell(sample, self.columns[entry])
        cell = cell[int(number)] if number and isinstance(cell, list) and int(number) < len(cell) else cell
        if cell is None or isinstance(cell, list):
            raise DamagedContent("its record has changed since the start")
        return read_file(os.path.join(self.base, cell), MAX_IMAGE_BYTES) if isinstance(cell, str) else cell

    def read_start(self, sample: int, name: str, count: int) -> bytes | None:
        start: bytes | None = None if SLOT_MARK in name else self.reader.start_of(sample, self.columns[name], count)
        return start

    def with_alias(self, name: str, other: str) -> Index:
        return dataclasses.replace(super().with_alias(name, other), columns={**self.columns, name: self.columns[other]})  # type: ignore[call-arg]


def check_records(name: str, records: Any) -> None:
    if isinstance(records, Mapping) and hasattr(records, "column_names"):
        raise SettingError(f"{name} has the splits {list(records)}; choose one, as in dataset[{next(iter(records))!r}]")
    if isinstance(records, (bytes, Mapping)) or not (hasattr(records, "__len__") and hasattr(records, "__getitem__")):
        streams = ". A streamed set has no order to resume; give its shards' URL" * hasattr(records, "features")
        raise SettingError(
            f"{name} must be the path of a folder or a manifest, or records with len() and indexing, "
            f"not {type(records).__name__ if streams else repr(records)[:80]}{streams}"
        )


def describe_records(records: Any) -> str:
    return f"<{type(records).__name__} of {len(records):,} records>"


def is_saved_dataset(path: str) -> bool:
    """As `save_to_disk` writes it."""
    return is_file(f"{path}/dataset_dict.json") or (
        is_file(f"{path}/state.json") and is_file(f"{path}/dataset_info.json")
    )


def open_saved_dataset(path: str, request: Request) -> Index:
    datasets = import_extra("datasets", "datasets", path, DatasetError)
    try:
        records, notes = datasets.load_from_disk(path), ()
    except (OSError, ValueError, LookupError) as error:
        raise DatasetError(f"{path} cannot be loaded as a saved dataset: {error}") from error
    if isinstance(records, Mapping):
        if "train" not in records and len(records) != 1:
            raise DatasetError(f"{path} has the splits {list(records)}; give the folder of the one to use")
        split = "train" if "train" in records else next(iter(records))
        records, notes = records[split], (f"only the split {split!r} is used; to load another, give its folder",)  # type: ignore[assignment]
    index = open_records(records, request, path)
    return dataclasses.replace(index, notes=(*notes, *index.notes))


def records_table(records: Any) -> Table:
    return reader_of(records, describe_records(records)).table()


def open_records(records: Any, request: Request, name: str | None = None) -> Index:
    reader = reader_of(records, name or describe_records(records))
    if not len(records):
        raise DatasetError(f"{reader.name} holds no records")
    table = reader.table()
    columns = {name: table.name(place) for name, place in request.places.items() if place}
    inferred = {name: _image_column(table, columns) for name, place in request.places.items() if not place}
    columns = {name: columns.get(name) or inferred[name] for name in request.places}
    text = text_column(table, request)
    cells = {column: reader.files(table, column) for column in dict.fromkeys(columns.values())}
    contents = [each for column in cells.values() for each in _flat(column) if isinstance(each, Content)]
    base = request.root or full_path(".")
    if contents:
        index = _of_contents(reader, table, columns, cells, text, request, base)
        lengths = np.array([each.length for each in contents], "<i8")
        # Records that have no names are told apart by their captions and their files' lengths.
        assert index.texts
        digest = xxhash.xxh3_64_hexdigest(lengths.tobytes() + index.texts.digest())
        index = dataclasses.replace(index, settings={"records": digest})
    else:
        paths = [each for column in cells.values() for each in _flat(column) if isinstance(each, str)]
        if request.root is None and paths and all(map(os.path.isabs, paths)):
            with contextlib.suppress(ValueError):  # They are on several drives.
                base = system.slashed(os.path.commonpath(list(set(map(os.path.dirname, paths)))))
        start = f"{base.rstrip('/')}/"
        listed = table.with_columns(
            {column: _each(cells[column], lambda path: _within(path, start)) for column in cells}
        )
        slots = spread_lists(listed, columns, request)
        index = index_records(listed, slots, text, base.rstrip("/") or "/.", request)
    notes = tuple(column_notes(inferred, text, request))
    return dataclasses.replace(index, layout="records", notes=notes, records=table)


def _within(path: Any, start: str) -> Any:
    return path[len(start) :] if isinstance(path, str) and system.slashed(path).startswith(start) else path


def _of_contents(
    reader: RecordReader,
    table: Table,
    columns: Mapping[str, str],
    cells: Mapping[str, list[Any]],
    text: str | None,
    request: Request,
    base: str,
) -> Index:
    """A record is called by its first file's path if all have different ones, and otherwise by its number."""
    if request.patterns:
        raise SettingError(f"{reader.name} holds its pictures inside it, so a pattern finds none; name a column")
    first, numbers = next(iter(columns.values())), reader.numbers()
    paths = [getattr(cell, "path", cell) for cell in cells[first]]
    are_named = all(path and isinstance(path, str) for path in paths) and len(set(paths)) == len(set(numbers))
    keys = [path.replace("://", ":/") for path in paths] if are_named else list(map(str, numbers))
    names = {
        column: [
            _each([cell], lambda _: key + f" {column}" * (column != first))[0]  # noqa: B023
            if isinstance(cell, (str, Content, list))
            else cell
            for key, cell in zip(keys, cells[column])
        ]
        for column in cells
    }
    listed = table.with_columns(names)
    index = index_records(listed, spread_lists(listed, columns, request), text, reader.name, request, are_files=False)
    fields = {field.name: getattr(index, field.name) for field in dataclasses.fields(index)}
    return RecordIndex(**{**fields, "is_numbered": not are_named}, reader=reader, columns=columns, base=base)


def _image_column(table: Table, named: Mapping[str, str]) -> str:
    embedded = table.embedded or [
        name
        for name, cells in (table.columns.items() if isinstance(table.columns, dict) else ())
        if isinstance(next((cell for cell in cells if cell is not None), None), Content)
    ]
    spare = [name for name in embedded if name not in named.values()]
    found = table.usual_column(("image",), "images=") or (spare[0] if len(spare) == 1 else None)
    found = found or table.usual_column((*_USUAL_CONTENT_COLUMNS, *([] if spare else USUAL_FILE_COLUMNS)), "images=")
    if found is None:
        raise DatasetError(
            f"{table.path}: any of the columns {spare or list(table.columns)} could be the image; choose with images="
        )
    return found


def _flat(cells: list[Any]) -> list[Any]:
    return [each for cell in cells for each in (cell if isinstance(cell, list) else [cell])]


def _each(cells: list[Any], change: Any) -> list[Any]:
    return [
        [each and change(each) for each in cell] if isinstance(cell, list) else cell and change(cell) for cell in cells
    ]
